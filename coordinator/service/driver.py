"""The main thread of `run`, `up` and `sweep`: it keeps jobs running until they end or a signal arrives."""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from gradchord.config.errors import GradchordError, ServiceUnavailableError
from gradchord.coordinator.jobs.runner import StopRequest
from gradchord.coordinator.service.job_launcher import JobLauncher
from gradchord.coordinator.service.monitor import HealthMonitor
from gradchord.coordinator.service.periodic_tasks import PeriodicTasks
from gradchord.coordinator.service.scheduler import SCHEDULING_SECONDS, Scheduler
from gradchord.coordinator.signals import raise_interrupt, set_stop_handler

POLL_SECONDS = 0.05
ABORT_TIMEOUT_SECONDS = 2

log = logging.getLogger("gradchord")


@dataclass(frozen=True)
class JobDriver:
    launcher: JobLauncher
    scheduler: Scheduler
    monitor: HealthMonitor

    def run_until(
        self,
        is_done: Callable[[], bool],
        on_signal: StopRequest,
        on_poll: Callable[[], None] = lambda: None,
        ready_message: str | None = None,
    ) -> None:
        """A first signal stops the jobs with `on_signal`. A second Ctrl-C raises KeyboardInterrupt."""
        signals: list[int] = []

        def record_signal(number: int, _frame: object) -> None:
            signals.append(number)
            signal.signal(signal.SIGINT, raise_interrupt)

        set_stop_handler(record_signal)
        if ready_message:  # a supervisor may send its signal as soon as it reads this
            log.info(ready_message)
        with closing(PeriodicTasks()) as tasks:
            tasks.start_task(SCHEDULING_SECONDS, self.launcher.poll_queue)
            try:
                while not (signals or self.monitor.has_lost_lease or is_done()):
                    on_poll()
                    time.sleep(POLL_SECONDS)
                if signals and self.launcher.is_busy:
                    log.info("Stopping after the work in progress. A second Ctrl-C drops it.")
                self.launcher.stop_jobs(on_signal)
                # Without the store, no work in progress can finish, and all committed work is stored.
                while self.launcher.is_busy and not self.monitor.store_outage:
                    on_poll()
                    time.sleep(POLL_SECONDS)
                    self.launcher.stop_jobs(on_signal)
            finally:
                self._abort_runners()
        with suppress(ServiceUnavailableError):
            self.scheduler.assign_workers()  # notifies the workers whose job has ended
        if self.monitor.has_lost_lease:
            raise GradchordError("Another coordinator has taken over the database, so this one stops.")

    def _abort_runners(self) -> None:
        deadline = time.monotonic() + ABORT_TIMEOUT_SECONDS
        while self.launcher.is_busy and time.monotonic() < deadline:
            for runner in self.scheduler.runners.values():
                runner.abort()
            time.sleep(POLL_SECONDS)
