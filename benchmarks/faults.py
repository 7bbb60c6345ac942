"""The cost of faults: `python -m benchmarks.faults [CASE]...`. `kills` requires root, for CPU quotas."""

import signal
import sys
import time
from contextlib import ExitStack
from itertools import pairwise

from benchmarks.testbed.cgroups import create_cgroup
from tests.support.cluster import LocalCluster, RunProcess, open_temporary_cluster
from tests.support.processes import wait_until

JOB = {"model": "dcgan", "hyperparameters": {"epochs": 1000}}
SHORT_UNITS = {"model": "mlp", "dataset": "synthetic", "hyperparameters": {"epochs": 100_000}}
WORKER_COUNT = 4
CORES_PER_WORKER = 0.4
KILL_INTERVAL_SECONDS = 15
KILL_COUNT = 4


def measure_kills(local_cluster: LocalCluster) -> None:
    """A killed worker is restarted at once, and its startup counts as available time."""
    with ExitStack() as stack:
        groups = [stack.enter_context(create_cgroup(f"worker{key}")) for key in range(WORKER_COUNT)]

        def start_worker(key: int) -> None:
            groups[key].add_process(local_cluster.add_worker(key).process.pid)
            groups[key].set_cpu_limit(CORES_PER_WORKER)

        for key in range(WORKER_COUNT):
            start_worker(key)
        run = local_cluster.start(JOB)
        run.wait_for_iterations(8)
        first_iteration = run.iteration
        for kill in range(KILL_COUNT):
            time.sleep(KILL_INTERVAL_SECONDS / 2)
            local_cluster.workers[kill % WORKER_COUNT].kill()
            start_worker(kill % WORKER_COUNT)
            time.sleep(KILL_INTERVAL_SECONDS / 2)
        last_iteration, times = run.iteration, _get_commit_times(run)
        results = [
            unit.result for unit in run.get_units() if first_iteration < unit.iteration <= last_iteration
        ]
        compute_seconds = sum(result["compute_seconds"] for result in results)
        utilization = compute_seconds / (
            WORKER_COUNT * (times[last_iteration - 1] - times[first_iteration - 1])
        )
        print(f"With a kill every {KILL_INTERVAL_SECONDS} s, {utilization:.0%} of worker time was useful")


def measure_frozen_worker(local_cluster: LocalCluster) -> None:
    local_cluster.ensure_workers("cpu", "pi")
    for name, distributed in (
        ("auto", {}),
        ("fixed", {"batches_per_work_unit": 8, "num_workunits_per_update": 2}),
    ):
        run = local_cluster.start(SHORT_UNITS | {"distributed": distributed})
        run.wait_for_iterations(10)
        first_iteration = run.iteration
        local_cluster.workers["pi"].send_signal(signal.SIGSTOP)
        time.sleep(7)
        longest = max(
            after - before for before, after in pairwise(_get_commit_times(run)[first_iteration - 1 :])
        )
        print(f"With a frozen worker and {name} units, the longest iteration took {longest:.1f} s")
        local_cluster.kill_runs()
        local_cluster.ensure_workers("cpu", "pi")


def measure_failover(local_cluster: LocalCluster) -> None:
    local_cluster.ensure_workers("cpu", "pi")
    leader = local_cluster.start(SHORT_UNITS)
    for fault in signal.SIGKILL, signal.SIGSTOP:
        leader.wait_for_iterations()
        standby = local_cluster.resume(leader)
        standby.wait_for_output("Standing by")
        leader.send_signal(fault)
        start_time, iteration = time.monotonic(), leader.iteration
        wait_until(lambda: leader.iteration > iteration)  # noqa: B023
        print(
            f"After {fault.name} to the leader, the standby commits in {time.monotonic() - start_time:.1f} s"
        )
        leader = standby


def _get_commit_times(run: RunProcess) -> list[float]:
    query = "SELECT extract(epoch FROM committed_at) FROM iterations WHERE job_id = :id ORDER BY iteration"
    return [float(seconds) for (seconds,) in run.local_cluster.execute_sql(query, id=run.job_id)]


CASES = {"kills": measure_kills, "silence": measure_frozen_worker, "takeover": measure_failover}

if __name__ == "__main__":
    with open_temporary_cluster() as local_cluster:
        for name in sys.argv[1:] or CASES:
            CASES[name](local_cluster)
            local_cluster.kill_runs()
            local_cluster.ensure_workers()
