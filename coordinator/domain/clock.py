"""The source of time for the iteration logic. Simulations inject their own."""

import threading
import time


class Clock:
    def get_time(self) -> float:
        return time.monotonic()

    def wait(self, event: threading.Event, timeout: float) -> None:
        event.wait(timeout)


SYSTEM_CLOCK = Clock()
