// Sign-in, the cluster stream, and hash-based routing.

import { events, clearToken, isDisconnected, saveToken, openStream, getToken } from "./api.js";
import { createElement, setText } from "./dom.js";
import { createEmptyState } from "./components/widgets.js";
import { createCompareView } from "./views/compare.js";
import { createJobView } from "./views/job.js";
import { createLoginView } from "./views/login.js";
import { createOverviewView } from "./views/overview.js";
import { createSweepsView, createSweepView } from "./views/sweeps.js";

// A view takes `{ id, signal }` and returns `{ node, update(overview) }`. The signal aborts on navigation.
const ROUTES = [
  [/^(?:#\/?)?$/, createOverviewView, "#/"],
  [/^#\/jobs\/(\w[\w.-]*)$/, createJobView, null],
  [/^#\/compare(?:\/([\w.,-]*))?$/, createCompareView, "#/compare"],
  [/^#\/sweeps$/, createSweepsView, "#/sweeps"],
  [/^#\/sweeps\/(\w[\w.-]*)$/, createSweepView, "#/sweeps"],
];

const [main, nav, account, liveIndicator, disconnectedBanner, flowerLink, signOutButton] = [
  "main",
  "nav",
  "#account",
  "#live",
  "#lost",
  "#flower",
  "#sign-out",
].map((selector) => document.querySelector(selector));

let sessionController, viewController, view, overview;

function consumeUrlToken() {
  const [, urlToken] = /^#token=(.*)/.exec(location.hash) ?? [];
  if (urlToken === undefined) return false;
  history.replaceState(null, "", "#/");
  saveToken(new URLSearchParams(`token=${urlToken.replaceAll("+", "%2B")}`).get("token"));
  return true;
}

function showView(createView, id) {
  viewController?.abort();
  viewController = new AbortController();
  document.title = "gradchord";
  view = createView({ id, signal: viewController.signal });
  main.replaceChildren(view.node);
  if (overview) view.update?.(overview);
  scrollTo(0, 0);
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

function renderRoute() {
  if (!overview) return;
  const [pattern, createView, tab] = ROUTES.find(([candidate]) => candidate.test(location.hash)) ?? [];
  for (const link of nav.children)
    link.ariaCurrent = link.getAttribute("href") === tab && tab ? "page" : null;
  if (createView) showView(createView, pattern.exec(location.hash)[1]);
  else
    showView(() => ({
      node: createEmptyState(
        "There is no such page.",
        createElement("a", { href: "#/" }, "Go to the overview"),
      ),
    }));
}

function onOverview(message) {
  const isFirst = !overview;
  overview = message;
  flowerLink.hidden = !overview.resources.flower_url;
  if (!flowerLink.hidden) flowerLink.href = overview.resources.flower_url;
  setText(liveIndicator, overview.owner ? "Live" : "Live, read-only");
  if (isFirst) renderRoute();
  else view.update?.(overview);
}

function resetSession(isSignedIn) {
  sessionController?.abort();
  overview = null;
  nav.hidden = account.hidden = !isSignedIn;
}

function signIn() {
  resetSession(true);
  sessionController = new AbortController();
  showView(() => ({ node: createEmptyState("Connecting…") }));
  openStream("/api/cluster/stream", { signal: sessionController.signal, onMessage: onOverview });
}

function signOut(wasRefused) {
  clearToken();
  resetSession(false);
  showView(() => createLoginView(wasRefused, signIn));
}

events.addEventListener("refused", () => signOut(true));
events.addEventListener("connection", () => {
  disconnectedBanner.hidden = !isDisconnected();
  liveIndicator.hidden = isDisconnected();
});
signOutButton.addEventListener("click", () => signOut(false));
addEventListener("hashchange", () => (consumeUrlToken() ? signIn() : renderRoute()));

consumeUrlToken();
if (getToken()) signIn();
else signOut(false);
