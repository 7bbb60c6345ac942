// The sample grid, with a slider over time.

import { fetchBlobUrl } from "../api.js";
import { createElement, setText } from "../dom.js";
import { formatCount } from "../format.js";
import { createCard, createErrorNotice } from "./widgets.js";

const SAMPLE_PATH_PATTERN = /^samples\/iteration_(\d+)\.png$/;
const FRAME_MILLISECONDS = 200;
const MAX_FRAMES = 50;

export const isSampleImage = (artifact) => SAMPLE_PATH_PATTERN.test(artifact.path);

export function createSamplesCard(signal) {
  const image = createElement("img", { alt: "" });
  const slider = createElement("input", {
    type: "range",
    min: 0,
    max: 0,
    "aria-label": "Iteration of the samples",
  });
  const [caption, playButton, errorNotice] = [
    createElement("span.aside"),
    createElement("button", "Play"),
    createErrorNotice(),
  ];
  const body = createElement(
    "div.sample-player",
    createElement("div.frame", image),
    createElement("div.player-controls", playButton, slider),
    errorNotice.node,
  );
  const node = createCard("samples", "Samples", body, caption);
  const urls = new Map();
  let steps = [];
  let displayedStep, isLoading, playbackTimer;

  const getSelectedStep = () => steps[slider.valueAsNumber];
  const isAtEnd = () => slider.valueAsNumber >= steps.length - 1;

  /** Sends one request at a time, so dragging skips intermediate images. */
  async function loadImage() {
    if (isLoading) return;
    isLoading = true;
    await errorNotice.run(async () => {
      while (displayedStep !== getSelectedStep() && !signal.aborted) {
        const step = getSelectedStep();
        const url = await fetchBlobUrl(urls.get(step));
        URL.revokeObjectURL(image.src);
        image.src = url;
        await image.decode().catch(() => {});
        image.alt = `Samples at iteration ${step}`;
        slider.ariaValueText = `iteration ${step}`;
        setText(caption, `iteration ${formatCount(step)}`);
        displayedStep = step;
      }
    });
    if (signal.aborted) URL.revokeObjectURL(image.src);
    isLoading = false;
  }

  function stopPlayback() {
    clearInterval(playbackTimer);
    playbackTimer = null;
    setText(playButton, "Play");
  }

  function advanceFrame() {
    if (isLoading) return;
    slider.valueAsNumber += Math.ceil(steps.length / MAX_FRAMES);
    if (isAtEnd()) stopPlayback();
    loadImage();
  }

  playButton.onclick = () => {
    if (playbackTimer) return stopPlayback();
    if (isAtEnd()) slider.value = 0;
    loadImage();
    playbackTimer = setInterval(advanceFrame, FRAME_MILLISECONDS);
    setText(playButton, "Stop");
  };
  slider.oninput = () => {
    stopPlayback();
    loadImage();
  };
  signal.addEventListener("abort", () => {
    stopPlayback();
    URL.revokeObjectURL(image.src);
  });

  /** A slider at its maximum advances to the newest image. */
  function add(artifacts) {
    const wasAtEnd = isAtEnd();
    for (const { path, url } of artifacts.filter(isSampleImage))
      urls.set(Number(SAMPLE_PATH_PATTERN.exec(path)[1]), url);
    steps = [...urls.keys()].sort((a, b) => a - b);
    node.hidden = !steps.length;
    slider.max = Math.max(0, steps.length - 1);
    slider.disabled = playButton.disabled = steps.length < 2;
    if (wasAtEnd) slider.value = slider.max;
    loadImage();
  }
  node.hidden = true;
  return { node, add };
}
