"""The running jobs, and the assignment of workers to them."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.jobs.runner import JobRunner
from gradchord.coordinator.service.allocation import allocate_workers
from gradchord.coordinator.workers.heartbeat_consumer import HeartbeatConsumer
from gradchord.coordinator.workers.state import WorkerState, get_mismatch_reason
from gradchord.tasks.messages import WorkerNotification

SCHEDULING_SECONDS = 0.1

log = logging.getLogger("gradchord")


class Scheduler:
    def __init__(self, heartbeats: HeartbeatConsumer, dispatcher: Dispatcher) -> None:
        self.runners: Mapping[str, JobRunner] = {}
        """Replaced and never mutated, because several threads read it."""
        self.registry = heartbeats.registry
        self._heartbeats = heartbeats
        self._dispatcher = dispatcher
        self._lock = threading.RLock()
        self._queue: list[Job] = []
        self._expects_more_jobs = False
        self._workers_to_release: set[str] = set()
        """Workers whose job has ended, and that have not been notified."""

    @contextmanager
    def register_runner(self, runner: JobRunner) -> Iterator[None]:
        job_id = runner.job.id
        with self._lock:
            self.runners = {**self.runners, job_id: runner}
        try:
            yield
        finally:
            with self._lock:
                self.runners = {key: other for key, other in self.runners.items() if key != job_id}
                self._queue = [job for job in self._queue if job.id != job_id]
                if runner.progress.status not in ("QUEUED", "PAUSED"):
                    workers = self.registry.workers.values()
                    self._workers_to_release |= {each.name for each in workers if each.last_job_id == job_id}

    def set_queue(self, jobs: list[Job], *, expects_more_jobs: bool = False) -> None:
        """`jobs` get workers in this order."""
        with self._lock:
            self._queue, self._expects_more_jobs = jobs, expects_more_jobs

    def assign_workers(self) -> list[Job]:
        """Return the jobs that now have a worker."""
        if time.monotonic() > self._heartbeats.last_poll_at + SCHEDULING_SECONDS:
            self._heartbeats.poll_heartbeats()
        with self._lock:
            runners, registry, now = self.runners, self.registry, time.monotonic()
            queue = [job for job in self._queue if job.id not in runners or runners[job.id].needs_workers]
            available = {worker.name: worker for worker in registry.list_available(now)}
            pinned = {name: job_id for job_id, runner in runners.items() if (name := runner.pinned_worker)}
            job_by_worker = pinned | allocate_workers(
                [job for job in queue if job.id not in pinned.values()],
                [worker for name, worker in available.items() if name not in pinned],
                partial(registry.is_suspended, now=now),
            )
            for worker in registry.workers.values():
                if worker.name in available or registry.get_ban_reason(worker):  # a silent one may return
                    self._assign_worker(worker, job_by_worker.get(worker.name), queue)
            self._workers_to_release &= registry.workers.keys() - job_by_worker.keys()
            served_ids = set(job_by_worker.values())
            return [job for job in queue if job.id in served_ids]

    def _assign_worker(self, worker: WorkerState, job_id: str | None, queue: list[Job]) -> None:
        reason, notify = (
            self.registry.get_ban_reason(worker),
            partial(self._dispatcher.notify_worker, worker.name),
        )
        if (
            not (reason or job_id)
            and queue
            and all(get_mismatch_reason(job.spec, worker) for job in queue[:20])
        ):
            reason = get_mismatch_reason(queue[0].spec, worker)
        self.registry.assign_job(worker.name, job_id, reason)
        if reason and reason != worker.exclusion_reason:
            log.warning("Worker %s gets no units: %s.", worker.name, reason)
            notify(WorkerNotification(text=f"this worker gets no units, as {reason[:1000]}"))
        if worker.name in self._workers_to_release and not (job_id or self._expects_more_jobs):
            notify(WorkerNotification(text="the job has ended, and no other is queued", done=True))
            self._workers_to_release.remove(worker.name)
