// One job. Its history is read once, and its stream adds the rest.

import { get, openStream } from "../api.js";
import { createElement } from "../dom.js";
import { createChart } from "../components/chart.js";
import { Curve, isLoss, buildLine, listMetricNames } from "../components/curve.js";
import { createFilesCard } from "../components/files.js";
import { createJobHeader } from "../components/job_header.js";
import { createLogCard } from "../components/log.js";
import { isSampleImage, createSamplesCard } from "../components/samples.js";
import { isTraining } from "../components/status.js";
import { createTimingCard } from "../components/timing.js";
import { createCard, createSelect, createEmptyState, createErrorNotice } from "../components/widgets.js";
import { createWorkerList } from "../components/workers.js";

const ARTIFACT_POLL_MILLISECONDS = 15_000;
const ARTIFACT_POLL_OVERLAP = 20;
const RENDER_DELAY_MILLISECONDS = 100;

function createChartCards(signal) {
  const placeholderText = "Waiting for the first iteration.";
  const loss = createChart({ name: "Loss", signal, placeholderText });
  const throughput = createChart({ name: "Throughput", signal, placeholderText, fromZero: true });
  const evaluation = createChart({ name: "Evaluation", signal });
  const [metric, timing] = [createSelect("Metric", () => update(currentPoints)), createTimingCard()];
  const evaluationCard = createCard("evaluation", "Evaluation", evaluation.node, metric.node);
  let currentPoints = [];

  function update(points) {
    const names = listMetricNames((currentPoints = points));
    const buildMetricLine = (name) => buildLine(name, points, (point) => point.metrics[name]);
    const evaluationNames = names.filter((name) => !isLoss(name));
    loss.update(names.filter(isLoss).map(buildMetricLine));
    throughput.update([buildLine("samples per second", points, (point) => point.throughput)]);
    metric.update(evaluationNames);
    evaluationCard.hidden = !evaluationNames.length;
    evaluation.update(evaluationNames.length ? [buildMetricLine(metric.node.value)] : []);
    timing.update(points);
  }
  update([]);
  const cards = [
    createCard("loss", "Loss", loss.node),
    createCard("throughput", "Throughput", throughput.node),
  ];
  return { node: createElement("div.charts", cards, evaluationCard, timing.node), update };
}

export function createJobView({ id, signal }) {
  const [curve, errorNotice, log, files] = [
    new Curve(),
    createErrorNotice(),
    createLogCard(),
    createFilesCard(),
  ];
  const [header, charts, samples] = [
    createJobHeader(id, showJob),
    createChartCards(signal),
    createSamplesCard(signal),
  ];
  const workers = createWorkerList(createEmptyState("No worker is on this job now."));
  const training = createElement("div.training", samples.node, charts.node);
  const lowerRow = createElement("div.pair", createCard("machines", "Workers", workers.node), files.node);
  const page = createElement("div.page", { hidden: true }, header.node, training, lowerRow, log.node);
  let job, isOwner, cursor, hasHistory, renderTimer;
  let [newLines, artifactCount, listedAt, hasStatusChanged] = [[], 0, performance.now(), false];

  function showJob(changes) {
    if (signal.aborted) return;
    job = { ...job, ...changes };
    page.hidden = false;
    training.hidden = Boolean(job.spec.script);
    header.update(job, isOwner);
    if (!isTraining(job)) workers.update([]);
  }

  /** Sample images are listed last, so polling for new ones can skip most known artifacts. */
  async function listArtifacts(start = 0) {
    listedAt = performance.now();
    const items = [];
    for (let offset = start; offset !== null;) {
      const { artifacts } = await get(`/api/experiments/${id}?offset=${offset}`);
      items.push(...artifacts.items);
      offset = artifacts.next;
    }
    artifactCount = start + items.length;
    samples.add(items);
    if (!start) files.update(items.filter((artifact) => !isSampleImage(artifact)));
  }

  /** Events arrive in bursts, and each burst is rendered once. */
  function renderEvents() {
    renderTimer = null;
    if (signal.aborted) return;
    charts.update(curve.points);
    log.add(newLines.splice(0));
    if (hasStatusChanged)
      errorNotice.run(() => Promise.all([get(`/api/jobs/${id}`).then(showJob), listArtifacts()]));
    hasStatusChanged = false;
  }

  function onMessage(event) {
    cursor = event.cursor ?? cursor;
    if (event.type === "resource") return workers.update(event.workers);
    if (event.type === "metric") curve.add(event);
    if (event.type === "log") newLines.push(event);
    if (event.type === "state") hasStatusChanged = true;
    renderTimer ??= setTimeout(renderEvents, RENDER_DELAY_MILLISECONDS);
  }

  /** Fetches the history after the stream has opened, so that no event is missed. */
  async function onOpen() {
    if (hasHistory && cursor) return;
    const paths = ["", "/metrics?points=400", "/logs"].map((path) => `/api/jobs/${id}${path}`);
    const [currentJob, points, lines] = await Promise.all([...paths.map(get), listArtifacts()]);
    for (const point of points.items) curve.add(point);
    newLines.push(...lines.items);
    hasHistory = true;
    showJob(currentJob);
    renderEvents();
  }

  function expectsSampleImages() {
    const isGenerator = Object.keys(job.metrics).some((name) => /^[gd]_|generator|discriminator/.test(name));
    return (
      isTraining(job) && (!samples.node.hidden || isGenerator || typeof job.spec.sample_interval === "number")
    );
  }

  function update(overview) {
    isOwner = overview.owner;
    if (!job) return;
    showJob(overview.jobs.find((other) => other.id === id));
    if (
      expectsSampleImages() &&
      !document.hidden &&
      performance.now() - listedAt > ARTIFACT_POLL_MILLISECONDS
    ) {
      errorNotice.run(() => listArtifacts(Math.max(0, artifactCount - ARTIFACT_POLL_OVERLAP)));
    }
  }

  // A rejected WebSocket reports no reason, so the job is fetched first.
  errorNotice.run(async () => {
    showJob(await get(`/api/jobs/${id}`));
    const query = () => ({ after: cursor ?? "now" });
    openStream(`/api/jobs/${id}/stream`, { signal, onOpen, onMessage, query });
  });
  return { node: createElement("div.page", errorNotice.node, page), update };
}
