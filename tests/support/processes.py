"""Running the product's commands as subprocesses."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
id_counter = count(1)

# Importing torch takes longer than most tests, so a fork server imports it once for all processes.
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def build_environment(home, **variables):
    excluded_prefixes = ("GRADCHORD_", "CELERY_", "FLOWER_", "AWS_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return inherited | {"GRADCHORD_HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"} | variables


def wait_until(condition, timeout=90):
    """Return the first truthy value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"wait_until timed out after {timeout} s: {condition}"
        time.sleep(0.05)
    return value


class ForkedProcess:
    """`python -m MODULE ARGUMENTS`, with a subset of the `Popen` interface. It calls `inject_fault` first."""

    def __init__(self, command, directory, env, log, inject_fault):
        self._process = FORK_CONTEXT.Process(
            target=_run_module, args=(command, directory, env, log, inject_fault)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def kill(self):
        self._process.kill()


def _run_module(command, directory, env, log, inject_fault):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = list(map(str, command))
    if inject_fault:
        inject_fault()
    runpy.run_module(sys.argv[0], run_name="__main__")


class ManagedProcess:
    """A process whose output goes to a file. If `command[0]` is an identifier, it is a module to fork."""

    def __init__(self, command, directory, env, inject_fault=None):
        self.log = directory / f"output-{next(id_counter)}.txt"
        with self.log.open("wb") as log:
            if str(command[0]).isidentifier():
                self.process = ForkedProcess(command, directory, env, self.log, inject_fault)
            else:
                self.process = subprocess.Popen(
                    command, cwd=directory, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for_output(self, text):
        with suppress(AssertionError):
            wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def wait(self, expected_status=0, timeout=200):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        assert self.process.poll() == expected_status, self.output
        assert "Traceback" not in self.output and "nanobind" not in self.output, self.output
        return self

    def send_signal(self, signal_number):
        self.process.send_signal(signal_number)

    def kill(self):
        """Also kill its descendants, which a failed test would otherwise leak."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            self.process.kill()
        self.process.wait()
