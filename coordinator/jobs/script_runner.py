"""Running a user's own script: on one worker at a time, in as many attempts as it needs."""

import logging
import math
import time
import uuid
from contextlib import suppress
from typing import Any, override

from gradchord.config.errors import CorruptObjectError, GradchordError, ServiceUnavailableError
from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.bucket.assets import JobAssets
from gradchord.coordinator.domain.records import DispatchedUnit, Job, Status
from gradchord.coordinator.jobs.runner import JobRunner, describe_workers
from gradchord.coordinator.jobs.script_attempt import ScriptAttempt
from gradchord.coordinator.jobs.script_results import ScriptResults
from gradchord.coordinator.postgres.commit_log import CommitLog
from gradchord.coordinator.workers.heartbeat_consumer import HeartbeatConsumer
from gradchord.coordinator.workers.job_pool import MAX_FAILURES, MAX_WORKER_DEATHS, JobWorkerPool
from gradchord.tasks.archive import OUTPUT_FILE
from gradchord.tasks.broker import get_member_handle
from gradchord.tasks.messages import ScriptExit, ScriptUnit, TaskFailure

POLL_SECONDS = 0.1

log = logging.getLogger("gradchord")


class ScriptJobRunner(JobRunner):
    def __init__(
        self,
        job: Job,
        commit_log: CommitLog,
        assets: JobAssets,
        results: ScriptResults,
        dispatcher: Dispatcher,
        heartbeats: HeartbeatConsumer,
    ) -> None:
        self._assets = assets
        self._results = results
        self._dispatcher = dispatcher
        self._heartbeats = heartbeats
        self._pool = JobWorkerPool(job, heartbeats.registry)
        self._failure_count = self._death_count = 0
        self._has_succeeded = False
        last_unit = commit_log.get_last_attempt(job)
        self._attempt_count = max(last_unit.position if last_unit else 0, results.stored_attempt)
        self._attempt: ScriptAttempt | None = None
        if last_unit and dispatcher.is_unit_active(last_unit.id):  # it ran on while no coordinator did
            self._attempt = ScriptAttempt(last_unit, dispatcher, heartbeats, results, dispatched_at=-math.inf)
        if last_unit and last_unit.member:
            dispatcher.relayed_units.record_served_job(last_unit.member, job.id)
        super().__init__(job, commit_log)

    @property
    @override
    def pinned_worker(self) -> str | None:
        """A script would lose its unsaved work with its worker."""
        return attempt.unit.worker_name if (attempt := self._attempt) else None

    @override
    def _run_once(self) -> None:
        if attempt := self._attempt:
            self._wait_for_attempt(attempt)
            self._finish_attempt(attempt)
        elif self._stop_request:
            self._end_job(*self._stop_request)
        else:
            self._heartbeats.poll_heartbeats()
            if workers := self._pool.list_candidates():
                self._start_attempt(workers[0].name)
            else:
                self._update_progress(self._pool.explain_wait())
                time.sleep(POLL_SECONDS)

    def _start_attempt(self, worker: str) -> None:
        code = self._assets.get_url("code")
        assert code
        self._attempt_count += 1
        queue = self._pool.get_worker_queue(worker)
        unit = DispatchedUnit(str(uuid.uuid4()), self._attempt_count, queue, [], get_member_handle(worker))
        message = ScriptUnit(
            id=unit.id,
            job_id=self.job.id,
            job=self.job.spec,
            code=code,
            attempt=unit.position,
            stored_attempt=self._results.stored_attempt,
            stored_results=self._results.create_download(unit),
        )
        self._commit_log.record_dispatch(self.job, 0, [unit])
        self._dispatcher.send([unit], [message])
        self._attempt = ScriptAttempt(
            unit, self._dispatcher, self._heartbeats, self._results, time.monotonic()
        )

    def _wait_for_attempt(self, attempt: ScriptAttempt) -> None:
        if self._status != "RUNNING" and not attempt.has_ended:
            self._set_status("RUNNING", f"{attempt.unit.worker_name} runs the script")
            self._results.write_summary("RUNNING")
        while not attempt.has_ended:
            time.sleep(POLL_SECONDS)
            self._check_aborted()
            if is_stopping := bool(self._stop_request):
                # Raises OwnershipLostError if the script is now another coordinator's, and so must run on.
                with suppress(ServiceUnavailableError):
                    self._commit_log.save_progress(self.job, self.progress)
            attempt.poll_worker(stop=is_stopping)
            self._update_progress("stopping the script and saving its files" if is_stopping else "")
        self._heartbeats.flush_log(self.job.id)

    def _finish_attempt(self, attempt: ScriptAttempt) -> None:
        """After an outage this runs again, so a script that has ended is not restarted."""
        unit, outcome = attempt.unit, attempt.outcome
        if isinstance(outcome, ScriptExit):
            try:
                self._results.collect_archive(unit, outcome, attempt.directory)
            except CorruptObjectError as error:
                outcome = TaskFailure(kind="failed", reason=str(error))
        if isinstance(outcome, ScriptExit) and outcome.result.status == 0:
            self._commit_log.credit_script(self.job, unit, outcome.result.compute_seconds)
            self._has_succeeded = True
            self._end_job("COMPLETED", "the script exited with 0")
        attempt.close(results_stored=isinstance(outcome, ScriptExit))
        self._attempt = None
        if isinstance(outcome, ScriptExit):
            if exit_status := outcome.result.status:
                output_path = self._results.output_directory.path / OUTPUT_FILE
                raise GradchordError(f"the script exited with {exit_status}. See {output_path}")
            outcome = TaskFailure(kind="returned", reason="it stopped the script and uploaded its files")
        elif attempt.directory:
            log.warning("The script's files are in %s on worker %s.", attempt.directory, unit.worker_name)
        if not (self._has_ended or self._stop_request):
            self._schedule_retry(unit.worker_name, outcome)

    def _schedule_retry(self, worker: str, failure: TaskFailure | None) -> None:
        self._death_count += failure is None
        self._failure_count += bool(failure and failure.kind != "returned")
        failure = failure or TaskFailure(kind="unreachable", reason="it disconnected while it ran the script")
        if self._failure_count >= MAX_FAILURES or self._death_count >= MAX_WORKER_DEATHS:
            raise GradchordError(f"too many attempts failed. The last worker, {worker}: {failure.reason}")
        self._pool.start_backoff(worker, failure)
        self._set_status("RECOVERING", f"the script starts again; {worker}: {failure.reason}")

    @override
    def _save_results(self, status: Status) -> None:
        self._results.write_summary(status)

    @override
    def _delete_objects(self, status: Status) -> None:
        with suppress(ServiceUnavailableError):  # the attempt must still be acknowledged
            self._results.delete_objects(status)

    @override
    def _get_progress_fields(self) -> dict[str, Any]:
        worker = self._attempt.worker if self._attempt else None
        return {
            "epochs": 1,
            "epochs_done": int(self._has_succeeded),
            "metrics": self._results.metrics,
            "warning": self._results.warning,
            "workers": describe_workers([worker] if worker else []),
        }
