"""The table's rows, and the commands and routes that they cover."""

import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any


class Timer:
    def __init__(self) -> None:
        self.rows: dict[str, float] = {}
        self.covered: set[str] = set()

    def time_call(self, name: str, row: str, action: Callable[[], Any], repeat_count: int = 1) -> Any:
        """Record the median duration of `repeat_count` calls, and return the last result."""
        durations = []
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            result = action()
            durations.append(time.perf_counter() - start_time)
        self.record_duration(name, row, median(durations))
        return result

    def record_duration(self, name: str, row: str, seconds: float) -> None:
        self.covered.add(name)
        self.rows[row] = seconds
        print(f"{seconds:7.3f} s  {row}", file=sys.stderr)
