"""The files of an output directory, and the ownership check that stops jobs from overwriting each other."""

import errno
import json
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal
lazy import fcntl

from gradchord.config.errors import UserError
from gradchord.config.files import write_atomically
from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.records import Job

SUMMARY_FILE = "summary.json"
MODEL_FILE = "model.safetensors"
BEST_MODEL_FILE = "best.safetensors"
LAST_MODEL_FILE = "last.safetensors"
RESULT_NAMES = (
    SUMMARY_FILE,
    MODEL_FILE,
    BEST_MODEL_FILE,
    LAST_MODEL_FILE,
    "metrics.jsonl",
    "loss.png",
    "output.txt",
    "attempts",
    "checkpoints",
    "files",
    "samples",
)
UNUSABLE_PATH_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOTDIR, errno.ENOENT)
"""Errors that a retry does not resolve, unlike a full disk."""

log = logging.getLogger("gradchord")


class OutputDirectory:
    """Guards all access to a job's or a sweep's output. The ID in summary.json identifies the owner."""

    def __init__(
        self,
        path: Path,
        owner_id: str,
        *,
        owner_key: Literal["job_id", "sweep_id"] = "job_id",
        home: Path | None = None,
        on_relocate: Callable[[Path], None] = lambda _: None,
    ) -> None:
        """If `path` is unusable, use a sibling or a directory under `home`, and call `on_relocate`."""
        self.path = path
        """For messages. To read or write, call `claim`."""
        self.warning: str | None = None
        self._owner_id = owner_id
        self._owner_key = owner_key
        self._on_relocate = on_relocate
        name = f"{path.name.removesuffix(f'-{owner_id}')}-{owner_id}"
        parents = [path.parent, *([home / "runs"] if home else [])]
        self._fallbacks = [parent / (name + suffix) for parent in parents for suffix in ("", "-2", "-3")]

    def claim(self) -> Path:
        """Return a directory that is currently owned. Call it before each access; do not cache the result."""
        return self._claim_or_relocate(None)

    def write_summary(self, fields: Mapping[str, object]) -> None:
        """Replace summary.json with the owner's id and `fields`."""
        self._claim_or_relocate(fields)

    def _claim_or_relocate(self, summary: Mapping[str, object] | None) -> Path:
        path = self.path
        if not (conflict := self._try_claim(path, summary)):
            return path
        for fallback in self._fallbacks:
            if not self._try_claim(fallback, summary):
                self._on_relocate(fallback)
                self.path, self.warning = fallback, f"{conflict}, so the results go to {fallback} instead."
                log.warning("%s", self.warning)
                return fallback
        raise OSError(errno.EACCES, f"{conflict}, and no fallback directory is writable", str(path))

    def _try_claim(self, path: Path, summary: Mapping[str, object] | None) -> str | None:
        """Return the reason why `path` is unusable, or None once it is claimed."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            with _lock_directory(path):
                if conflict := find_conflict(path, self._owner_id):
                    return conflict
                if not os.access(path, os.W_OK):
                    return f"{path} is not writable"
                if summary is not None or not (path / SUMMARY_FILE).exists():
                    fields = {self._owner_key: self._owner_id, **(summary or {"status": "RUNNING"})}
                    content = json.dumps(fields, indent=2)
                    write_atomically(path / SUMMARY_FILE, content.encode() + b"\n")
        except OSError as error:
            if error.errno not in UNUSABLE_PATH_ERRNOS:
                raise
            return f"{path} is not a writable directory ({error.strerror})"
        return None


def read_owner_id(directory: Path) -> str | None:
    """The id of the job or sweep whose results `directory` holds."""
    with suppress(OSError, ValueError, AttributeError):
        summary = json.loads((directory / SUMMARY_FILE).read_bytes())
        return summary.get("job_id") or summary.get("sweep_id") or None
    return None


def find_conflict(directory: Path, owner_id: str) -> str | None:
    """The ownership check: the reason why `owner_id` must not write to `directory`, or None."""
    if read_owner_id(directory) == owner_id:
        return None
    existing = next((name for name in RESULT_NAMES if (directory / name).exists()), None)
    return existing and f"{directory} already holds {existing}"


@contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    """Make a check and the write that follows it atomic, across threads and processes."""
    with ExitStack() as stack:
        with suppress(OSError):  # Windows, and some network file systems, cannot lock a directory
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def create_job(spec: JobSpec, output: Path | None = None) -> Job:
    """Create a job whose dataset is not imported yet."""
    job_id = secrets.token_hex(4)
    return Job(
        job_id,
        spec,
        "",
        validate_output_directory(output or get_default_directory(spec.name, job_id), job_id),
    )


def get_default_directory(name: str, suffix: str) -> Path:
    return Path("runs", f"{re.sub(r'[^0-9A-Za-z]+', '-', name).strip('-')[:40] or 'job'}-{suffix}")


def validate_output_directory(directory: Path, job_id: str) -> Path:
    directory = directory.expanduser().absolute()
    if directory.exists() and not directory.is_dir():
        raise UserError(f"--output: {directory} is a file.")
    if conflict := find_conflict(directory, job_id):
        raise UserError(f"{conflict}. Choose another --output, or resume its job.")
    return directory


def copy_best_model(job: Job, destination: Path) -> None:
    """For a job that changes its output directory. Version 0.1.0 kept the best model nowhere else."""
    source = job.output / BEST_MODEL_FILE
    if destination != job.output and source.exists() and not find_conflict(job.output, job.id):
        write_atomically(OutputDirectory(destination, job.id).claim() / BEST_MODEL_FILE, source.read_bytes())


def sort_by_iteration(paths: Iterable[Path]) -> list[Path]:
    """Sort files that are named by iteration, whose number may exceed the zero padding."""
    return sorted(paths, key=lambda path: (len(path.name), path))
