"""The coordinator's cost per iteration and per update: `python -m benchmarks.coordinator [CASE]...`."""

import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from tests.support.cluster import LocalCluster, RunProcess, open_temporary_cluster
from tests.support.processes import ManagedProcess, build_environment, wait_until

MLP_6M = {"name": "mlp", "width": 2380}
MLP_100M = {"name": "mlp", "width": 9870}
ONE_BATCH = {"strategy": "data_parallel", "batches_per_work_unit": 1}


@dataclass(frozen=True)
class Measurement:
    iteration: int
    cpu_seconds: float
    megabytes: float


def measure_latency(local_cluster: LocalCluster) -> None:
    for worker_count in 1, 2:
        with (
            _run_workers(local_cluster, worker_count),
            _run_job(local_cluster, {"name": "mlp", "width": 8}, worker_count, batch_size=8) as run,
        ):
            time.sleep(15)  # polling would compete with the job for a core
        times = [
            json.loads(line)["train_seconds"]
            for line in (run.results / "metrics.jsonl").read_text().splitlines()
        ][20:]
        durations = [1000 * (after - before) for before, after in pairwise(times)]
        print(
            f"Tiny model on {worker_count}: median {median(durations):.0f} ms, "
            f"mean {sum(durations) / len(durations):.0f} ms"
        )


def measure_processes(local_cluster: LocalCluster) -> None:
    with _run_workers(local_cluster, 32), _run_job(local_cluster, MLP_6M, 32) as run:
        _report_updates("32 worker processes", run, 32, iterations=8)


def measure_slots(local_cluster: LocalCluster) -> None:
    command = [sys.executable, "-m", "benchmarks.load_generator", "256"]
    load_generator = ManagedProcess(
        command,
        local_cluster.directory,
        build_environment(local_cluster.directory / "load-generator", **local_cluster.server_variables),
    )
    try:
        with _run_job(local_cluster, MLP_6M, 256) as run:
            _report_updates("256 task slots", run, 256, iterations=4)
    finally:
        load_generator.kill()


def measure_memory(local_cluster: LocalCluster) -> None:
    with _run_workers(local_cluster, 2):
        with _run_job(local_cluster, {"name": "mlp", "width": 8}, 2) as run:
            idle_megabytes = _measure_after(run, 5).megabytes
        for strategy in "local_steps", "data_parallel":
            with _run_job(local_cluster, MLP_100M, 2, strategy=strategy) as run:
                _measure_after(run, 5)
                peak = _get_peak_megabytes(run) - idle_megabytes
            print(
                f"100 M parameters, {strategy}: at most {peak:.0f} MB above idle, {peak / 400:.1f}x the model"
            )


@contextmanager
def _run_workers(local_cluster: LocalCluster, count: int) -> Iterator[None]:
    for key in range(count):
        local_cluster.add_worker(key)
        if key % 2 or key == count - 1:  # at most two start at once, to limit the load
            local_cluster.wait_for_worker(key)
    try:
        yield
    finally:
        local_cluster.ensure_workers()


@contextmanager
def _run_job(
    local_cluster: LocalCluster,
    model: dict[str, object],
    unit_count: int,
    batch_size: int = 2,
    **distributed: str,
) -> Iterator[RunProcess]:
    job = {
        "model": model,
        "dataset": "synthetic",
        "hyperparameters": {"epochs": 1000, "batch_size": batch_size},
        "distributed": ONE_BATCH | {"num_workunits_per_update": unit_count} | distributed,
        "checkpointing": {"every_n_steps": 3 if model is MLP_100M else 200},
    }
    run = local_cluster.start(job)
    try:
        _measure_after(run, 1)
        yield run
        run.send_signal(signal.SIGINT)
        run.wait(130)
    finally:
        run.kill()


def _measure_after(run: RunProcess, iteration: int) -> Measurement:
    """Wait for `iteration` to commit, then measure the coordinator's process."""
    path = run.results / "metrics.jsonl"
    wait_until(
        lambda: run.process.poll() or (path.exists() and path.read_text().count("\n") >= iteration), 600
    )
    assert run.process.poll() is None, run.output
    process = psutil.Process(run.process.pid)
    return Measurement(iteration, sum(process.cpu_times()[:2]), process.memory_info().rss / 1e6)


def _get_peak_megabytes(run: RunProcess) -> float:
    status = Path(f"/proc/{run.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _report_updates(title: str, run: RunProcess, unit_count: int, iterations: int) -> None:
    measurements = [_measure_after(run, 2 + iteration) for iteration in range(iterations + 1)]
    cpu_ms_per_update = (
        1000 * (measurements[-1].cpu_seconds - measurements[0].cpu_seconds) / (iterations * unit_count)
    )
    sizes = ", ".join(f"{measurement.megabytes:.0f}" for measurement in measurements)
    print(f"{title}: {cpu_ms_per_update:.1f} ms of CPU per update. Megabytes after each iteration: {sizes}")


CASES = {
    "latency": measure_latency,
    "processes": measure_processes,
    "slots": measure_slots,
    "memory": measure_memory,
}

if __name__ == "__main__":
    with open_temporary_cluster() as local_cluster:
        for name in sys.argv[1:] or CASES:
            CASES[name](local_cluster)
