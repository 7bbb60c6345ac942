"""One attempt at a script job on a worker: run the script, upload its results, await the acknowledgement."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

lazy import tenacity

from gradchord.config.errors import ServiceUnavailableError
from gradchord.models.code_bundle import CodeBundle
from gradchord.tasks.archive import pack_results
from gradchord.tasks.messages import BlobInfo, ScriptCommand, ScriptExit, ScriptStatus, ScriptUnit
from gradchord.tasks.transfer import download_blob, upload_blob
from gradchord.tasks.worker.heartbeat import HeartbeatSender
from gradchord.tasks.worker.script import POLL_SECONDS, run_script
from gradchord.tasks.worker.synchronizer import UnitAbortedError
from gradchord.tasks.worker.workspace import Workspace, open_workspace

REPLY_TIMEOUT_SECONDS = 120
SHUTDOWN_REPLY_TIMEOUT_SECONDS = 15
LATE_REPLY_SECONDS = 2
"""A heartbeat may find the unit closed just before the acknowledgement is read."""
UPLOAD_RETRY_DELAYS = 2, 10, 30

log = logging.getLogger("gradchord.job")


class ScriptRunner:
    """Every heartbeat carries `status`, and the coordinator repeats its commands, so either may be lost."""

    def __init__(
        self, unit: ScriptUnit, heartbeat_sender: HeartbeatSender, is_shutting_down: Callable[[], bool]
    ) -> None:
        self.status: ScriptStatus | None = None
        self.is_uploading = False
        self._unit = unit
        self._heartbeat_sender = heartbeat_sender
        self._is_shutting_down = is_shutting_down
        self._stop_requested = False
        self._upload_url: str | None = None
        self._acknowledged = threading.Event()

    def handle_command(self, command: ScriptCommand) -> None:
        if command.unit_id == self._unit.id:
            self._stop_requested |= command.stop
            self._upload_url = command.upload_url or self._upload_url
            if command.results_stored:
                self._acknowledged.set()

    def run(self, root: Path, thread_count: int) -> ScriptExit:
        unit, code = self._unit, CodeBundle.model_validate_json(download_blob(self._unit.code))
        with open_workspace(root, unit) as workspace:
            directory = workspace.files_directory
            self.status = ScriptStatus(directory=str(directory).encode(errors="replace").decode())
            if not (result := workspace.result):
                log.info(
                    "Running %s.py for job %s (%s) in %s", code.entry, unit.job.name, unit.job_id, directory
                )
                self._heartbeat_sender.send()
                result = run_script(unit, code, workspace.directory, thread_count, self._should_stop)
                if result.status is not None:
                    workspace.save_result(result)
            self._heartbeat_sender.flush_log()
            self.is_uploading = True
            try:
                archive, omitted_count = pack_results(workspace.directory)
                outcome = ScriptExit(
                    result=result, archive=self._upload_archive(archive), omitted_count=omitted_count
                )
                self._report_outcome(outcome, workspace)
            except BaseException:
                log.warning("The script's files were not delivered. They are in %s", directory)
                raise
        return outcome

    def _should_stop(self) -> bool:
        return self._stop_requested or self._is_shutting_down() or self._is_closed()

    def _is_closed(self) -> bool:
        return self._unit.id in self._heartbeat_sender.closed_unit_ids

    def _upload_archive(self, archive: bytes) -> BlobInfo:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ServiceUnavailableError),
            stop=lambda state: state.attempt_number > len(UPLOAD_RETRY_DELAYS) or self._is_shutting_down(),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, UPLOAD_RETRY_DELAYS)),
            before_sleep=_log_upload_retry,
            reraise=True,
        )
        return retrying(lambda: upload_blob(self._request_upload_url(len(archive)), archive))

    def _request_upload_url(self, size: int) -> str:
        """Request the URL just before use, as it expires with the temporary credentials that signed it."""
        self._upload_url = None
        self._update_status(upload_size=size)
        self._wait_for_reply(lambda: self._upload_url is not None)
        self._update_status(upload_size=None)
        assert self._upload_url
        return self._upload_url

    def _report_outcome(self, outcome: ScriptExit, workspace: Workspace) -> None:
        self._update_status(outcome=outcome)
        self._wait_for_reply(self._acknowledged.is_set)
        if outcome.omitted_count:
            log.warning(
                "%d files exceeded the upload limit. All files are in %s",
                outcome.omitted_count,
                workspace.files_directory,
            )
        else:
            workspace.delete()

    def _update_status(self, **changes: object) -> None:
        assert self.status
        self.status = self.status.model_copy(update=changes)
        self._heartbeat_sender.send()

    def _wait_for_reply(self, has_reply: Callable[[], bool]) -> None:
        started_at = time.monotonic()
        while not has_reply():
            if self._is_closed() and not self._acknowledged.wait(LATE_REPLY_SECONDS):
                raise UnitAbortedError("the coordinator closed the unit before it had the script's files")
            timeout = SHUTDOWN_REPLY_TIMEOUT_SECONDS if self._is_shutting_down() else REPLY_TIMEOUT_SECONDS
            if not (self._heartbeat_sender.has_subscriber or self._is_shutting_down()):
                started_at = time.monotonic()  # without a coordinator, there is no other work either
            elif time.monotonic() > started_at + timeout:
                raise UnitAbortedError(
                    f"the coordinator did not accept the script's files within {timeout} s"
                )
            time.sleep(POLL_SECONDS)


def _log_upload_retry(state: tenacity.RetryCallState) -> None:
    assert state.outcome
    error, delay = state.outcome.exception(), state.upcoming_sleep
    log.warning("Uploading the script's files failed: %s. Retrying in %d s.", error, delay)
