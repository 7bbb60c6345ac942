from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradchord.config.errors import GradchordError
from gradchord.config.job import QUEUES, JobSpec
from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.service.allocation import allocate_workers
from gradchord.coordinator.workers.job_pool import JobWorkerPool
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.coordinator.workers.state import get_mismatch_reason
from gradchord.tasks.messages import Heartbeat, MachineInfo, TaskFailure

RESOURCES = st.fixed_dictionaries(
    {
        "workers": st.sampled_from(["auto", 1, 2, 3]),
        "gpus_per_worker": st.integers(0, 1),
        "queues": st.lists(st.sampled_from(QUEUES), min_size=1, unique=True),
    }
)


def create_registry(queues):
    registry = WorkerRegistry()
    for index, queue in enumerate(queues):
        machine = MachineInfo(host="host", device="cpu", gpus=int(queue == "gpu"), cores=1, memory_bytes=1)
        registry.record_heartbeat(Heartbeat(name=f"w{index}", queues=(queue,), machine=machine), 0)
    return registry


@given(st.lists(RESOURCES, max_size=5), st.lists(st.sampled_from(QUEUES), max_size=8))
def test_jobs_get_quotas_in_order_and_allocation_is_stable(resource_specs, queues):
    jobs = [
        Job(str(rank), JobSpec.parse({"resources": resources}), "", Path())
        for rank, resources in enumerate(resource_specs)
    ]
    workers = (registry := create_registry(queues)).list_available(0)
    allocation = allocate_workers(jobs, workers)
    for job in jobs:
        eligible = [worker.name for worker in workers if not get_mismatch_reason(job.spec, worker)]
        unallocated = [name for name in eligible if allocation.get(name, "z") >= job.id]
        allocated = {name for name in allocation if allocation[name] == job.id}
        assert allocated <= set(eligible)
        assert len(allocated) == min(len(unallocated), job.spec.resources.workers or len(unallocated))
    for worker in workers:
        registry.assign_job(worker.name, allocation.get(worker.name))
    assert allocate_workers(jobs, registry.list_available(0)) == allocation


def record_failures(pool, name, failure_count):
    for _ in range(failure_count):
        pool.record_failure(name, TaskFailure(kind="failed", reason="an error"))


def test_job_fails_only_if_every_eligible_worker_fails():
    registry = create_registry(["cpu", "cpu"])
    registry.assign_job("w0", "job")
    pool = JobWorkerPool(Job("job", JobSpec(), "", Path()), registry, SimpleNamespace(get_time=lambda: 0))
    record_failures(pool, "w0", 9)
    with pytest.raises(GradchordError, match="every worker failed"):
        record_failures(pool, "w1", 1)

    pool.record_commit(["w0"])  # after a commit, w0's failures can fail the job, but only once
    record_failures(pool, "w0", 2)
    with pytest.raises(GradchordError, match="every worker failed"):
        record_failures(pool, "w0", 1)
    record_failures(pool, "w0", 3)
