"""One thread per destination, so that a slow or unreachable one blocks neither training nor the others."""

import logging
import math
import os
import re
import threading
import time
from contextlib import suppress

from tenacity import RetryError, Retrying, retry_if_not_result, stop_after_attempt, wait_exponential

from gradchord.coordinator.domain.records import Job, Status
from gradchord.coordinator.results.output_directory import OutputDirectory
from gradchord.coordinator.results.publishing.destinations import DESTINATIONS, Destination, ReadIterations

SEND_INTERVAL_SECONDS = 2
RETRY_INTERVAL_SECONDS = 30
FINAL_SEND_ATTEMPTS = 3
FINAL_SEND_TIMEOUT_SECONDS = 120

log = logging.getLogger("gradchord")
_last_send_times: dict[tuple[str, str], float] = {}
"""By destination and address, as a service's rate limit covers all jobs that publish there."""


class PublisherGroup:
    def __init__(self, job: Job, output_directory: OutputDirectory, read_iterations: ReadIterations) -> None:
        names = [name for name in DESTINATIONS if getattr(job.spec.publish, name)]
        self._threads = [PublisherThread(name, job, output_directory, read_iterations) for name in names]
        self.publishes_models = any(thread.publishes_models for thread in self._threads)

    def enqueue_iteration(self, iteration: int, *, with_model: bool) -> None:
        for thread in self._threads:
            if with_model or not thread.publishes_models:
                thread.enqueue_iteration(iteration)

    def stop_threads(self) -> None:
        """Stop the threads of a job that ended without saving final results."""
        for thread in self._threads:
            thread.request_stop(None)

    def flush_and_stop(self, status: Status) -> None:
        deadline = time.monotonic() + FINAL_SEND_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.request_stop(status)
        for thread in filter(PublisherThread.is_alive, self._threads):
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning(
                    "Timed out waiting for publish.%s. The results are in the output directory.", thread.name
                )


class PublisherThread(threading.Thread):
    def __init__(
        self, name: str, job: Job, output_directory: OutputDirectory, read_iterations: ReadIterations
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.publishes_models = DESTINATIONS[name].publishes_models
        self._job = job
        self._address: str = getattr(job.spec.publish, name)
        self._output_directory = output_directory
        self._read_iterations = read_iterations
        self._last_iteration = 0
        self._has_unsent = False
        self._lock = threading.Lock()
        self._status: Status | None = None
        self._stop_requested = threading.Event()
        self._destination: Destination | None = None
        self._is_failing = False

    def enqueue_iteration(self, iteration: int) -> None:
        """Schedule sending everything up to `iteration`. Call it again once that iteration is evaluated."""
        with self._lock:
            if self.ident is None:
                self.start()
            self._last_iteration, self._has_unsent = iteration, True

    def request_stop(self, status: Status | None) -> None:
        self._status = self._status or status
        self._stop_requested.set()

    def run(self) -> None:
        delay = SEND_INTERVAL_SECONDS
        while not self._stop_requested.wait(delay):
            if self._has_unsent and self._acquire_send_slot():
                delay = SEND_INTERVAL_SECONDS if self._try_send(is_final=False) else RETRY_INTERVAL_SECONDS
        retrying = Retrying(
            retry=retry_if_not_result(bool),
            stop=stop_after_attempt(FINAL_SEND_ATTEMPTS),
            wait=wait_exponential(multiplier=2, exp_base=4),  # 2 s, then 8 s
        )
        try:
            retrying(self._try_send, is_final=True)
        except RetryError:
            log.warning(
                "publish.%s did not receive the final results. They are in the output directory.", self.name
            )

    def _acquire_send_slot(self) -> bool:
        """Apply the destination's rate limit. A job's last send is exempt."""
        key, now = (self.name, self._address), time.monotonic()
        if now - _last_send_times.get(key, -math.inf) < DESTINATIONS[self.name].push_interval_seconds:
            return False
        _last_send_times[key] = now
        return True

    def _try_send(self, *, is_final: bool) -> bool:
        with self._lock:
            iteration, has_unsent, self._has_unsent = self._last_iteration, self._has_unsent, False
        try:
            if has_unsent:
                self._destination = self._destination or DESTINATIONS[self.name](
                    self._address, self._job, self._output_directory
                )
                self._destination.send(iteration, self._read_iterations)
            if self._destination and is_final:
                self._destination.close(self._status)
        except Exception as error:
            self._has_unsent = True
            if not self._is_failing:
                log.warning("publish.%s failed: %s", self.name, redact_secrets(error))
            if self._destination:
                with suppress(Exception):
                    self._destination.close(None)
            self._destination, self._is_failing = None, True
        else:
            self._is_failing = False
        return not self._is_failing


def redact_secrets(error: Exception) -> str:
    """Format `error` as one line, without the secrets that client libraries include in messages."""
    text = " ".join(str(error).split()) or type(error).__name__
    for name, value in os.environ.items():
        if re.search("TOKEN|KEY|PASSWORD|SECRET", name) and len(value) >= 4:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)[^/\s]*(?=@)|(?<=\?)\w+=\S+|\bhf_\w+|(?<=Bearer )\S+", "***", text)[:300]
