"""The service's health: its child processes, its lease, the object store, and each job's stored progress."""

import logging
import time
from contextlib import suppress

from gradchord.config.errors import ServiceUnavailableError
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.domain.progress import Progress
from gradchord.coordinator.jobs.runner import JobRunner, StopRequest
from gradchord.coordinator.postgres.commit_log import CommitLog, OwnershipLostError
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.servers.supervisor import ProcessSupervisor
from gradchord.coordinator.service.scheduler import Scheduler

MONITOR_SECONDS = 0.5
STALL_SECONDS = 3
MAX_PROBE_INTERVAL_SECONDS = 60

log = logging.getLogger("gradchord")


class HealthMonitor:
    def __init__(
        self,
        processes: ProcessSupervisor,
        scheduler: Scheduler,
        database: Database,
        commit_log: CommitLog,
        store: ObjectStore,
    ) -> None:
        self.has_lost_lease = False
        self.store_outage: str | None = None
        self._processes = processes
        self._scheduler = scheduler
        self._database = database
        self._commit_log = commit_log
        self._store = store
        self._iterations: dict[str, int] = {}
        self._last_commit_at = self._next_probe_at = 0.0

    def check_health(self) -> None:
        for name, log_tail in self._processes.restart_exited().items():
            log_path = self._processes.get_log_path(name)
            log.warning("Restarted %s, which had stopped. Its log is %s%s", name, log_path, log_tail)
        self.has_lost_lease = self.has_lost_lease or not self._database.acquire_lease()
        for runner in self._scheduler.runners.values():
            if self.has_lost_lease:
                runner.stop(StopRequest("QUEUED", "another coordinator took over"))
            with suppress(OwnershipLostError):
                progress = self.get_progress(runner).model_copy(update={"at": time.time()})
                self._commit_log.save_progress(runner.job, progress)

    def probe_store(self) -> None:
        """Only while no job commits. A frozen store blocks the workers, which would otherwise look slow."""
        runners, now = self._scheduler.runners, time.monotonic()
        iterations = {job_id: runner.progress.iteration for job_id, runner in runners.items()}
        if iterations != self._iterations or not iterations:
            self._iterations, self.store_outage = iterations, None
            self._last_commit_at, self._next_probe_at = now, now + STALL_SECONDS
        elif now > self._next_probe_at:
            try:
                self._store.probe_connection()
            except ServiceUnavailableError as error:
                self.store_outage = str(error)
            else:  # hosted stores charge for each request
                interval = min(STALL_SECONDS + (now - self._last_commit_at) / 10, MAX_PROBE_INTERVAL_SECONDS)
                self.store_outage, self._next_probe_at = None, now + interval

    def get_progress(self, runner: JobRunner) -> Progress:
        """The runner's thread may be blocked on the store, and unable to report that itself."""
        if outage := self.store_outage:
            return runner.progress.model_copy(update={"note": f"waiting for a server: {outage}"})
        return runner.progress
