"""Memory, file descriptors, Redis keys and bucket objects over ten thousand iterations."""

import json
import signal
import time

import psutil
import pytest

from tests.support.processes import wait_until

JOB = {
    "model": {"name": "mlp", "width": 4},
    "dataset": "synthetic",
    "hyperparameters": {"batch_size": 8, "epochs": 100},
    "distributed": {"strategy": "data_parallel"},
}
MEASURED_ITERATIONS = (2100, 10_100)  # each is halfway between two checkpoints


def measure_resource_usage(local_cluster, run):
    processes = {
        "coordinator": psutil.Process(run.process.pid),
        "worker": psutil.Process(local_cluster.workers["cpu"].process.pid),
        "garage": local_cluster.get_server_process("garage"),
    }
    return {
        **{f"{name} MB": process.memory_info().rss // 10**6 for name, process in processes.items()},
        "open files": sum(process.num_fds() for process in processes.values()),
        "Redis MB": local_cluster.redis.info("memory")["used_memory"] // 10**6,
        "Redis keys": local_cluster.redis.dbsize(),
        "subscriptions": len(local_cluster.redis.pubsub_channels()) + local_cluster.redis.pubsub_numpat(),
        "objects": len(list(local_cluster.store.list_keys(f"jobs/{run.job_id}/"))),
    }


def wait_for_iteration(run, iteration):
    def has_reached_iteration():
        time.sleep(0.3)  # each check opens a database connection, which would slow the job
        return run.iteration >= iteration

    wait_until(has_reached_iteration, 3000)


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_resource_usage_is_bounded(local_cluster):
    local_cluster.ensure_workers("cpu")
    run, measurements = local_cluster.start(JOB), []
    for iteration in MEASURED_ITERATIONS:
        wait_for_iteration(run, iteration)
        measurements.append(measure_resource_usage(local_cluster, run))
        print(iteration, measurements[-1])
    run.send_signal(signal.SIGINT)
    lines = (run.wait(130).results / "metrics.jsonl").read_text().splitlines()
    train_seconds = [json.loads(line)["train_seconds"] for line in lines]
    durations = [round(train_seconds[end] - train_seconds[end - 1000]) for end in range(1000, 10_001, 1000)]
    print("Seconds per 1,000 iterations:", durations)

    early_usage, late_usage = measurements
    assert not {name for name in early_usage if late_usage[name] > 1.15 * early_usage[name] + 20}
