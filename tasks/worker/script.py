"""Running a user's script as a subprocess, and reading its output."""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from gradchord.config.files import write_atomically
from gradchord.models.code_bundle import CodeBundle
from gradchord.tasks.archive import FILES_DIRECTORY, OUTPUT_FILE
from gradchord.tasks.messages import MAX_METRICS, ScriptResult, ScriptUnit

MAX_LINE_BYTES = 10_000
MAX_OUTPUT_BYTES = 10**7
POLL_SECONDS = 0.05
TERMINATE_TIMEOUT_SECONDS = 10
"""The time that a script has to save a checkpoint after SIGTERM."""
# A byte on its stdin sends the script SIGTERM. End of file, as when the worker dies, kills the process tree.
SUPERVISOR_SOURCE = """
import contextlib, psutil, signal, subprocess, sys, threading
signal.signal(signal.SIGTERM, lambda *_: None)
script = psutil.Popen([sys.executable, *sys.argv[1:]], stdin=subprocess.DEVNULL)
descendants = []
def record_descendants():
    with contextlib.suppress(psutil.Error):
        descendants.extend(script.children(recursive=True))
def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
def watch_stdin():
    while sys.stdin.buffer.raw.read(1):
        record_descendants()
        with contextlib.suppress(psutil.Error):
            script.terminate()
    record_descendants()
    kill_processes([*descendants, script])
threading.Thread(target=watch_stdin, daemon=True).start()
status = script.wait()
kill_processes(descendants)
sys.exit(status if status >= 0 else 128 - status)
"""

log = logging.getLogger("gradchord.job")


class OutputReader(threading.Thread):
    """Keeps the tail of the output, and parses lines that are JSON objects as metrics."""

    def __init__(self, stream: IO[bytes], job_id: str) -> None:
        super().__init__(daemon=True)
        self.lines: deque[bytes] = deque()
        self.metrics: dict[str, float] = {}
        self.dropped_count = 0
        self._stream = stream
        self._job_id = job_id
        self.start()

    def run(self) -> None:
        size = 0
        with self._stream:
            while line := self._stream.readline(MAX_LINE_BYTES):
                self.lines.append(line)
                size += len(line)
                while size > MAX_OUTPUT_BYTES:
                    size -= len(self.lines.popleft())
                    self.dropped_count += 1
                # A progress bar redraws itself with carriage returns, so keep only its last state.
                text = line.decode(errors="replace").rstrip().rpartition("\r")[2]
                log.info("%s", text, extra={"job_id": self._job_id})
                if text.startswith("{"):
                    with suppress(ValueError, RecursionError, OverflowError):
                        self._record_metrics(json.loads(text))

    def _record_metrics(self, values: dict[str, object]) -> None:
        for name, value in values.items():
            if isinstance(value, int | float) and name.isprintable() and len(name) <= 200:
                self.metrics.pop(name, None)  # a NaN invalidates the previous value
                if math.isfinite(value) and len(self.metrics) < MAX_METRICS:
                    self.metrics[name] = value


def run_script(
    unit: ScriptUnit, code: CodeBundle, directory: Path, thread_count: int, should_stop: Callable[[], bool]
) -> ScriptResult:
    """Run the script in the files subdirectory of `directory`, and write its output file to `directory`."""
    assert unit.job.script
    started_at = time.monotonic()
    with TemporaryDirectory(prefix="gradchord-", ignore_cleanup_errors=True) as temporary_directory:
        source_directory, files_directory = Path(temporary_directory), directory / FILES_DIRECTORY
        for name, text in code.files.items():
            (source_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (source_directory / name).write_bytes(text.encode())
        entry = next(name for name in code.files if name.lower() == f"{code.entry}.py".lower())
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GRADCHORD_", "CELERY_"))
        }
        env |= {"OMP_NUM_THREADS": str(thread_count), "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
        command = [
            sys.executable,
            "-c",
            SUPERVISOR_SOURCE,
            str(source_directory / entry),
            *unit.job.script.argv,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        supervisor = subprocess.Popen(  # type: ignore[call-overload]
            command, cwd=files_directory, env=env, bufsize=0, start_new_session=True, **pipes
        )
        reader = OutputReader(BufferedReader(supervisor.stdout), unit.job_id)
        status = _wait_for_exit(supervisor, should_stop)
        reader.join(2)  # an orphaned child of the script may keep the pipe open
    marker = f"[{reader.dropped_count:,} lines dropped: only the last {MAX_OUTPUT_BYTES:,} bytes are kept]\n"
    output = b"".join(reader.lines.copy())
    write_atomically(directory / OUTPUT_FILE, marker.encode() + output if reader.dropped_count else output)
    return ScriptResult(status=status, metrics=reader.metrics, compute_seconds=time.monotonic() - started_at)


def _wait_for_exit(supervisor: subprocess.Popen[bytes], should_stop: Callable[[], bool]) -> int | None:
    """Return the script's exit status, or None if it was stopped."""
    assert supervisor.stdin
    with supervisor.stdin:
        while supervisor.poll() is None and not should_stop():
            time.sleep(POLL_SECONDS)
        if (status := supervisor.poll()) is not None:
            if status == 128 + signal.SIGTERM:
                time.sleep(1)  # a service manager signals the script and the worker together
            return None if status and should_stop() else status
        with suppress(OSError, subprocess.TimeoutExpired):
            supervisor.stdin.write(b"\n")
            supervisor.wait(TERMINATE_TIMEOUT_SECONDS)
    supervisor.wait()
    return None
