"""Members with outbound connections only: `python -m benchmarks.members [CASE]...`. Requires root."""

import os
import re
import sys
import time
from contextlib import ExitStack
from functools import partial
from statistics import mean

from benchmarks.testbed.cgroups import create_cgroup
from benchmarks.workloads import FASHION_MNIST
from tests.support.byzantine import CORRUPTION_KINDS, corrupt_updates
from tests.support.lan import Lan, open_local_network
from tests.support.processes import wait_until
from tests.support.service import ServiceProcess, run_service

CLASSIFIER = {"model": "cnn", "dataset": str(FASHION_MNIST), "hyperparameters": {"epochs": 2}}
LONG_JOB = {"hyperparameters": {"epochs": 1000}}
SLOW_CORES = 0.04
CORES_PER_WORKER = 0.35
TRIAL_SECONDS = 12
TRIAL_COUNT = 4


def measure_join(lan: Lan, cluster: ServiceProcess) -> None:
    cluster.submit({"model": "dcgan"} | LONG_JOB)
    for method in ("invite", "discovery") * 2:
        name = f"{method}-{len(cluster.workers)}"
        arguments = cluster.create_invite(name) if method == "invite" else f"--name={name}"
        start_time, worker = time.monotonic(), lan.run_join_command(cluster, 0, arguments)
        if method == "discovery":
            worker.wait_for_output("gradchord approve")
            cluster.start_command("approve", re.findall(r"approve (\d+-\d+)", worker.output)[0]).wait()
        wait_until(partial(cluster.execute_sql, "SELECT 1 FROM daily_credit WHERE handle = :name", name=name))
        print(f"By {method}: the first unit was committed after {time.monotonic() - start_time:.1f} s")
        worker.kill()


def measure_byzantine_detection(lan: Lan, cluster: ServiceProcess) -> None:
    """Six honest workers, one of them slow, and two workers whose behavior differs in each job."""
    with create_cgroup("slow") as slow_group:
        honest = [
            lan.add_member(cluster, host, f"honest-{host}", partial(_configure_member, "clean"))
            for host in range(6)
        ]
        cluster.wait_for_workers(6)
        slow_group.add_process(honest[0].process.pid)
        slow_group.set_cpu_limit(SLOW_CORES)
        for index, kind in enumerate(("clean", *CORRUPTION_KINDS, "clean")):
            inject_fault = partial(_configure_member, kind)
            names = [f"{kind}-{index}-{host}" for host in (6, 7)]
            pair = [lan.add_member(cluster, host, name, inject_fault) for host, name in enumerate(names, 6)]
            cluster.wait_for_workers(8)
            job = cluster.wait_for_completion(cluster.submit(CLASSIFIER), timeout=600)
            quarantined = cluster.execute_sql(
                "SELECT handle, units FROM leaderboard WHERE status = 'quarantined'"
            )
            is_violation = "kind IN ('mismatch', 'rejected')"
            last_violation_query = (
                f"SELECT max(iteration) FROM incidents WHERE job_id = :id AND {is_violation}"
            )
            print(
                f"{kind}: accuracy {job['metrics']['accuracy']:.2%} in {job['iteration']} iterations; "
                f"quarantined, with their credit: "
                f"{[tuple(row) for row in quarantined if row.handle in names]} "
                f"by iteration {cluster.execute_sql(last_violation_query, id=job['id'])[0][0]}; "
                f"honest members: {sum(row.handle.startswith(('honest', 'clean')) for row in quarantined)}"
            )
            for worker in pair:
                worker.kill()
            cluster.wait_for_workers(6)
        findings_query = "SELECT kind, count(*) FROM findings WHERE member ~ '^(honest|clean)' GROUP BY kind"
        print("Findings on honest members:", dict(cluster.execute_sql(findings_query)))
        print(
            "Units of the slow member:",
            cluster.execute_sql("SELECT units FROM leaderboard WHERE handle = 'honest-0'")[0][0],
        )


