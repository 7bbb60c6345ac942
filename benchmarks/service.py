"""Sweeps and dashboard viewers on `gradchord up`: `python -m benchmarks.service [sweep] [viewers]`."""

import asyncio
import json
import sys
import time
from collections import defaultdict
from statistics import mean, median

import psutil
import torch
from torch.nn.functional import cross_entropy
from websockets.asyncio.client import connect

from benchmarks.simulation import CACHE
from benchmarks.workloads import FASHION_MNIST, Workload, decode_dataset
from gradchord.config.job import JobSpec
from gradchord.models.devices import choose_precision, keep_freed_memory
from gradchord.models.flat_model import CPU
from tests.support.service import ServiceProcess, run_service

LEARNING_RATES = [0.0005, 0.001, 0.0015, 0.002, 0.003, 0.004, 0.006, 0.008]
CLASSIFIER = {"model": "cnn", "dataset": str(FASHION_MNIST), "hyperparameters": {"epochs": 1}}
VIEWER_COUNT = 50
TRIAL_SECONDS = 8
TRIAL_COUNT = 4


def measure_sweep(cluster: ServiceProcess) -> None:
    """Half of the baseline trials run before the sweep and half after, to cancel drift in CPU speed."""
    cluster.ensure_workers(2)
    # No worker can run this job, so it only imports the dataset, before the timing starts.
    import_job_id = cluster.submit(CLASSIFIER | {"resources": {"memory_gb": 10**6}})
    cluster.wait_for_job(import_job_id, lambda job: job["imported"])
    cluster.cancel_all_jobs()
    baselines = [_train_baseline(lr) for lr in LEARNING_RATES[:4]]
    (cluster.directory / "rates.json").write_text(
        json.dumps({"job": CLASSIFIER, "grid": {"hyperparameters.lr": LEARNING_RATES}})
    )
    start_time = time.monotonic()
    cluster.start_command("sweep", "rates.json", "--output=rates").wait(timeout=3000)
    seconds = time.monotonic() - start_time
    baselines += [_train_baseline(lr) for lr in LEARNING_RATES[4:]]
    trials = json.loads((cluster.directory / "rates" / "summary.json").read_text())["trials"]
    baseline_seconds = sum(seconds for seconds, _ in baselines)
    print(
        f"Plain PyTorch: {baseline_seconds:.1f} s, accuracy {mean(accuracy for _, accuracy in baselines):.2%}"
    )
    print(
        f"The sweep: {seconds:.1f} s, accuracy {mean(t['accuracy'] for t in trials):.2%}",
        f"{baseline_seconds / seconds:.2f}x",
    )


def _train_baseline(lr: float) -> tuple[float, float]:
    """Train the same recipe on one thread, from memory. Return the seconds and the accuracy."""
    torch.set_num_threads(1)
    keep_freed_memory()
    data = decode_dataset(workload := Workload("cnn", "cnn", {"source": str(FASHION_MNIST)}, 1), CACHE)
    (pixels, labels), held_out, recipe = (
        data.read("train"),
        data.read("held_out"),
        data.build_recipe(workload),
    )
    autocast = torch.autocast("cpu", enabled=choose_precision(JobSpec(), CPU) == "bf16")
    recipe.optimizer(model := recipe.build())  # triggers torch's lazy imports before the timing starts
    start_time, optimizer = time.monotonic(), recipe.optimizer(model)
    ratios = [group["lr"] / recipe.lr for group in optimizer.param_groups]
    for step, batch in enumerate(batches := torch.randperm(len(labels)).split(recipe.batch_size)):
        for group, ratio in zip(optimizer.param_groups, ratios, strict=True):
            group["lr"] = lr * ratio * recipe.schedule(step / len(batches))
        with autocast:
            loss = cross_entropy(model(data.info.to_inputs(pixels[batch])), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        pairs = zip(data.info.to_inputs(held_out[0]).split(256), held_out[1].split(256), strict=True)
        accuracy = recipe.evaluate(model.eval(), pairs)["accuracy"]
    return time.monotonic() - start_time, accuracy


def measure_viewers(cluster: ServiceProcess) -> None:
    """Each viewer reads the dashboard's two streams. The viewers share the workers' cores."""
    cluster.ensure_workers(2)
    cluster.wait_for_iterations(
        job_id := cluster.submit(CLASSIFIER | {"hyperparameters": {"epochs": 1000}}), 8
    )
    url, token = cluster.settings.get_web_url().replace("http", "ws"), cluster.settings.get_api_token()
    paths = f"/api/jobs/{job_id}/stream?after=now", "/api/cluster/stream"

    coordinator, cpu_seconds = psutil.Process(cluster.up_process.process.pid), defaultdict(list)

    async def measure_speed(count: int) -> float:
        async def read_stream(path: str) -> None:
            async with connect(
                url + path, subprotocols=["gradchord", f"bearer.{token}"], proxy=None
            ) as socket:
                async for _ in socket:
                    pass

        tasks = [asyncio.create_task(read_stream(path)) for path in paths * count]
        await asyncio.sleep(1)
        first_iteration = cluster.get_job(job_id)["iteration"] + 2
        before = sum(coordinator.cpu_times()[:2]) + time.process_time()
        await asyncio.sleep(TRIAL_SECONDS)
        cpu_seconds[count].append(sum(coordinator.cpu_times()[:2]) + time.process_time() - before)
        assert all(task.cancel() for task in tasks)
        return float(cluster.get_throughput(job_id, first_iteration))

    speeds: dict[int, list[float]] = {0: [], VIEWER_COUNT: []}
    for trial in range(TRIAL_COUNT):
        for count in [*speeds][:: -1 if trial % 2 else 1]:
            speeds[count].append(asyncio.run(measure_speed(count)))
    ratios = [
        f"{with_viewers / without_viewers:.0%}"
        for without_viewers, with_viewers in zip(*speeds.values(), strict=True)
    ]
    print(
        f"With {VIEWER_COUNT} viewers: {mean(speeds[VIEWER_COUNT]) / mean(speeds[0]):.1%} "
        f"of the speed with none",
        ratios,
    )
    extra_cores = (median(cpu_seconds[VIEWER_COUNT]) - median(cpu_seconds[0])) / TRIAL_SECONDS
    print(f"The viewers and their streams used {extra_cores:.1%} of one core")


CASES = {"sweep": measure_sweep, "viewers": measure_viewers}


def main(names: list[str]) -> None:
    for name in names or CASES:
        with run_service() as cluster:
            CASES[name](cluster)


if __name__ == "__main__":
    main(sys.argv[1:])
