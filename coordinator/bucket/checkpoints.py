"""Saving and loading checkpoints, and deleting the objects that they make obsolete.

Recovery loads a checkpoint and replays later updates. Both are retained back to the second newest checkpoint.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from gradchord.config.errors import CorruptObjectError, GradchordError, ServiceUnavailableError
from gradchord.coordinator.bucket.manifests import MANIFEST_NAME, Manifest
from gradchord.coordinator.bucket.object_store import Area, ObjectStore, build_job_key
from gradchord.tasks.messages import BlobInfo

STATE_FILE = "state.safetensors"
RECENT_WEIGHTS_ITERATIONS = 64
RECENT_UPLOADS_ITERATIONS = 16
"""Workers may still download weights, or upload updates, for these many past iterations."""

log = logging.getLogger("gradchord")


def get_model_key(job_id: str) -> str:
    """The key of the model of a job that has reached a final status."""
    return f"models/{job_id}.safetensors"


class CheckpointManifest(Manifest):
    FORMAT = 1
    DESCRIPTION = "The checkpoint"

    state: BlobInfo


class CheckpointStore:
    def __init__(self, job_id: str, store: ObjectStore, temporary_directory: Path) -> None:
        """State passes through a file in `temporary_directory`, to avoid a serialized copy in memory."""
        self.temporary_directory = temporary_directory
        self._job_id = job_id
        self._store = store
        self._temporary_path = temporary_directory / f"checkpoint-{job_id}.draft"
        self._best_key = f"jobs/{job_id}/best.safetensors"
        self._newest_iteration: int | None = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending_save: Future[None] | None = None
        for iteration in self._list_iterations():  # reject a newer format before writing anything
            CheckpointManifest.load_if_valid(store, build_job_key(job_id, "checkpoints", iteration))

    @property
    def is_saving(self) -> bool:
        return self._pending_save is not None and not self._pending_save.done()

    def save(self, iteration: int, state: dict[str, Tensor]) -> Future[None]:
        """Copy `state`, then write and upload the copy in the background. Blocks only if `is_saving`."""
        self.wait()
        snapshot = {name: tensor.clone() for name, tensor in state.items()}
        self._pending_save = self._executor.submit(self._upload_checkpoint, iteration, snapshot)
        return self._pending_save

    def wait(self) -> None:
        pending_save, self._pending_save = self._pending_save, None
        if pending_save and (error := pending_save.exception()):
            log.warning("A checkpoint was not saved: %s. The updates since the last one are kept.", error)

    def load(self) -> tuple[int, dict[str, Tensor]]:
        """Return the iteration and state of the newest valid checkpoint."""
        self.wait()
        for iteration in sorted(self._list_iterations(), reverse=True):
            key_prefix = build_job_key(self._job_id, "checkpoints", iteration)
            try:
                manifest = CheckpointManifest.load(self._store, key_prefix)
                self._store.get_file(key_prefix + STATE_FILE, self._temporary_path)
                if _describe_file(self._temporary_path) != manifest.state:
                    raise CorruptObjectError("its SHA-256 digest does not match the manifest")
                self._newest_iteration = iteration
                return iteration, {
                    name: tensor.clone() for name, tensor in load_file(self._temporary_path).items()
                }
            except CorruptObjectError as error:
                log.warning("The checkpoint of iteration %d is corrupt: %s.", iteration, error)
            finally:
                self._temporary_path.unlink(missing_ok=True)
        raise GradchordError(f"The bucket contains no valid checkpoint of job {self._job_id}.")

    def upload_best(self, path: Path) -> None:
        """Replace the job's best model, which is one object and so is replaced atomically."""
        self._store.put_file(self._best_key, path)
        self._store.flush()

    @contextmanager
    def download_best(self) -> Iterator[Path]:
        """Yield a temporary copy of the job's best model. The file is absent if the bucket has none."""
        path = self.temporary_directory / f"best-{self._job_id}.draft"
        try:
            path.unlink(missing_ok=True)  # a crash may have left one
            with suppress(CorruptObjectError):
                self._store.get_file(self._best_key, path)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def delete_job_objects(self, *, keep: Path | None = None) -> None:
        """Delete a finished job's objects, after uploading the model file `keep`, if any."""
        self.wait()
        if keep:
            self._store.put_file(get_model_key(self._job_id), keep)
            self._store.flush()
        self._try_delete_objects(self._store.list_keys(f"jobs/{self._job_id}/"))

    def _write_snapshot(self, snapshot: dict[str, Tensor]) -> None:
        try:
            save_file(snapshot, self._temporary_path)
        except Exception as error:  # safetensors wraps OSError in its own exception type
            raise ServiceUnavailableError(f"cannot write {self._temporary_path} ({error})") from None
        finally:
            snapshot.clear()  # free the memory before the upload

    def _upload_checkpoint(self, iteration: int, snapshot: dict[str, Tensor]) -> None:
        try:
            if iteration == self._newest_iteration:
                return
            self._write_snapshot(snapshot)
            key_prefix = build_job_key(self._job_id, "checkpoints", iteration)
            self._store.put_file(key_prefix + STATE_FILE, self._temporary_path)
            manifest = CheckpointManifest(
                format=CheckpointManifest.FORMAT, state=_describe_file(self._temporary_path)
            )
            manifest.save(self._store, key_prefix)
        finally:
            self._temporary_path.unlink(missing_ok=True)
        previous, self._newest_iteration = self._newest_iteration or 0, iteration
        retained_from: dict[Area, int] = {
            "checkpoints": previous,
            "log": previous,
            "uploads": max(0, iteration - RECENT_UPLOADS_ITERATIONS),
            "weights": max(0, iteration - RECENT_WEIGHTS_ITERATIONS),
        }
        self._try_delete_objects(
            key
            for area, first_retained in retained_from.items()
            if first_retained
            for key in self._store.list_job_keys(self._job_id, area, first_retained)
        )

    def _try_delete_objects(self, keys: Iterable[str]) -> None:
        try:
            self._store.delete_objects(keys)
        except ServiceUnavailableError as error:
            log.warning("Could not delete obsolete objects of job %s: %s.", self._job_id, error)

    def _list_iterations(self) -> list[int]:
        keys = self._store.list_job_keys(self._job_id, "checkpoints")
        return [int(key.split("/")[-2]) for key in keys if key.endswith(MANIFEST_NAME)]


def _describe_file(path: Path) -> BlobInfo:
    with path.open("rb") as file:
        return BlobInfo(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())