def _configure_member(kind: str) -> None:
    os.nice(10)  # the coordinator has priority, as if it had its own machine
    if kind != "clean":
        corrupt_updates(kind)


def measure_overhead(lan: Lan, cluster: ServiceProcess) -> None:
    """Compare two unverified workers on loopback with two members, in alternating trials."""
    for host in range(2):
        cluster.add_worker("-Q", "pi")
        lan.add_member(cluster, host, f"member-{host}")
    cluster.wait_for_workers(4)
    for model in "cnn", "dcgan":
        job = CLASSIFIER | LONG_JOB | {"model": model}
        jobs = [cluster.submit(job | {"resources": {"queues": [queue]}}) for queue in ("pi", "cpu")]
        for job_id in jobs:
            cluster.wait_for_iterations(job_id, 8)
            _request_status(cluster, job_id, "pause", "PAUSED")
        speeds: dict[str, list[float]] = {job_id: [] for job_id in jobs}
        for trial in range(TRIAL_COUNT):
            for job_id in jobs[:: -1 if trial % 2 else 1]:
                speeds[job_id].append(_measure_speed(cluster, job_id))
        owner_speeds, member_speeds = speeds.values()
        ratios = [f"{member / owner:.0%}" for owner, member in zip(owner_speeds, member_speeds, strict=True)]
        owner_speed, member_speed = mean(owner_speeds), mean(member_speeds)
        print(f"{model}: members reach {member_speed / owner_speed:.1%} of {owner_speed:.0f}/s", ratios)


def measure_isolated_overhead(lan: Lan, cluster: ServiceProcess) -> None:
    """Run both pairs concurrently, each worker with a CPU quota that simulates its own machine."""
    with ExitStack() as stack:
        workers = [cluster.add_worker("-Q", "pi") for _ in range(2)]
        workers += [lan.add_member(cluster, host, f"member-{host}") for host in range(2)]
        cluster.wait_for_workers(4)
        for index, worker in enumerate(workers):
            (group := stack.enter_context(create_cgroup(f"worker{index}"))).add_process(worker.process.pid)
            group.set_cpu_limit(CORES_PER_WORKER)
        for model in "cnn", "dcgan":
            job = CLASSIFIER | LONG_JOB | {"model": model}
            jobs = [cluster.submit(job | {"resources": {"queues": [queue]}}) for queue in ("pi", "cpu")]
            for job_id in jobs:
                cluster.wait_for_iterations(job_id, 4)
            first_iterations = [cluster.get_job(job_id)["iteration"] + 1 for job_id in jobs]
            time.sleep(TRIAL_COUNT * TRIAL_SECONDS)
            owner_speed, member_speed = map(cluster.get_throughput, jobs, first_iterations, strict=True)
            print(f"{model}: members reach {member_speed / owner_speed:.1%} of {owner_speed:.0f}/s")
            cluster.cancel_all_jobs()


def _measure_speed(cluster: ServiceProcess, job_id: str) -> float:
    _request_status(cluster, job_id, "resume", "RUNNING")
    # Skip the spot check that each member gets when a job is loaded.
    first_iteration = cluster.wait_for_iterations(job_id, 5)["iteration"] + 1
    time.sleep(TRIAL_SECONDS)
    _request_status(cluster, job_id, "pause", "PAUSED")
    return float(cluster.get_throughput(job_id, first_iteration))


def _request_status(cluster: ServiceProcess, job_id: str, action: str, status: str) -> None:
    cluster.call_api(f"/api/jobs/{job_id}/{action}", method="POST")
    cluster.wait_for_job(job_id, lambda job: job["status"] == status)


CASES = {
    "join": measure_join,
    "byzantine": measure_byzantine_detection,
    "overhead": measure_overhead,
    "isolated": measure_isolated_overhead,
}


def main(names: list[str]) -> None:
    with open_local_network(8) as lan:
        for name in names or CASES:
            with run_service("--lan") as cluster:
                CASES[name](lan, cluster)


if __name__ == "__main__":
    main(sys.argv[1:])
