"""processes.json, from which the next run finds the orphaned processes of a killed run."""

import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, Field, ValidationError

from gradchord.config.files import write_atomically

GRACE_SECONDS = 5


def get_start_time(process: psutil.Process) -> str:
    """Return a value that distinguishes processes with the same pid, and is stable across clock changes."""
    if sys.platform != "linux":
        return str(round(process.create_time() * 100))
    # Linux counts from boot, and psutil adds a boot time that moves with the clock.
    boot_id_path = Path("/proc/sys/kernel/random/boot_id")
    boot_id = boot_id_path.read_text().strip() if boot_id_path.exists() else ""
    return f"{boot_id}+{round((process.create_time() - psutil.boot_time()) * 100)}"


class ProcessInfo(BaseModel):
    pid: int
    birth: str
    """The result of `get_start_time`."""
    server: bool = False
    stop_signal: int = signal.SIGTERM
    grace: float = GRACE_SECONDS

    def find_process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            if get_start_time(process := psutil.Process(self.pid)) == self.birth:
                return process
        return None


class PidFile(BaseModel):
    owner: int = Field(default_factory=os.getpid)
    brief: bool = False
    """Whether the run is short-lived."""
    entries: dict[str, ProcessInfo] = {}

    @classmethod
    def load(cls, home: Path) -> Self | None:
        try:
            return cls.model_validate_json((home / "processes.json").read_bytes())
        except FileNotFoundError, ValidationError:
            return None

    def save(self, home: Path) -> None:
        write_atomically(home / "processes.json", self.model_dump_json(indent=2).encode(), private=True)

    def stop(self) -> None:
        """Stop the clients first, so that they do not try to reconnect to stopped servers."""
        try:
            _stop_processes(entry for entry in self.entries.values() if not entry.server)
        finally:
            _stop_processes(entry for entry in self.entries.values() if entry.server)


def _stop_processes(entries: Iterable[ProcessInfo]) -> None:
    deadlines: dict[psutil.Process, float] = {}
    descendants: list[psutil.Process] = []
    try:
        for entry in entries:
            if process := entry.find_process():
                with suppress(psutil.Error):
                    descendants += process.children(recursive=True)
                    deadlines[process] = time.monotonic() + entry.grace
                    process.send_signal(entry.stop_signal)
        for process, deadline in deadlines.items():
            _wait_for_exit([process], deadline)
    finally:  # a second Ctrl-C interrupts the wait, but must still kill every process
        for process in [*deadlines, *descendants]:
            with suppress(psutil.Error):
                process.kill()
        _wait_for_exit([*deadlines, *descendants], time.monotonic() + GRACE_SECONDS)


def _wait_for_exit(processes: list[psutil.Process], deadline: float) -> None:
    # psutil.wait_procs would wait for zombies, which a container's PID 1 may never reap.
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A zombie whose other threads are still exiting keeps its ports bound.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False
