"""Reading updates from the bucket. Each is first copied to the log, where its worker cannot change it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from gradchord.config.errors import CorruptObjectError
from gradchord.coordinator.bucket.object_store import Area, ObjectStore, build_job_key
from gradchord.coordinator.domain.records import CompletedUnit
from gradchord.tasks.messages import BlobUrl
from gradchord.tasks.payloads import InvalidPayloadError, Payload
from gradchord.tasks.replica import Replica

MAX_PREFETCHED_UPDATES = 4
MAX_PREFETCHED_BYTES = 2**27
MAX_SPOOL_MEMORY_BYTES = 2**25

UpdateError = CorruptObjectError | InvalidPayloadError


class UpdateSpool(AbstractContextManager["UpdateSpool"]):
    """One round's encoded updates, so that clipping or rejecting one downloads none of them again."""

    def __init__(self, replica: Replica, directory: Path) -> None:
        self._replica = replica
        self._file: IO[bytes] = SpooledTemporaryFile(MAX_SPOOL_MEMORY_BYTES, dir=str(directory))  # noqa: SIM115
        self._offsets: dict[str, int] = {}

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append_update(self, completed: CompletedUnit, content: bytes) -> None:
        self._offsets[completed.unit.id] = self._file.tell()
        self._file.write(content)

    def read_update(self, completed: CompletedUnit) -> Payload:
        self._file.seek(self._offsets[completed.unit.id])
        content = self._file.read(completed.result.update.size)
        return self._replica.unpack_payload(content, completed.result.codec)


class UpdateLog:
    """The updates of the iteration that follows the replica's."""

    def __init__(self, job_id: str, replica: Replica, store: ObjectStore, update_size: int) -> None:
        self._job_id = job_id
        self._replica = replica
        self._store = store
        self._executor = ThreadPoolExecutor(MAX_PREFETCHED_UPDATES, thread_name_prefix="updates")
        self._prefetch_count = max(1, min(MAX_PREFETCHED_UPDATES, MAX_PREFETCHED_BYTES // update_size))

    def import_uploads(self, units: Sequence[CompletedUnit]) -> Iterator[tuple[bytes, Payload] | UpdateError]:
        """Copy each upload to the log. Yield it, encoded and parsed, or the reason why it is invalid."""
        return self._executor.map(self._import_upload, units, buffersize=self._prefetch_count)

    def read_updates(self, units: Sequence[CompletedUnit]) -> Iterator[Payload]:
        updates = self._executor.map(self._read_update, units, buffersize=self._prefetch_count)
        return (payload for _, payload in updates)

    def presign_update(self, completed: CompletedUnit) -> BlobUrl:
        return self._store.presign_download(
            self._build_key("log", completed.unit.id), completed.result.update
        )

    def _import_upload(self, completed: CompletedUnit) -> tuple[bytes, Payload] | UpdateError:
        try:
            if optimizer_state := completed.result.optimizer:
                self._store.get(self._copy_to_log(f"{completed.unit.id}.optimizer"), optimizer_state)
            self._copy_to_log(completed.unit.id)
            return self._read_update(completed)
        except (CorruptObjectError, InvalidPayloadError) as error:
            return error

    def _copy_to_log(self, name: str) -> str:
        self._store.copy_object(self._build_key("uploads", name), log_key := self._build_key("log", name))
        return log_key

    def _read_update(self, completed: CompletedUnit) -> tuple[bytes, Payload]:
        content = self._store.get(self._build_key("log", completed.unit.id), completed.result.update)
        return content, self._replica.unpack_payload(content, completed.result.codec)

    def _build_key(self, area: Area, name: str) -> str:
        return build_job_key(self._job_id, area, self._replica.iteration + 1, name)
