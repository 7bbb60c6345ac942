// The last lines of a job's log.

import { createElement, createKeyedList } from "../dom.js";
import { formatTime } from "../format.js";
import { createCard, createEmptyState } from "./widgets.js";

const MAX_LINES = 500;

function createLogRow({ at, source, level, message }) {
  const parts = [createElement("time", formatTime(at)), " ", createElement("b", source), " ", message];
  return { node: createElement("li", { "data-level": level.toLowerCase() }, parts) };
}

export function createLogCard() {
  const list = createElement("ol.lines", { tabIndex: 0, "aria-label": "Log lines" });
  const emptyState = createEmptyState("There are no log lines visible to you.");
  const renderLines = createKeyedList(list, (line) => line.id, createLogRow);
  let lines = [];

  /** Scrolls to the end, unless the user has scrolled up. */
  function add(newLines) {
    const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 8;
    const byId = new Map([...lines, ...newLines].map((line) => [line.id, line]));
    lines = [...byId.values()].sort((a, b) => a.id - b.id).slice(-MAX_LINES);
    list.hidden = !lines.length;
    emptyState.hidden = !list.hidden;
    renderLines(lines);
    if (isAtEnd) list.scrollTop = list.scrollHeight;
  }
  add([]);
  return { node: createCard("log", "Log", createElement("div", list, emptyState)), add };
}
