// The breakdown of an iteration's time by phase.

import { createElement, setText } from "../dom.js";
import { formatDuration } from "../format.js";
import { createCard } from "./widgets.js";

const PHASES = ["download", "compute", "upload", "waiting"];
const RECENT_POINT_COUNT = 20;

export function createTimingCard() {
  const total = createElement("span.aside");
  const phases = PHASES.map((name) => ({
    name,
    slice: createElement(`div.${name}`),
    share: createElement("strong"),
    time: createElement("small"),
  }));
  const legend = phases.map(({ name, share, time }) =>
    createElement(`div.${name}`, createElement("dt", name), createElement("dd", share, " ", time)),
  );
  const body = createElement(
    "div.phases",
    createElement(
      "div.stack",
      phases.map(({ slice }) => slice),
    ),
    createElement("dl", legend),
  );

  function update(points) {
    const recent = points.slice(-RECENT_POINT_COUNT);
    const getMean = (name) =>
      recent.reduce((sum, point) => sum + (point.timing[name] ?? 0), 0) / recent.length;
    const totalSeconds = PHASES.reduce((sum, name) => sum + getMean(name), 0);
    setText(total, totalSeconds ? `${formatDuration(getMean("seconds"))} each` : "");
    for (const { name, slice, share, time } of phases) {
      const percent = (100 * getMean(name)) / totalSeconds || 0;
      slice.style.width = `${percent}%`;
      setText(share, totalSeconds ? `${Math.round(percent)}%` : "–");
      setText(time, totalSeconds ? formatDuration(getMean(name)) : "");
    }
  }
  update([]);
  return { node: createCard("timing", "Iteration time", body, total), update };
}
