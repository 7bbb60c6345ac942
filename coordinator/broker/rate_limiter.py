"""The limit on a member's messages: a thousand a second, in addition to those that its units require."""

import threading
import time
from collections import Counter

from gradchord.tasks.broker import get_member_handle

WINDOW_SECONDS = 10
MAX_MESSAGES_PER_WINDOW = 10_000
MESSAGES_PER_UNIT = 10
MESSAGES_PER_SCRIPT = 500
"""For the log lines that a worker flushes when a script ends."""
BYTES_PER_MESSAGE = 1000
"""A longer message counts as several."""
MAX_MESSAGE_BYTES = 2**17


class RateLimiter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._window = 0
        self._message_counts: Counter[str] = Counter()
        self._blocked_members: set[str] = set()

    def allow_message(self, worker: str, message: bytes) -> bool:
        if (member := get_member_handle(worker)) is None:
            return True
        size = len(worker) + len(message)
        return self.consume_budget(member, 1 + size // BYTES_PER_MESSAGE) and size <= MAX_MESSAGE_BYTES

    def consume_budget(self, member: str, message_count: int) -> bool:
        """Return False if the member is blocked. A negative `message_count` grants budget."""
        with self._lock:
            if self._window != (window := int(time.monotonic() // WINDOW_SECONDS)):
                self._window, self._message_counts = window, Counter()
            self._message_counts[member] += message_count
            if self._message_counts[member] > MAX_MESSAGES_PER_WINDOW:
                self._blocked_members.add(member)
            return member not in self._blocked_members

    def list_blocked_members(self) -> list[str]:
        with self._lock:
            return list(self._blocked_members)

    def unblock_member(self, member: str) -> None:
        with self._lock:
            self._blocked_members.discard(member)
