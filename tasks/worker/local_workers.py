"""Counting the workers on this machine, so that they can share its cores."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout


class LocalWorkerCounter:
    """Each worker locks its own file. The operating system releases the lock even if the worker is killed."""

    def __init__(self, directory: Path, name: str) -> None:
        self._directory = directory
        self._lock = FileLock(directory / name, thread_local=False)
        with suppress(OSError):
            directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()

    def count_workers(self) -> int:
        """Count the running workers, including this one, and delete stale lock files."""
        worker_count = 0
        for path in self._directory.glob("*"):
            try:
                with FileLock(path, blocking=False), suppress(OSError):
                    path.unlink()
            except Timeout:
                worker_count += 1
        return max(1, worker_count)
