// The cluster overview: totals, jobs, workers and members.

import { get } from "../api.js";
import { createElement, createKeyedList, setText } from "../dom.js";
import {
  formatBytes,
  formatCount,
  formatDuration,
  formatNumber,
  joinParts,
  formatPlural,
  capitalize,
  formatCompact,
} from "../format.js";
import {
  isActive,
  isFinal,
  isTraining,
  getDisplayStatus,
  formatProgress,
  getCompletedFraction,
} from "../components/status.js";
import {
  createBadge,
  createProgressBar,
  createCard,
  createCode,
  createEmptyState,
  createErrorNotice,
  createTiles,
} from "../components/widgets.js";
import { createWorkerList } from "../components/workers.js";
import { MAX_RUNS, selectedJobIds } from "./compare.js";

const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

function buildTileRows({ jobs, resources }) {
  const { QUEUED = 0, RUNNING = 0, RECOVERING = 0, COMPLETED = 0 } = resources.jobs;
  return [
    ["Workers", formatCount(resources.workers), `(${formatCount(resources.busy)} busy)`],
    ["Jobs training", formatCount(RUNNING + RECOVERING), QUEUED ? `(${formatCount(QUEUED)} queued)` : ""],
    ["Samples per second", formatCount(sum(jobs.filter(isTraining).map((job) => job.samples_per_second)))],
    [
      "Cores",
      formatCount(resources.cores),
      resources.gpus ? `and ${formatPlural(resources.gpus, "GPU")}` : "",
    ],
    ["Memory", formatBytes(resources.memory_bytes)],
    ["Jobs completed", formatCount(COMPLETED)],
  ];
}

function createJobRow({ id, name }, onSelectionChange) {
  const checkbox = createElement("input", {
    type: "checkbox",
    checked: selectedJobIds.has(id),
    "aria-label": `Compare ${name}`,
  });
  const [status, progress, summary, note] = [
    createBadge(),
    createProgressBar(`Progress of ${name}`),
    createElement("small"),
    createElement("small.reason"),
  ];
  const link = createElement("a.name", { href: `#/jobs/${id}` }, name);
  checkbox.onchange = () => {
    selectedJobIds[checkbox.checked ? "add" : "delete"](id);
    onSelectionChange();
  };
  function update(job) {
    const metrics = Object.entries(job.metrics).slice(0, isTraining(job) ? 1 : 3);
    status.update(getDisplayStatus(job));
    progress.node.hidden = isFinal(job) || !job.iteration;
    progress.node.dataset.status = note.dataset.status = job.status;
    progress.update(getCompletedFraction(job));
    setText(
      summary,
      joinParts(formatProgress(job), ...metrics.map(([metric, value]) => `${metric} ${formatNumber(value)}`)),
    );
    setText(note, capitalize((!isFinal(job) && job.note) || job.warning || ""));
  }
  return { node: createElement("li", checkbox, link, status.node, progress.node, summary, note), update };
}

function createJobsCard() {
  const [list, errorNotice, moreButton] = [
    createElement("ul.rows.jobs"),
    createErrorNotice(),
    createElement("button.more", "More"),
  ];
  const emptyState = createEmptyState(
    "No jobs yet.",
    "Queue one with ",
    createCode("gradchord submit fashion-gan"),
  );
  const compare = createElement("button", {
    onclick: () => (location.hash = `#/compare/${[...selectedJobIds]}`),
  });
  const renderRows = createKeyedList(
    list,
    (job) => job.id,
    (job) => createJobRow(job, renderJobs),
  );
  // The stream carries only the first jobs. The rest are fetched on demand.
  let [streamedJobs, fetchedJobs, total] = [[], [], 0];

  function renderJobs() {
    const ids = new Set(streamedJobs.map((job) => job.id));
    fetchedJobs = fetchedJobs.filter((job) => !ids.has(job.id) && ids.add(job.id));
    renderRows([...streamedJobs, ...fetchedJobs]);
    emptyState.hidden = ids.size > 0;
    moreButton.hidden = ids.size >= total;
    compare.hidden = ids.size < 2;
    compare.disabled = selectedJobIds.size < 2 || selectedJobIds.size > MAX_RUNS;
    const hint = selectedJobIds.size > MAX_RUNS ? `Select at most ${MAX_RUNS}` : "Select jobs to compare";
    setText(compare, compare.disabled ? hint : `Compare ${selectedJobIds.size} jobs`);
  }

  moreButton.onclick = () =>
    errorNotice.run(async () => {
      const page = await get(`/api/jobs?offset=${streamedJobs.length + fetchedJobs.length}`);
      fetchedJobs.push(...page.items);
      renderJobs();
    });

  function update({ jobs, resources }) {
    // A job that drops out of the stream is kept, unless it was active, since its status would be stale.
    if (fetchedJobs.length) fetchedJobs.unshift(...streamedJobs.filter((job) => !isActive(job)));
    [streamedJobs, total] = [jobs, sum(Object.values(resources.jobs))];
    renderJobs();
  }
  return {
    node: createCard(
      "queue",
      "Jobs",
      createElement("div", list, emptyState, errorNotice.node, moreButton),
      compare,
    ),
    update,
  };
}

function createMemberRow() {
  const [rank, name, samples, details] = [
    createElement("span.rank"),
    createElement("span.name"),
    createElement("strong.amount"),
    createElement("small"),
  ];
  const share = createProgressBar("Samples relative to the top member");
  function update(member, index) {
    setText(rank, index + 1);
    setText(name, member.name);
    setText(samples, formatCompact(member.samples));
    const statusText = !["", "active"].includes(member.status) && joinParts(member.status, member.reason);
    setText(
      details,
      joinParts(
        formatPlural(member.units, "work unit"),
        member.units && formatDuration(member.compute_seconds),
        statusText,
      ),
    );
    share.update(member.share);
  }
  return { node: createElement("li", rank, name, samples, share.node, details), update };
}

function createLeaderboardCard() {
  const list = createElement("ol.rows.members");
  const emptyState = createEmptyState(
    "No members yet.",
    "Invite one with ",
    createCode("gradchord invite NAME"),
  );
  const renderRows = createKeyedList(list, (member) => member.handle, createMemberRow);
  function update(members) {
    emptyState.hidden = members.length > 0;
    renderRows(members.map((member) => ({ ...member, share: member.samples / members[0].samples })));
  }
  return {
    node: createCard(
      "leaderboard",
      "Leaderboard",
      createElement("div", list, emptyState),
      createElement("span.aside", "samples"),
    ),
    update,
  };
}

export function createOverviewView() {
  const [totalTiles, jobs, leaderboard, health] = [
    createTiles(),
    createJobsCard(),
    createLeaderboardCard(),
    createElement("span.aside"),
  ];
  const workers = createWorkerList(
    createEmptyState("No workers.", "Add a machine with ", createCode("gradchord join INVITE")),
  );
  const sidebar = createElement(
    "div.page",
    createCard("machines", "Workers", workers.node, health),
    leaderboard.node,
  );

  function update(overview) {
    const unhealthyCount = overview.workers.filter((worker) => !worker.healthy).length;
    totalTiles.update(buildTileRows(overview));
    jobs.update(overview);
    workers.update(overview.workers);
    setText(
      health,
      unhealthyCount ? `${unhealthyCount} not working` : overview.workers.length ? "all healthy" : "",
    );
    leaderboard.update(overview.members);
  }
  return {
    node: createElement(
      "div.page",
      createElement("h1.visually-hidden", "Overview"),
      totalTiles.node,
      createElement("div.split", jobs.node, sidebar),
    ),
    update,
  };
}
