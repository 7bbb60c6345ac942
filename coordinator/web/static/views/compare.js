// Several runs on one chart, with the parameters in which they differ.

import { requestJson } from "../api.js";
import { createElement } from "../dom.js";
import { formatNumber, formatPlural, formatParameter } from "../format.js";
import { createChart, createSwatch } from "../components/chart.js";
import { buildLine, listMetricNames } from "../components/curve.js";
import {
  createCard,
  createSelect,
  createEmptyState,
  createErrorNotice,
  createTable,
} from "../components/widgets.js";

export const MAX_RUNS = 20;
/** The ids of the jobs that are selected in the overview. */
export const selectedJobIds = new Set();

const THROUGHPUT = "samples per second";
const AXES = { iteration: (point) => point.step, second: (point) => point.seconds };

function createCurvesCard(runs, signal) {
  const plot = createChart({ name: "The runs", signal, placeholderText: "These runs have no curves." });
  const [metric, axis] = [createSelect("Metric", drawChart), createSelect("Horizontal axis", drawChart)];
  const names = listMetricNames(runs.flatMap((run) => run.curve));

  function drawChart() {
    const name = metric.node.value;
    const getValue = (point) => (name === THROUGHPUT ? point.throughput : point.metrics[name]);
    plot.update(
      runs.map((run) => buildLine(run.name, run.curve, getValue, AXES[axis.node.value])),
      axis.node.value,
    );
  }
  metric.update([...new Set([...names, THROUGHPUT])]);
  axis.update(Object.keys(AXES));
  drawChart();
  return createCard(
    "curves",
    "Curves",
    plot.node,
    createElement("div.controls", metric.node, "by", axis.node),
  );
}

function createDifferencesCard({ runs, differing }) {
  const metrics = listMetricNames(runs);
  const head = createElement(
    "tr",
    createElement("th", "Run"),
    differing.map((name) => createElement("th", name)),
    metrics.map((name) => createElement("th.number", name)),
  );
  const rows = runs.map((run, index) =>
    createElement(
      "tr",
      createElement(
        "th",
        { scope: "row" },
        createSwatch(index),
        createElement("a", { href: `#/jobs/${run.run_id}` }, run.name),
      ),
      differing.map((name) => createElement("td", formatParameter(run.parameters[name]))),
      metrics.map((name) => createElement("td.number", formatNumber(run.metrics[name]))),
    ),
  );
  const aside = createElement("span.aside", differing.length ? "" : "all have the same parameters");
  return createCard(
    "differences",
    "Differences and results",
    createTable("Runs", head, createElement("tbody", rows)),
    aside,
  );
}

export function createCompareView({ id, signal }) {
  const ids = [...new Set(id?.split(",").filter(Boolean) ?? selectedJobIds)].slice(0, MAX_RUNS);
  if (!ids.length) {
    const createLink = (href, text) => createElement("a", { href }, text);
    const hint = [
      "Select jobs in the ",
      createLink("#/", "overview"),
      ", or open a ",
      createLink("#/sweeps", "sweep"),
      ".",
    ];
    return { node: createElement("div.card", createEmptyState("Nothing to compare yet.", ...hint)) };
  }
  const [errorNotice, results] = [createErrorNotice(), createElement("div.page")];
  let chartController;
  const loadComparison = () =>
    errorNotice.run(async () => {
      const comparison = await requestJson("POST", "/api/experiments/compare", { run_ids: ids });
      if (signal.aborted) return;
      chartController?.abort();
      chartController = new AbortController();
      results.replaceChildren(
        createCurvesCard(comparison.runs, chartController.signal),
        createDifferencesCard(comparison),
      );
    });
  signal.addEventListener("abort", () => chartController?.abort());
  loadComparison();
  const title = createElement(
    "div.title",
    createElement("h1", `Comparing ${formatPlural(ids.length, "run")}`),
    createElement("button", { onclick: loadComparison }, "Refresh"),
  );
  return { node: createElement("div.page", title, errorNotice.node, results) };
}
