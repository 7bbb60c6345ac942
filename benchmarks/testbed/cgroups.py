"""Control groups, which limit a host's CPU time and track its processes for cleanup."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MOUNT = Path("/sys/fs/cgroup")
UNIFIED = (MOUNT / "cgroup.controllers").exists()
PERIOD_US = 10_000
"""Short, so that a process cannot accumulate quota while it waits for the network."""
MIN_QUOTA_US = 1_000


@dataclass(frozen=True)
class Cgroup:
    path: Path

    def add_process(self, pid: int) -> None:
        self._write_setting("cgroup.procs", pid)

    def set_cpu_limit(self, cores: float | None) -> None:
        period = max(PERIOD_US, round(MIN_QUOTA_US / (cores or 1)))
        quota = round(cores * period) if cores else None
        if UNIFIED:
            self._write_setting("cpu.max", f"{quota or 'max'} {period}")
        else:
            self._write_setting("cpu.cfs_period_us", period)
            self._write_setting("cpu.cfs_quota_us", quota or -1)

    def set_idle_priority(self, idle: bool) -> None:
        """If `idle`, the group runs only on otherwise idle cores."""
        self._write_setting("cpu.idle", int(idle))

    def kill_processes(self) -> None:
        """Kill the processes that were added, and their descendants."""
        self.set_cpu_limit(None)
        while pids := self._list_pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                for segment in Path("/dev/shm").glob(f"torch_{pid}_*"):  # outlives a killed process
                    segment.unlink(missing_ok=True)
            time.sleep(0.02)

    def get_cpu_seconds(self) -> float:
        """The CPU time used by the group's live processes."""
        seconds = 0.0
        for pid in self._list_pids():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(psutil.Process(pid).cpu_times()[:2])
        return seconds

    def _list_pids(self) -> list[int]:
        return [int(pid) for pid in (self.path / "cgroup.procs").read_text().split()]

    def _write_setting(self, name: str, value: object) -> None:
        (self.path / name).write_text(str(value))


@contextmanager
def create_cgroup(name: str) -> Iterator[Cgroup]:
    group = Cgroup((MOUNT if UNIFIED else MOUNT / "cpu") / f"gradchord-{os.getpid()}-{name}")
    group.path.mkdir()
    try:
        yield group
    finally:
        group.kill_processes()
        group.path.rmdir()
