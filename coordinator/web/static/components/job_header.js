// The header of a job's page: name, status, controls and key metrics.

import { requestJson } from "../api.js";
import { createElement, setText } from "../dom.js";
import { formatCount, formatDate, formatDuration, formatNumber, joinParts, capitalize } from "../format.js";
import { isLoss } from "./curve.js";
import {
  formatEpochsDone,
  isActive,
  isFinal,
  isTraining,
  getDisplayStatus,
  getCompletedFraction,
} from "./status.js";
import { createBadge, createProgressBar, createErrorNotice, createTiles } from "./widgets.js";

const MAX_METRICS = 3;

function buildTileRows(job) {
  const metrics = Object.entries(job.metrics).map(([name, value]) => [name, formatNumber(value)]);
  if (job.spec.script) return metrics;
  const training = isTraining(job);
  return [
    ["Epoch", formatEpochsDone(job), `of ${formatCount(job.epochs)}`],
    ["Iteration", formatCount(job.iteration)],
    ...(training ? [["Samples per second", formatCount(job.samples_per_second)]] : []),
    ...(training ? [["Time left", formatDuration(job.seconds_left)]] : []),
    ...metrics.sort(([a], [b]) => isLoss(a) - isLoss(b)).slice(0, training ? MAX_METRICS - 1 : MAX_METRICS),
  ];
}

export function createJobHeader(id, onJobUpdate) {
  const [name, details, note, warning] = [
    createElement("h1"),
    createElement("span"),
    createElement("p.note"),
    createElement("p.note.warning"),
  ];
  const [status, progress, metricTiles, errorNotice] = [
    createBadge(),
    createProgressBar("Progress"),
    createTiles(),
    createErrorNotice(),
  ];
  const sweep = createElement("a", "its sweep");
  const sendAction = (method, path) =>
    errorNotice.run(async () => onJobUpdate(await requestJson(method, `/api/jobs/${id}${path}`)));
  const confirmCancellation = () =>
    confirm(`Cancel “${name.textContent}” permanently? Its existing results are kept.`);
  const pause = createElement("button", { onclick: () => sendAction("POST", "/pause") }, "Pause");
  const resume = createElement("button.primary", { onclick: () => sendAction("POST", "/resume") }, "Resume");
  const cancel = createElement(
    "button.danger",
    { onclick: () => confirmCancellation() && sendAction("DELETE", "") },
    "Cancel",
  );
  const controls = createElement("div.controls", pause, resume, cancel);
  const title = createElement(
    "div.title",
    createElement(
      "div",
      createElement("div.named", name, status.node),
      createElement("p.about", details, sweep),
    ),
    controls,
  );

  function update(job, isOwner) {
    const { script, model, dataset } = job.spec;
    // A member is shown no paths.
    const subject = script
      ? (script.path?.split(/[\\/]/).at(-1) ?? "a script")
      : [model.name, dataset.source].filter(Boolean).join(" on ");
    document.title = `${job.name} · gradchord`;
    setText(name, job.name);
    setText(
      details,
      joinParts(
        subject,
        job.id,
        formatDate(job.created_at),
        job.sweep_id && `trial ${job.trial?.number} of `,
      ),
    );
    sweep.hidden = !job.sweep_id;
    sweep.href = `#/sweeps/${job.sweep_id}`;
    setText(note, job.status === "COMPLETED" ? "" : capitalize(job.note));
    setText(warning, capitalize(job.warning ?? ""));
    status.update(getDisplayStatus(job));
    progress.node.hidden = Boolean(script);
    progress.node.dataset.status = note.dataset.status = job.status;
    progress.update(getCompletedFraction(job));
    metricTiles.update(buildTileRows(job));
    controls.hidden = !isOwner || isFinal(job);
    pause.hidden = !isActive(job);
    resume.hidden = isActive(job);
    pause.disabled = resume.disabled = Boolean(job.wanted);
    cancel.disabled = job.wanted === "CANCELLED";
  }
  return {
    node: createElement("div.page", title, progress.node, errorNotice.node, note, warning, metricTiles.node),
    update,
  };
}
