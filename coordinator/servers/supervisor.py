"""The child processes of a run: starting them, restarting those that exit, and stopping them."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from gradchord.config.errors import ConflictError, GradchordError, UserError
from gradchord.coordinator.servers.pid_file import GRACE_SECONDS, PidFile, ProcessInfo, get_start_time

MAX_LOG_BYTES = 10 << 20
MAX_BACKOFF_SECONDS = 30
SHORT_LIVED_TIMEOUT_SECONDS = 60
CREDENTIAL_PREFIXES = (
    "GRADCHORD_DATABASE_",
    "GRADCHORD_S3_",
    "GRADCHORD_API_TOKEN",
    "GRADCHORD_METRICS_TOKEN",
    "GRADCHORD_INVITE",
    "AWS_",
    "PG",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "WANDB_",
    "MLFLOW_",
    "GIT",
    "GH_",
    "SSH_AUTH_SOCK",
)
"""Environment variables with these prefixes are not passed to child processes."""
START_TIMEOUT_SECONDS = 300  # crash recovery on an SD card is slow


@dataclass
class _Child:
    command: Sequence[str | Path]
    env: Mapping[str, str]
    cwd: Path | None
    server: bool
    stop_signal: int
    grace: float
    popen: subprocess.Popen[bytes] | None = None
    started_at: float = 0
    backoff: float = 0
    log_offset: int = 0

    @property
    def is_running(self) -> bool:
        return self.popen is not None and self.popen.poll() is None


class ProcessSupervisor:
    def __init__(self, home: Path, is_short_lived: bool) -> None:
        self._home = home
        self._children: dict[str, _Child] = {}
        self._pid_file = PidFile(brief=is_short_lived)
        self._lock = threading.Lock()
        self._pid_file.save(home)

    def get_log_path(self, name: str) -> Path:
        return self._home / "logs" / f"{name}.log"

    def start(
        self,
        name: str,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        server: bool = False,
        stop_signal: int = signal.SIGTERM,
        grace: float = GRACE_SECONDS,
    ) -> None:
        """A `server` stops last, and inherits only PATH: PG* and GARAGE_* variables would misconfigure it."""
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(CREDENTIAL_PREFIXES)
        }
        if server:
            inherited = {"PATH": os.environ.get("PATH", os.defpath)}
        child = _Child(command, {**inherited, **(env or {})}, cwd, server, stop_signal, grace)
        with self._lock:
            assert name not in self._children, f"{name} was started twice"
            self._children[name] = child
            try:
                self._spawn_child(name, child)
            except OSError as error:
                if child.popen is None:
                    del self._children[name]
                raise GradchordError(f"Cannot start {name}: {error}") from error

    def restart_exited(self) -> dict[str, str]:
        """Restart exited children with exponential backoff, and return the last log line of each by name."""
        log_tails = {}
        with self._lock:
            for name, child in self._children.items():
                uptime = time.monotonic() - child.started_at
                if child.is_running or uptime < child.backoff:
                    continue
                was_healthy = uptime > 2 * MAX_BACKOFF_SECONDS
                child.backoff = 1 if was_healthy else min(max(1, 2 * child.backoff), MAX_BACKOFF_SECONDS)
                if child.server and child.popen:
                    with suppress(OSError):  # its own children may still hold its port
                        os.killpg(child.popen.pid, signal.SIGKILL)
                with suppress(OSError):  # for example a full disk; the next call retries
                    log_tail = self._read_log_tail(name, 1)
                    self._spawn_child(name, child)
                    log_tails[name] = log_tail
        return log_tails

    def wait_until(self, name: str, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        with self._lock:  # keeps `restart_exited` from restarting a child that cannot start
            while not is_ready():
                if not self._children[name].is_running:
                    raise self._create_error(name, "stopped while starting")
                if time.monotonic() > deadline:
                    raise self._create_error(name, f"was not ready after {START_TIMEOUT_SECONDS} seconds")
                time.sleep(0.02)

    def wait_for_exit(self, name: str) -> None:
        """Wait for a one-shot child, and raise if its exit status is not 0."""
        popen = self._children[name].popen
        assert popen
        if popen.wait() != 0:
            raise self._create_error(name, "failed")
        with self._lock:
            del self._children[name]

    def stop(self) -> None:
        with self._lock:
            children, self._children = self._children, {}
            try:
                self._pid_file.stop()
            finally:
                for popen in filter(None, (child.popen for child in children.values())):
                    popen.kill()  # an interrupt may have preceded its entry in the pid file
                    with suppress(subprocess.TimeoutExpired):
                        popen.wait(GRACE_SECONDS)

    def _spawn_child(self, name: str, child: _Child) -> None:
        child.started_at = time.monotonic()
        log_path = self.get_log_path(name)
        log_path.parent.mkdir(mode=0o700, exist_ok=True)
        if log_path.exists() and log_path.stat().st_size > MAX_LOG_BYTES:
            log_path.replace(log_path.with_name(f"{log_path.name}.1"))
        with log_path.open("ab") as output:
            child.log_offset = output.tell()
            # A new session shields the child from Ctrl-C, so that it stays available during shutdown.
            child.popen = subprocess.Popen(
                child.command,
                env=child.env,
                cwd=child.cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        with suppress(psutil.NoSuchProcess):
            pid = child.popen.pid
            self._pid_file.entries[name] = ProcessInfo(
                pid=pid,
                birth=get_start_time(psutil.Process(pid)),
                server=child.server,
                stop_signal=child.stop_signal,
                grace=child.grace,
            )
            self._pid_file.save(self._home)

    def _create_error(self, name: str, description: str) -> GradchordError:
        return GradchordError(
            f"{name} {description}. Its log is {self.get_log_path(name)}{self._read_log_tail(name, 4)}"
        )

    def _read_log_tail(self, name: str, line_count: int) -> str:
        log_path = self.get_log_path(name)
        log_path.touch()
        output = log_path.read_bytes()[self._children[name].log_offset :].decode(errors="replace")
        return "".join([f"\n  {line}" for line in output.splitlines() if line.strip()][-line_count:])


@contextmanager
def supervise_home(home: Path, *, is_short_lived: bool = False) -> Iterator[ProcessSupervisor]:
    """Lock `home`, stop the orphans of a previous run, and stop all children on exit.

    A long-lived run waits for a short-lived lock holder, such as a command that only reads the database.
    """
    lock = FileLock(home / "run.lock", mode=0o600, thread_local=False)
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(Timeout):
            lock.acquire(timeout=0.2)  # long enough for the lock holder to save its pid file
        if not lock.is_locked:
            should_wait = (pid_file := PidFile.load(home)) and pid_file.brief and not is_short_lived
            lock.acquire(timeout=SHORT_LIVED_TIMEOUT_SECONDS if should_wait else 0)
    except Timeout:
        owner = f" (pid {pid_file.owner})" if (pid_file := PidFile.load(home)) else ""
        raise ConflictError(
            f"Another run{owner} is using {home}. If it is `up`, give it jobs with `gradchord submit`. "
            "For a second cluster, set another GRADCHORD_HOME."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot use {home} as GRADCHORD_HOME: {error.strerror}.") from None
    try:
        if stale_pid_file := PidFile.load(home):
            stale_pid_file.stop()
        supervisor = ProcessSupervisor(home, is_short_lived)
        try:
            yield supervisor
        finally:
            supervisor.stop()
    finally:
        lock.release()
