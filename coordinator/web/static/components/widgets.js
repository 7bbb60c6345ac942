// Small components shared by several views.

import { createElement, createKeyedList, setText } from "../dom.js";
import { capitalize } from "../format.js";

export const createCode = (text) => createElement("code", text);
export const createEmptyState = (text, ...hint) =>
  createElement("div.empty", createElement("strong", text), hint.length > 0 && createElement("p", hint));

/** `className` is added to the card. `actions` are placed beside the title. */
export function createCard(className, title, body, ...actions) {
  return createElement(
    `section.card.${className}`,
    { "aria-label": title },
    createElement("header", createElement("h2", title), actions),
    body,
  );
}

export function createBadge() {
  const node = createElement("span.badge");
  const update = (status) => {
    node.dataset.status = status;
    setText(node, capitalize(status.toLowerCase()));
  };
  return { node, update };
}

export function createProgressBar(label) {
  const fill = createElement("div");
  const node = createElement("div.bar", { role: "progressbar", "aria-label": label }, fill);
  const update = (fraction) => {
    const percent = 100 * Math.min(1, fraction || 0);
    fill.style.width = `${percent}%`;
    node.ariaValueNow = Math.floor(percent);
  };
  return { node, update };
}

/** Shows prominent values, from rows of `[label, value, detail]`. */
export function createTiles() {
  const node = createElement("dl.tiles");
  const update = createKeyedList(
    node,
    ([label]) => label,
    ([label]) => {
      const [value, detail] = [createElement("strong"), createElement("span")];
      return {
        node: createElement(
          "div",
          createElement("dt", { title: label }, label),
          createElement("dd", value, " ", detail),
        ),
        update(row) {
          setText(value, row[1]);
          setText(detail, row[2] ?? "");
        },
      };
    },
  );
  return { node, update };
}

/** Shows a failed request's error. `run` executes an action and never rejects. */
export function createErrorNotice() {
  const node = createElement("p.notice", { role: "alert" });
  async function run(action) {
    try {
      await action();
      setText(node, "");
    } catch (error) {
      setText(node, error.message);
    }
  }
  return { node, run };
}

export function createSelect(label, onChange) {
  const node = createElement("select", { "aria-label": label, onchange: onChange });
  const update = createKeyedList(
    node,
    (name) => name,
    (name) => ({ node: createElement("option", { value: name }, name) }),
  );
  return { node, update };
}

/** A wide table scrolls inside its card, so that the page never does. */
export function createTable(label, head, body) {
  const region = { tabIndex: 0, role: "group", "aria-label": label };
  return createElement("div.scroll", region, createElement("table", createElement("thead", head), body));
}
