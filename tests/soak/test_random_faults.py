"""Two hundred random faults in one job."""

import random
import signal
import time
from collections import Counter
from functools import partial

import pytest

from tests.support.cluster import tensors_equal
from tests.support.faults import kill_after_call
from tests.support.processes import wait_until

FAULT_COUNT = 200
JOB = {
    "model": {"name": "cnn", "width": 2},
    "dataset": "synthetic",
    "hyperparameters": {"batch_size": 8, "lr": 0.002, "epochs": 100},
    "distributed": {"batches_per_work_unit": 1, "num_workunits_per_update": 3},
    "checkpointing": {"every_n_steps": 25},
}
SAMPLES_PER_ITERATION = 3 * 8
QUEUES = ("cpu", "pi")
COMMIT_METHOD = "gradchord.coordinator.postgres.commit_log:CommitLog.commit_iteration"


class FaultInjector:
    def __init__(self, local_cluster, seed):
        self.local_cluster, self.rng = local_cluster, random.Random(seed)
        self.runs = [local_cluster.start(JOB)]

    def choose_faults(self, count):
        short_faults = [
            self.kill_worker,
            self.stop_worker,
            self.freeze_worker,
            self.corrupt_cache,
            self.flush_redis,
            self.kill_coordinator,
            self.freeze_coordinator,
            self.kill_server,
        ]
        return [*self.rng.choices(short_faults, k=count - 1), self.stop_s3_for_one_minute]

    def kill_worker(self):
        self._choose_worker().kill()

    def stop_worker(self):
        (worker := self._choose_worker()).send_signal(signal.SIGTERM)
        worker.process.wait(30)
        assert worker.process.poll() == 0, worker.output

    def freeze_worker(self):
        self._choose_worker().send_signal(signal.SIGSTOP)
        time.sleep(self.rng.choice([0.3, 0.3, 5]))

    def corrupt_cache(self):
        for shard_path in (self.local_cluster.directory / "worker" / "cache").iterdir():
            shard_path.write_bytes(b"corrupt")

    def flush_redis(self):
        self.local_cluster.redis.flushall()

    def kill_coordinator(self):
        self.runs[-1].kill()
        self.runs.append(self.local_cluster.resume(self.runs[0]))

    def freeze_coordinator(self):
        self.runs[-1].send_signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(0, 1))
        self.runs[-1].send_signal(signal.SIGCONT)

    def kill_server(self):
        self.local_cluster.kill_server(name := self.rng.choice(["redis", "postgres", "garage"]))
        self.local_cluster.restart_server(name)
        wait_until(self.local_cluster.are_servers_ready)

    def stop_s3_for_one_minute(self):
        self.local_cluster.kill_server("garage")
        time.sleep(60)
        self.local_cluster.restart_server("garage")

    def _choose_worker(self):
        return self.local_cluster.workers[self.rng.choice(QUEUES)]


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_random_faults_lose_no_commit_and_keep_weights_identical(local_cluster):
    local_cluster.ensure_workers(*QUEUES)
    injector = FaultInjector(local_cluster, seed=0)
    faults = injector.choose_faults(FAULT_COUNT)
    for inject_fault in faults:
        injector.runs[-1].wait_for_iterations(1)
        time.sleep(injector.rng.uniform(0, 0.1))
        committed_iteration = injector.runs[0].iteration
        inject_fault()
        local_cluster.ensure_workers(*QUEUES)
        assert injector.runs[0].iteration >= committed_iteration, f"{inject_fault.__name__} lost an iteration"
    last_run = injector.runs[-1]
    last_run.wait_for_iterations()
    last_run.send_signal(signal.SIGINT)
    iteration_count = last_run.wait(130).summary["iterations"]
    print(f"{iteration_count} iterations with faults {dict(Counter(fault.__name__ for fault in faults))}")
    assert last_run.get_committed_positions() == list(range(iteration_count * SAMPLES_PER_ITERATION))

    pause_at_same_iteration = partial(kill_after_call, COMMIT_METHOD, iteration_count, signal.SIGINT)
    reference_run = local_cluster.start(JOB, inject_fault=pause_at_same_iteration).wait(130, 1500)
    assert reference_run.summary["iterations"] == iteration_count
    assert tensors_equal(last_run.load_weights(), reference_run.load_weights())
