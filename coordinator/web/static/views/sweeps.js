// The list of sweeps, and one sweep's ranking.

import { requestJson, get } from "../api.js";
import { createElement, createKeyedList, setText } from "../dom.js";
import {
  formatCount,
  formatDate,
  formatNumber,
  joinParts,
  formatPlural,
  formatParameter,
} from "../format.js";
import { isFinal } from "../components/status.js";
import {
  createBadge,
  createProgressBar,
  createCard,
  createCode,
  createEmptyState,
  createErrorNotice,
  createTable,
} from "../components/widgets.js";

const MIN_REFRESH_MILLISECONDS = 5000;
const MAX_COMPARED_TRIALS = 5;
const ENDED_STATUSES = ["COMPLETED", "FAILED", "CANCELLED", "STOPPED EARLY"];

const formatGoal = ({ goal }) => goal && `${goal[0] === "max" ? "highest" : "lowest"} ${goal[1]}`;

/**
 * Sweeps have no stream, so they are read again when the overview shows that a job has changed status.
 * They are read twice, because a sweep ends shortly after its last trial.
 */
function createJobChangeHandler(refresh) {
  let [lastSignature, pendingRefreshes, refreshedAt] = [null, 0, -Infinity];
  return ({ resources, jobs }) => {
    const signature = JSON.stringify([resources.jobs, jobs.map((job) => job.sweep_id && job.status)]);
    if (signature !== lastSignature) [lastSignature, pendingRefreshes] = [signature, 2];
    if (!pendingRefreshes || performance.now() - refreshedAt < MIN_REFRESH_MILLISECONDS) return;
    [pendingRefreshes, refreshedAt] = [pendingRefreshes - 1, performance.now()];
    refresh();
  };
}

function createSweepRow({ id, name }) {
  const [status, details] = [createBadge(), createElement("small")];
  function update(sweep) {
    status.update(sweep.status);
    setText(
      details,
      joinParts(formatPlural(sweep.count, "trial"), formatGoal(sweep), formatDate(sweep.created_at)),
    );
  }
  return {
    node: createElement(
      "li",
      createElement("a.name", { href: `#/sweeps/${id}` }, name),
      status.node,
      details,
    ),
    update,
  };
}

export function createSweepsView() {
  const [list, errorNotice, moreButton] = [
    createElement("ul.rows.sweeps"),
    createErrorNotice(),
    createElement("button.more", { hidden: true }, "More"),
  ];
  const emptyState = createEmptyState(
    "No sweeps yet.",
    "Start one with ",
    createCode("gradchord sweep FILE"),
  );
  const renderSweeps = createKeyedList(list, (sweep) => sweep.id, createSweepRow);
  const sweepsById = new Map();

  const refresh = (offset) =>
    errorNotice.run(async () => {
      const page = await get(`/api/sweeps?offset=${offset}`);
      for (const sweep of page.items) sweepsById.set(sweep.id, sweep);
      renderSweeps([...sweepsById.values()].sort((a, b) => new Date(b.created_at) - new Date(a.created_at)));
      emptyState.hidden = sweepsById.size > 0;
      if (offset + page.items.length >= sweepsById.size) moreButton.hidden = page.next === null;
    });
  emptyState.hidden = true;
  moreButton.onclick = () => refresh(sweepsById.size);
  const node = createElement(
    "div.page",
    createElement("h1", "Sweeps"),
    errorNotice.node,
    createElement("div.card", list, emptyState, moreButton),
  );
  return { node, update: createJobChangeHandler(() => refresh(0)) };
}

function createTrialRow({ job_id, number }) {
  const [rank, score, status] = [createElement("td.rank"), createElement("td.number.score"), createBadge()];
  const link = createElement(
    "th",
    { scope: "row" },
    createElement("a", { href: `#/jobs/${job_id}` }, `Trial ${number}`),
  );
  const node = createElement("tr", rank, link, score, createElement("td", status.node));
  const cells = [];
  function update({ names, ...trial }, index) {
    setText(rank, trial.score === null ? "" : index + 1);
    setText(score, formatNumber(trial.score));
    node.classList.toggle("best", index === 0 && trial.score !== null);
    status.update(trial.status);
    names.forEach((name, column) => {
      cells[column] ??= node.insertBefore(createElement("td"), node.lastChild);
      setText(cells[column], formatParameter(trial.values[name]));
    });
  }
  return { node, update };
}

export function createSweepView({ id }) {
  const [name, details, status, progress, errorNotice] = [
    createElement("h1"),
    createElement("p.about"),
    createBadge(),
    createProgressBar("Trials ended"),
    createErrorNotice(),
  ];
  const [head, body, compare] = [
    createElement("tr"),
    createElement("tbody"),
    createElement("a.button.primary"),
  ];
  const cancel = createElement("button.danger", "Cancel");
  const renderHead = createKeyedList(
    head,
    ([kind, title]) => kind + title,
    ([kind, title]) => ({ node: createElement(kind, title) }),
  );
  const renderTrials = createKeyedList(body, (trial) => trial.job_id, createTrialRow);
  const title = createElement(
    "div.title",
    createElement("div", createElement("div.named", name, status.node), details),
    createElement("div.controls", compare, cancel),
  );
  const page = createElement(
    "div.page",
    { hidden: true },
    title,
    progress.node,
    createCard("ranking", "Ranking", createTable("Trials", head, body)),
  );
  let isOwner;

  async function refresh() {
    const sweep = await get(`/api/sweeps/${id}`);
    const names = [...new Set(sweep.trials.flatMap((trial) => Object.keys(trial.values)))].sort();
    const endedCount = sweep.trials.filter((trial) => ENDED_STATUSES.includes(trial.status)).length;
    const best = sweep.trials.filter((trial) => trial.score !== null).slice(0, MAX_COMPARED_TRIALS);
    const columns = [
      ["th.rank", "Rank"],
      ["th", "Trial"],
      ["th.number", sweep.goal?.[1] ?? "Score"],
    ];
    setText(name, sweep.name);
    setText(
      details,
      joinParts(
        `${formatCount(endedCount)} of ${formatPlural(sweep.count, "trial")} ended`,
        formatGoal(sweep),
        formatDate(sweep.created_at),
      ),
    );
    status.update(sweep.status);
    progress.update(endedCount / sweep.count);
    progress.node.dataset.status = sweep.status;
    renderHead([...columns, ...names.map((path) => ["th.path", path]), ["th", "Status"]]);
    renderTrials(sweep.trials.map((trial) => ({ ...trial, names })));
    setText(compare, `Compare the best ${best.length}`);
    compare.href = `#/compare/${best.map((trial) => trial.job_id)}`;
    compare.hidden = best.length < 2;
    cancel.hidden = !isOwner || isFinal(sweep);
    page.hidden = false;
  }

  cancel.onclick = () => {
    if (!confirm(`Cancel “${name.textContent}” and its unfinished trials permanently?`)) return;
    errorNotice.run(() => requestJson("DELETE", `/api/sweeps/${id}`).then(refresh));
  };
  const handleJobChanges = createJobChangeHandler(() => errorNotice.run(refresh));
  function update(overview) {
    isOwner = overview.owner;
    handleJobChanges(overview);
  }
  return { node: createElement("div.page", errorNotice.node, page), update };
}
