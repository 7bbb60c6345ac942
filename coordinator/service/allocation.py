"""Which job gets which worker. A pure function of plain values."""

from collections.abc import Callable, Sequence

from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.workers.state import WorkerState, get_mismatch_reason


def allocate_workers(
    jobs: Sequence[Job],
    workers: Sequence[WorkerState],
    is_suspended: Callable[[str, WorkerState], bool] = lambda _job_id, _worker: False,
) -> dict[str, str]:
    """Return each worker's job id. Each job in turn takes the workers that match it, up to its quota."""
    ranks = {job.id: index for index, job in enumerate(jobs)}
    unassigned, job_by_worker, unmatched_keys = list(workers), dict[str, str](), set()
    for job in jobs:
        if not unassigned:
            break
        if (key := job.spec.scheduling_key) in unmatched_keys:
            continue
        matching = [worker for worker in unassigned if not get_mismatch_reason(job.spec, worker)]
        if not matching:
            unmatched_keys.add(key)
        matching = [worker for worker in matching if not is_suspended(job.id, worker)]
        matching.sort(key=lambda worker: _get_preference(worker, job, ranks))
        job_by_worker |= {worker.name: job.id for worker in matching[: job.spec.worker_quota]}
        unassigned = [worker for worker in unassigned if worker.name not in job_by_worker]
    return job_by_worker


def _get_preference(worker: WorkerState, job: Job, ranks: dict[str, int]) -> tuple[int, ...]:
    """Healthy workers first; then the job's current ones, idle ones, and those of the lowest-ranked job."""
    assert worker.heartbeat
    machine, current_rank = worker.heartbeat.machine, ranks.get(worker.job_id or "", len(ranks))
    is_failing, has_other_job = worker.failure_count > 1, worker.job_id != job.id
    return is_failing, has_other_job, -current_rank, worker.is_untrusted, -machine.gpus, -machine.cores
