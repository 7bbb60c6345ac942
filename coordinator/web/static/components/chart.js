// A line chart that adapts to its container's size, the page's font size and the color scheme.

import { createElement, createKeyedList, setText } from "../dom.js";
import { formatCount, formatNumber } from "../format.js";

const COLOR_COUNT = 8;
const DASHES = ["solid", "dash", "dot"];
const MAX_MARKERS = 30;

export function createSwatch(index) {
  const node = createElement("i.swatch");
  node.style.color = `var(--line-${index % COLOR_COUNT})`;
  node.style.borderTopStyle = ["solid", "dashed", "dotted"][Math.floor(index / COLOR_COUNT)];
  return node;
}

/** Plotly interprets markup in names, so it receives only numbers, and the legend is rendered separately. */
function buildPlotlyFigure(lines, fromZero, container) {
  const style = getComputedStyle(document.documentElement);
  const [rem, getColor] = [parseFloat(style.fontSize), (name) => style.getPropertyValue(`--${name}`).trim()];
  const data = lines.map(({ x, y }, index) => ({
    x: [...x], // Plotly redraws only for new arrays
    y: [...y],
    mode: x.length <= MAX_MARKERS ? "lines+markers" : "lines",
    line: {
      color: getColor(`line-${index % COLOR_COUNT}`),
      width: rem / 8,
      dash: DASHES[Math.floor(index / COLOR_COUNT)],
    },
    marker: { size: rem / 2.8 },
    fill: fromZero ? "tozeroy" : "none",
    fillcolor: `${getColor(`line-${index % COLOR_COUNT}`)}22`,
    hoverinfo: "none",
    cliponaxis: false,
  }));
  const axis = { fixedrange: true, automargin: true, zeroline: false, nticks: 6, ticklabelstandoff: rem / 3 };
  const isShort = lines.every(({ x }) => !(x.at(-1) > 5));
  const spikeOptions = {
    showspikes: true,
    spikemode: "across",
    spikethickness: -2,
    spikecolor: getColor("muted"),
  };
  const layout = {
    width: container.clientWidth,
    height: container.clientHeight,
    margin: { t: rem / 2, r: rem / 2, b: 0, l: 0 },
    font: { family: style.fontFamily, size: rem * 0.82, color: getColor("muted") },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    showlegend: false,
    dragmode: false,
    hovermode: "x",
    xaxis: { ...axis, ...spikeOptions, showgrid: false, ...(isShort && { dtick: 1 }) },
    yaxis: { ...axis, gridcolor: getColor("border"), rangemode: fromZero ? "tozero" : "normal" },
  };
  return { data, layout, config: { displayModeBar: false } };
}

/** `update` takes lines of `{ label, x, y }`. The legend shows their last values, or those at the pointer. */
export function createChart({ name, signal, fromZero = false, placeholderText = "Nothing to draw yet." }) {
  const [container, legend, xLabel] = [
    createElement("div.plot", { role: "img" }),
    createElement("ul.legend"),
    createElement("span.x-label"),
  ];
  const placeholder = createElement("p", placeholderText);
  const node = createElement("div.chart", createElement("div.chart-header", legend, xLabel), container);
  const plot = createElement("div.plotly-box");
  let lines = [];
  let hoveredX = Infinity;
  let xName = "iteration";

  const renderLegend = createKeyedList(
    legend,
    (row) => `${row.index} ${row.label}`,
    ({ index, label }) => {
      const value = createElement("strong");
      return {
        node: createElement("li", createSwatch(index), createElement("span", label), value),
        update: (row) => setText(value, formatNumber(row.value)),
      };
    },
  );

  function updateLegend(x = hoveredX) {
    hoveredX = x;
    const getValueAtX = (line) => line.y[line.x.findLastIndex((lineX) => lineX <= x)];
    renderLegend(lines.map((line, index) => ({ index, label: line.label, value: getValueAtX(line) })));
    setText(
      xLabel,
      !plot.isConnected ? "" : Number.isFinite(x) ? `${xName} ${formatNumber(x)}` : `by ${xName}`,
    );
  }

  function drawChart() {
    const pointCount = Math.max(0, ...lines.map((line) => line.x.length));
    if (!pointCount) container.replaceChildren(placeholder);
    else if (container.clientWidth) {
      const isNew = !plot.on;
      if (!plot.isConnected) container.replaceChildren(plot);
      Plotly.react(plot, buildPlotlyFigure(lines, fromZero, container));
      if (isNew) {
        plot.on("plotly_hover", ({ points }) => updateLegend(points[0].x));
        plot.on("plotly_unhover", () => updateLegend(Infinity));
      }
    }
    container.dataset.points = pointCount;
    container.ariaLabel = `${name}, a chart of ${formatCount(pointCount)} points`;
    updateLegend();
  }

  const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
  darkModeQuery.addEventListener("change", drawChart, { signal });
  // A frame later, as drawing may wrap the legend and so resize the box again.
  const observer = new ResizeObserver(() => requestAnimationFrame(() => signal.aborted || drawChart()));
  observer.observe(container);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    Plotly.purge(plot);
  });

  function update(newLines, newXName = xName) {
    [lines, xName] = [newLines, newXName];
    if (!signal.aborted) drawChart();
  }
  return { node, update };
}
