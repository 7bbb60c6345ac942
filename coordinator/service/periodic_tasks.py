"""Tasks that repeat, each in its own thread, so that one that waits for a server delays no other."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from gradchord.config.errors import ServiceUnavailableError

ERROR_BACKOFF_SECONDS = 5
SHUTDOWN_TIMEOUT_SECONDS = 5

log = logging.getLogger("gradchord")


class PeriodicTasks:
    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    def start_task(self, interval_seconds: float, task: Callable[[], object]) -> None:
        def run_repeatedly() -> None:
            while not self._stopped.wait(interval_seconds):
                try:
                    with suppress(ServiceUnavailableError):
                        task()
                except Exception:
                    log.exception("%s failed, and will be retried.", task.__qualname__)
                    self._stopped.wait(ERROR_BACKOFF_SECONDS)

        self._threads.append(threading.Thread(target=run_repeatedly, name=task.__name__, daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        self._stopped.set()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
