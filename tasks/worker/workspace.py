"""The directory in which a script runs. It outlives the worker, until the coordinator has its files."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from gradchord.config.files import write_atomically
from gradchord.tasks.archive import FILES_DIRECTORY, unpack_results
from gradchord.tasks.messages import ScriptResult, ScriptUnit
from gradchord.tasks.transfer import download_blob

RECORD_FILE = "attempt.json"


class AttemptRecord(BaseModel):
    attempt: int
    """The last attempt that used the directory."""
    result: ScriptResult | None = None
    """Set once the script has exited by itself."""


class Workspace:
    def __init__(self, directory: Path, attempt: int, result: ScriptResult | None = None) -> None:
        self.directory = directory
        self.files_directory = directory / FILES_DIRECTORY
        self._attempt = attempt
        self.files_directory.mkdir(parents=True, exist_ok=True)
        self.save_result(result)

    def save_result(self, result: ScriptResult | None) -> None:
        self.result = result
        record = AttemptRecord(attempt=self._attempt, result=result)
        write_atomically(self.directory / RECORD_FILE, record.model_dump_json().encode())

    def delete(self) -> None:
        (self.directory / RECORD_FILE).unlink(
            missing_ok=True
        )  # first, so that a partial directory is not reused
        shutil.rmtree(self.directory, ignore_errors=True)


@contextmanager
def open_workspace(root: Path, unit: ScriptUnit) -> Iterator[Workspace]:
    """Reuse this machine's newest directory of the job, unless the coordinator has newer files."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for directory in sorted(root.glob(f"{unit.job_id}-*/"), key=_read_attempt, reverse=True):
        with ExitStack() as stack:
            try:
                stack.enter_context(_lock_directory(directory))
            except Timeout:  # another worker, disconnected from the coordinator, still runs the script there
                continue
            if (record := _read_record(directory)) and record.attempt >= unit.stored_attempt:
                # A result that the coordinator never received is delivered without running the script again.
                result = record.result if record.attempt > unit.stored_attempt else None
                yield Workspace(directory, unit.attempt, result)
                return
    with _lock_directory(directory := root / f"{unit.job_id}-{unit.id[:8]}"):
        if unit.stored_results:
            unpack_results(download_blob(unit.stored_results), directory)
        yield Workspace(directory, unit.attempt)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    with FileLock(lock_path := directory.with_name(f"{directory.name}.lock"), blocking=False):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()


def _read_record(directory: Path) -> AttemptRecord | None:
    with suppress(OSError, ValidationError):
        return AttemptRecord.model_validate_json((directory / RECORD_FILE).read_bytes())
    return None


def _read_attempt(directory: Path) -> int:
    return record.attempt if (record := _read_record(directory)) else 0
