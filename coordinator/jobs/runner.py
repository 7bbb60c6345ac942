"""The lifecycle of every kind of job: status changes, stop requests, outages and failure."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from gradchord.config.errors import GradchordError, ServiceUnavailableError
from gradchord.coordinator.domain.progress import Progress, WorkerProgress
from gradchord.coordinator.domain.records import FINAL_STATUSES, Job, Status
from gradchord.coordinator.postgres.commit_log import CommitLog, OwnershipLostError
from gradchord.coordinator.workers.state import WorkerState

OUTAGE_RETRY_SECONDS = 1.0
PROGRESS_INTERVAL_SECONDS = 0.25


class StopRequest(NamedTuple):
    status: Status
    reason: str


class JobRunner(ABC):
    """One thread calls `run`, and owns all of the job's state. Others may call `stop` and read properties."""

    def __init__(self, job: Job, commit_log: CommitLog) -> None:
        """A subclass calls this last, once `_get_progress_fields` works."""
        self.job = job
        self._commit_log = commit_log
        self._status: Status = "QUEUED"
        self._stop_request: StopRequest | None = None
        self._unsaved_outage: str | None = None
        self._has_ended = False
        self._aborted = threading.Event()
        self.progress = self._build_progress("")

    @property
    def needs_workers(self) -> bool:
        return not self._has_ended

    @property
    def pinned_worker(self) -> str | None:
        """A worker that no other job may take."""
        return None

    def stop(self, request: StopRequest) -> None:
        """Stop once the work in progress is saved."""
        self._stop_request = request

    def abort(self) -> None:
        """Stop without waiting for the work in progress, or storing a status."""
        self._aborted.set()

    def run(self) -> Progress:
        """Run until the job completes or is stopped. If it fails, raise the reason."""
        try:
            while not self._has_ended:
                try:
                    self._check_aborted()
                    self._run_once()
                except ServiceUnavailableError as outage:
                    self._wait_for_recovery(str(outage))
                except OSError as error:
                    self._wait_for_recovery(
                        f"cannot write {error.filename or 'to the disk'} ({error.strerror})"
                    )
        except OwnershipLostError:
            raise
        except GradchordError as error:
            with suppress(ServiceUnavailableError):
                self._end_job("FAILED", str(error))
            raise GradchordError(f"job {self.job.id} failed: {error}") from None
        finally:
            self._has_ended = True
            with suppress(ServiceUnavailableError):
                self._release_resources()
        return self.progress

    @abstractmethod
    def _run_once(self) -> None:
        """Do the next piece of work, or call `_end_job`. After an outage it is called again."""

    @abstractmethod
    def _get_progress_fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def _save_results(self, status: Status) -> None: ...

    @abstractmethod
    def _delete_objects(self, status: Status) -> None:
        """Delete from the bucket what a job with this stored status no longer needs."""

    def _release_resources(self) -> None:  # noqa: B027
        """Called however `run` ends."""

    def _end_job(self, status: Status, reason: str) -> None:
        self._save_progress("saving the results")  # stops a former leader before it writes any file
        self._save_results(status)
        self._save_progress("saving the results")  # whoever sees the job end must see its last metrics
        self._set_status(status, reason)
        self._mark_ended("" if status == "COMPLETED" else reason)
        self._delete_objects(status)

    def _check_aborted(self) -> None:
        if self._aborted.is_set():
            raise KeyboardInterrupt

    def _wait_for_recovery(self, outage: str) -> None:
        if self._has_ended:  # only the deletion of objects failed
            return
        if self._stop_request and self._stop_request.status not in FINAL_STATUSES:
            self._status = self._stop_request.status  # all committed work is already stored
            self._mark_ended(outage)
            return
        with suppress(ServiceUnavailableError):
            self._set_status("RECOVERING", outage)
        self.progress = self._build_progress(f"waiting for a server: {outage}")
        self._aborted.wait(OUTAGE_RETRY_SECONDS)

    def _set_status(self, status: Status, reason: str) -> None:
        if status == "RECOVERING" and self._status != status:  # stored later if Postgres is the cause
            self._status, self._unsaved_outage = status, reason
        if self._unsaved_outage:
            self._commit_log.set_status(self.job, "RECOVERING", self._unsaved_outage)
            self._unsaved_outage = None
        if status != self._status:
            self._commit_log.set_status(self.job, status, reason)
            self._status = status

    def _mark_ended(self, note: str) -> None:
        self.progress = self._build_progress(note).model_copy(update={"workers": [], "seconds_left": None})
        self._has_ended = True

    def _save_progress(self, note: str) -> None:
        self.progress = self._build_progress(note)
        self._commit_log.save_progress(self.job, self.progress)

    def _update_progress(self, note: str) -> None:
        is_stale = time.time() - self.progress.at > PROGRESS_INTERVAL_SECONDS
        if is_stale or (note, self._status) != (self.progress.note, self.progress.status):
            self.progress = self._build_progress(note)

    def _build_progress(self, note: str) -> Progress:
        fields = self._get_progress_fields()
        return Progress(id=self.job.id, name=self.job.spec.name, status=self._status, note=note, **fields)


def describe_workers(workers: Iterable[WorkerState]) -> list[WorkerProgress]:
    return [
        WorkerProgress(
            name=worker.name,
            queue=",".join(worker.header.queues),
            device=worker.heartbeat.machine.device if worker.heartbeat else "",
            samples_per_second=worker.throughput.samples_per_second if worker.throughput else None,
            doing=worker.describe_activity(time.monotonic()),
        )
        for worker in workers
    ]
