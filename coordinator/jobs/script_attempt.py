"""The coordinator's side of one script attempt: monitoring its worker and responding to its requests."""

import math
import time
from contextlib import suppress

from gradchord.config.errors import ServiceUnavailableError
from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.domain.records import DispatchedUnit
from gradchord.coordinator.jobs.script_results import ScriptResults
from gradchord.coordinator.workers.heartbeat_consumer import HeartbeatConsumer
from gradchord.coordinator.workers.state import WorkerState
from gradchord.tasks.messages import ScriptCommand, ScriptExit, ScriptStatus, TaskFailure

RESEND_INTERVAL_SECONDS = 1
MAX_HEARTBEAT_TIMEOUT_SECONDS = 300
STOPPING_HEARTBEAT_TIMEOUT_SECONDS = 10
STOP_TIMEOUT_SECONDS = 600
"""The time allowed for the worker to stop the script and upload its files."""


class ScriptAttempt:
    def __init__(
        self,
        unit: DispatchedUnit,
        dispatcher: Dispatcher,
        heartbeats: HeartbeatConsumer,
        results: ScriptResults,
        dispatched_at: float,
    ) -> None:
        self.unit = unit
        self.has_ended = False
        self.outcome: ScriptExit | TaskFailure | None = None
        """None after `has_ended` is set means that the worker was lost."""
        self.directory: str | None = None
        """The script's working directory on the worker."""
        self.worker: WorkerState | None = None
        self._dispatcher = dispatcher
        self._heartbeats = heartbeats
        self._results = results
        self._dispatched_at = dispatched_at
        self._started_at = self._last_seen_at = time.monotonic()
        self._stop_deadline = math.inf
        self._last_request: tuple[bool, int | None] | None = None
        self._resend_at = 0.0

    def poll_worker(self, *, stop: bool) -> None:
        """Read the worker's status and send any command that is due. Updates `has_ended`."""
        if stop:
            self._stop_deadline = min(self._stop_deadline, time.monotonic() + STOP_TIMEOUT_SECONDS)
        try:
            self._read_status(stop)
        except ServiceUnavailableError:
            if not stop:
                self._last_seen_at = time.monotonic()  # the script keeps running during the outage
        # The heartbeat timeout grows with the attempt's run time, because more work would be lost.
        timeout = min(
            3 + (self._last_seen_at - self._started_at) / 10,
            STOPPING_HEARTBEAT_TIMEOUT_SECONDS if stop else MAX_HEARTBEAT_TIMEOUT_SECONDS,
        )
        is_overdue = time.monotonic() > min(self._last_seen_at + timeout, self._stop_deadline)
        if is_overdue or not self._heartbeats.registry.is_active(self.unit.member):
            self.has_ended = True

    def close(self, *, results_stored: bool) -> None:
        """Without the acknowledgement, the worker keeps its copy of the files."""
        unit, dispatcher = self.unit, self._dispatcher
        with suppress(ServiceUnavailableError):
            if results_stored:
                dispatcher.notify_worker(
                    unit.worker_name, ScriptCommand(unit_id=unit.id, results_stored=True)
                )
            dispatcher.revoke_units([unit.id], [unit.worker_name])

    def _read_status(self, stop: bool) -> None:
        unit, heartbeats = self.unit, self._heartbeats
        task_results = self._dispatcher.fetch_results([unit.id])
        # Poll after fetching the task results, so that log lines sent before a result are received.
        heartbeats.poll_heartbeats()
        worker, now, status = heartbeats.registry.workers.get(unit.worker_name), time.monotonic(), None
        if worker and worker.heartbeat and worker.unit_id == unit.id and not worker.is_silent(now):
            self._last_seen_at, self.worker, status = now, worker, worker.heartbeat.script
            self._send_command(stop, status)
        if status and not self.directory:
            self._results.record_directory(unit, status.directory)
            self.directory = status.directory
        if outcome := (status and status.outcome) or (task_results[0].outcome if task_results else None):
            self.has_ended = True
            if isinstance(outcome, ScriptExit):
                compute_seconds = min(outcome.result.compute_seconds, now - self._dispatched_at)
                result = outcome.result.model_copy(update={"compute_seconds": compute_seconds})
                self.outcome = outcome.model_copy(update={"result": result}) if unit.member else outcome
            elif isinstance(outcome, TaskFailure):
                self.outcome = outcome

    def _send_command(self, stop: bool, status: ScriptStatus | None) -> None:
        upload_size, now = status.upload_size if status else None, time.monotonic()
        if (stop or upload_size) and ((stop, upload_size) != self._last_request or now > self._resend_at):
            url = self._results.create_upload_url(self.unit, upload_size) if upload_size else None
            command = ScriptCommand(unit_id=self.unit.id, stop=stop, upload_url=url)
            self._dispatcher.notify_worker(self.unit.worker_name, command)
            self._last_request, self._resend_at = (stop, upload_size), now + RESEND_INTERVAL_SECONDS
