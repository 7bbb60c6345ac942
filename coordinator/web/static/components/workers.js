// The list of workers, with their health and throughput.

import { createElement, createKeyedList, setText } from "../dom.js";
import { formatCount, joinParts, formatPlural, capitalize } from "../format.js";

function createWorkerRow({ name }) {
  const [details, activity, throughput] = [
    createElement("small"),
    createElement("small.activity"),
    createElement("strong"),
  ];
  const node = createElement(
    "li",
    createElement("i.dot"),
    createElement("span.name", name),
    createElement("span.amount", throughput),
    details,
    activity,
  );
  function update({ queues, machine, healthy, ...worker }) {
    node.dataset.health = !healthy ? "bad" : worker.job_id ? "busy" : "idle";
    const size =
      machine && (machine.gpus ? formatPlural(machine.gpus, "GPU") : formatPlural(machine.cores, "core"));
    setText(details, machine ? joinParts(machine.host, machine.device, size) : joinParts(...queues));
    setText(activity, capitalize(worker.doing));
    setText(
      throughput,
      worker.job_id && worker.samples_per_second ? `${formatCount(worker.samples_per_second)}/s` : "",
    );
  }
  return { node, update };
}

export function createWorkerList(emptyState) {
  const list = createElement("ul.rows.workers");
  const renderWorkers = createKeyedList(list, (worker) => worker.name, createWorkerRow);
  function update(workers) {
    emptyState.hidden = workers.length > 0;
    renderWorkers(workers);
  }
  return { node: createElement("div", list, emptyState), update };
}
