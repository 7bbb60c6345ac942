"""Storing workers' log lines with their jobs, within a rate limit for each worker or member."""

from collections import deque
from dataclasses import dataclass, field

from gradchord.coordinator.postgres.log_store import BufferedEntry, LogStore, count_lines, create_marker
from gradchord.tasks.broker import get_member_handle
from gradchord.tasks.messages import LogBatch

LINES_PER_SECOND = 10
BURST_LINES = 5000
TAIL_LINES = 200
"""Above the rate limit, this many of a job's newest lines are buffered, to preserve a traceback."""


@dataclass
class Tail:
    entries: deque[BufferedEntry] = field(default_factory=deque)
    dropped_count: int = 0


class LogReceiver:
    def __init__(self, log_store: LogStore) -> None:
        self._log_store = log_store
        self._next_indexes: dict[str, tuple[str, int]] = {}
        """By worker: the job ID of its last batch, and the expected index of its next line."""
        self._tails: dict[tuple[str, str | None], Tail] = {}
        """By sender (a member, or else a worker) and job."""
        self._refilled_at: dict[str, float] = {}
        """By sender: when its token bucket will hold BURST_LINES again."""

    def receive_batch(self, worker: str, job_id: str | None, batch: LogBatch, now: float) -> None:
        """Store `batch` in the log of `job_id`, or in the cluster log if `job_id` is None."""
        entries = [BufferedEntry(job_id, worker, line.level, line.message) for line in batch.lines]
        if batch.dropped_count:
            entries.insert(
                0, create_marker(job_id, worker, batch.dropped_count, "the worker's buffer was full")
            )
        last_job_id, next_index = self._next_indexes.get(worker, (None, 0))
        if (
            last_job_id == batch.job_id
            and (lost_count := batch.first_index - batch.dropped_count - next_index) > 0
        ):
            entries.insert(0, create_marker(job_id, worker, lost_count, "heartbeats were lost"))
        self._next_indexes[worker] = batch.job_id, batch.first_index + len(batch.lines)

        tail = self._tails.setdefault((get_member_handle(worker) or worker, job_id), Tail())
        tail.entries.extend(entries)
        self.release_tails(now)
        while len(tail.entries) > TAIL_LINES:
            tail.dropped_count += count_lines(tail.entries.popleft().message)

    def release_tails(self, now: float) -> None:
        """Store each tail for which its sender has enough tokens."""
        self._refilled_at = {sender: at for sender, at in self._refilled_at.items() if at > now}
        for (sender, job_id), tail in list(self._tails.items()):
            refilled_at = self._refilled_at.get(sender, now) + len(tail.entries) / LINES_PER_SECOND
            if refilled_at <= now + BURST_LINES / LINES_PER_SECOND:
                self._refilled_at[sender] = refilled_at
                self._store_tail(sender, job_id)

    def flush_job(self, job_id: str) -> None:
        """Store the job's tails regardless of the rate limit."""
        for key in [key for key in self._tails if key[1] == job_id]:
            self._store_tail(*key)

    def forget_worker(self, worker: str) -> None:
        self._next_indexes.pop(worker, None)

    def _store_tail(self, sender: str, job_id: str | None) -> None:
        tail = self._tails.pop((sender, job_id))
        if tail.dropped_count:
            reason = f"the rate limit is {LINES_PER_SECOND} lines a second"
            tail.entries.appendleft(create_marker(job_id, tail.entries[0].source, tail.dropped_count, reason))
        for entry in tail.entries:
            self._log_store.add_entry(entry.job_id, entry.source, entry.level, entry.message)
