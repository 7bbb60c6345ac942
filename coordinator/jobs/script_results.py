"""A script job's results: in its output directory for the user, and in the bucket for its next attempt."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from gradchord.config.errors import CorruptObjectError
from gradchord.config.files import sync_path
from gradchord.coordinator.bucket.object_store import ObjectStore, build_job_key
from gradchord.coordinator.bucket.script_state import (
    ScriptState,
    StoredAttempt,
    get_archive_key,
    get_state_prefix,
)
from gradchord.coordinator.domain.records import FINAL_STATUSES, DispatchedUnit, Status
from gradchord.coordinator.results.output_directory import OutputDirectory
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.tasks.archive import FILES_DIRECTORY, OUTPUT_FILE, unpack_results
from gradchord.tasks.messages import MAX_RESULT_BYTES, BlobUrl, ScriptExit

EARLIER_ATTEMPTS_DIRECTORY = "attempts"
UPLOAD_URL_LIFETIME_SECONDS = 900
"""S3 checks a URL's expiry only when the request starts."""

log = logging.getLogger("gradchord")


class ScriptResults:
    def __init__(
        self, job_id: str, output_directory: OutputDirectory, store: ObjectStore, registry: WorkerRegistry
    ) -> None:
        self.output_directory = output_directory
        self._job_id = job_id
        self._store = store
        self._registry = registry
        self._state = ScriptState.load_or_create(store, job_id)
        self._unpacked_unit_id: str | None = None

    @property
    def stored_attempt(self) -> int:
        return self._state.attempt.number if self._state.attempt else 0

    @property
    def metrics(self) -> dict[str, float]:
        return self._state.attempt.result.metrics if self._state.attempt else {}

    @property
    def warning(self) -> str | None:
        warnings = [
            f"Files that did not reach the output directory are in {directory} on worker {worker}."
            for directory, worker in self._state.leftovers.items()
        ]
        return " ".join(filter(None, [self.output_directory.warning, *warnings])) or None

    def create_upload_url(self, unit: DispatchedUnit, size: int) -> str:
        return self._store.presign_upload(self._get_upload_key(unit), size, UPLOAD_URL_LIFETIME_SECONDS)

    def create_download(self, unit: DispatchedUnit) -> BlobUrl | None:
        """Files never pass from or to an untrusted member, as a script may unpickle its checkpoint."""
        if not (attempt := self._state.attempt):
            return None
        if attempt.untrusted_member != self._get_untrusted_member(unit):
            log.warning(
                "The script starts without its earlier files: they do not pass between an untrusted member "
                "and other workers."
            )
            return None
        return self._store.presign_download(get_archive_key(self._job_id, attempt.number), attempt.archive)

    def record_directory(self, unit: DispatchedUnit, directory: str) -> None:
        """Record that `directory` on the unit's worker has the only copy of uncollected files."""
        self._save_state(leftovers=self._state.leftovers | {directory: unit.worker_name})

    def collect_archive(self, unit: DispatchedUnit, outcome: ScriptExit, directory: str | None) -> None:
        """Store the archive that the unit uploaded from `directory`. Safe to repeat after an outage."""
        if (previous_attempt := self.stored_attempt) == unit.position:
            return
        if outcome.archive.size > MAX_RESULT_BYTES:
            raise CorruptObjectError(
                f"the archive is {outcome.archive.size:,} bytes; the limit is {MAX_RESULT_BYTES:,}"
            )
        archive = self._store.get(self._get_upload_key(unit), outcome.archive)
        if self._unpacked_unit_id != unit.id:
            _replace_results(archive, self.output_directory.claim())
            self._unpacked_unit_id = unit.id
        attempt = StoredAttempt(
            number=unit.position,
            untrusted_member=self._get_untrusted_member(unit),
            archive=self._store.put(get_archive_key(self._job_id, unit.position), archive),
            result=outcome.result,
        )
        leftovers = dict(self._state.leftovers)
        if directory and not outcome.omitted_count:
            leftovers.pop(directory, None)
        self._save_state(attempt=attempt, leftovers=leftovers)
        self._store.delete_objects(
            [get_archive_key(self._job_id, previous_attempt)] if previous_attempt else []
        )

    def write_summary(self, status: Status) -> None:
        result = self._state.attempt.result if self._state.attempt else None
        self.output_directory.write_summary(
            {
                "status": status,
                "warning": self.warning,
                "exit_status": result and result.status,
                "metrics": self.metrics,
                "train_seconds": round(result.compute_seconds, 3) if result else 0,
            }
        )

    def delete_objects(self, status: Status) -> None:
        """Keep only what a job with this status needs to resume."""
        job_id, store = self._job_id, self._store
        store.delete_objects(
            store.list_keys(f"jobs/{job_id}/")
            if status in FINAL_STATUSES
            else store.list_job_keys(job_id, "uploads")
        )

    def _get_upload_key(self, unit: DispatchedUnit) -> str:
        return build_job_key(self._job_id, "uploads", 0, unit.id)

    def _get_untrusted_member(self, unit: DispatchedUnit) -> str | None:
        return unit.member if self._registry.is_untrusted(unit.member) else None

    def _save_state(self, **changes: object) -> None:
        state = self._state.model_copy(update=changes)
        state.save(self._store, get_state_prefix(self._job_id))
        self._state = state


def _replace_results(archive: bytes, directory: Path) -> None:
    """Unpack `archive`, moving existing results to the next free number under EARLIER_ATTEMPTS_DIRECTORY."""
    with TemporaryDirectory(prefix=".attempt-", dir=directory) as temporary_directory:
        unpack_results(archive, staging_directory := Path(temporary_directory))
        for path in staging_directory.rglob("*"):  # the worker's and the bucket's copies will be deleted
            with suppress(OSError):
                sync_path(path)
        candidates = (directory / EARLIER_ATTEMPTS_DIRECTORY / str(number) for number in count(1))
        earlier_directory = next(path for path in candidates if not path.exists())
        for name in FILES_DIRECTORY, OUTPUT_FILE:
            if (directory / name).exists():
                earlier_directory.mkdir(parents=True, exist_ok=True)
                (directory / name).move(earlier_directory / name)
            if (staging_directory / name).exists():
                (staging_directory / name).rename(directory / name)
        if earlier_directory.exists():
            log.info("The previous attempt's results are now in %s", earlier_directory)
