"""Storing the coordinator's and the workers' log lines, for each job and for the cluster."""

import logging
import re
import threading
from collections import deque
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime

from pydantic import BaseModel
from sqlalchemy import Connection, select

from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.tables import build_retention_delete, logs, sanitize_text

MAX_BUFFERED_LINES = 10_000
MAX_RETAINED_LINES = 10_000
"""Per job, and separately for the coordinator and the workers, so workers cannot evict its lines."""
COORDINATOR = "coordinator"
MARKER_PATTERN = re.compile(r"\[(\d[\d,]{0,24}) lines? dropped: .*\]")

current_job: ContextVar[str | None] = ContextVar("current_job", default=None)
"""The ID of the job that this thread's log lines belong to."""


class LogEntry(BaseModel):
    id: int
    at: datetime
    source: str
    level: str
    message: str


@dataclass(frozen=True)
class BufferedEntry:
    """A line that is not stored yet."""

    job_id: str | None
    source: str
    level: str
    message: str
    at: datetime = field(default_factory=lambda: datetime.now(UTC))


def create_marker(job_id: str | None, source: str, line_count: int, reason: str) -> BufferedEntry:
    """The line that replaces `line_count` dropped ones."""
    noun = "line" if line_count == 1 else "lines"
    return BufferedEntry(job_id, source, "WARNING", f"[{line_count:,} {noun} dropped: {reason}]")


def count_lines(message: str) -> int:
    """How many lines are lost if this one is dropped: 1, or a marker's own count."""
    return int(marker[1].replace(",", "")) if (marker := MARKER_PATTERN.fullmatch(message)) else 1


class LogStore(logging.Handler):
    """Buffers lines until `save` is called, so that logging never blocks on Postgres."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database
        self._buffer: deque[BufferedEntry] = deque()
        self._markers: dict[tuple[str | None, bool], BufferedEntry] = {}
        """Markers for lines dropped from `_buffer`, by retention group."""
        self._buffer_lock = threading.RLock()  # a signal handler may log

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "private", False):
            self.add_entry(current_job.get(), COORDINATOR, record.levelname, record.getMessage())

    def add_entry(self, job_id: str | None, source: str, level: str, message: str) -> None:
        with self._buffer_lock:
            self._buffer.append(BufferedEntry(job_id, source, level, sanitize_text(message)))
            self._trim_buffer()

    def save(self) -> None:
        """Call it from one thread only, so that IDs are assigned in commit order."""
        with self._buffer_lock:
            markers, buffered = self._markers, self._buffer
            self._markers, self._buffer = {}, deque()
        if not (entries := [*markers.values(), *buffered]):
            return
        try:
            with self._database.transaction() as connection:
                connection.execute(logs.insert(), list(map(asdict, entries)))
                for job_id, is_coordinator in set(map(_get_retention_group, entries)):
                    _apply_retention(connection, job_id, is_coordinator)
        except BaseException:
            with self._buffer_lock:
                self._buffer.extendleft(reversed(entries))
                self._trim_buffer()
            raise

    def _trim_buffer(self) -> None:
        while len(self._buffer) > MAX_BUFFERED_LINES:
            oldest = self._buffer.popleft()
            marker = self._markers.get(group := _get_retention_group(oldest))
            line_count = count_lines(oldest.message) + (count_lines(marker.message) if marker else 0)
            marker = create_marker(
                oldest.job_id, oldest.source, line_count, "the coordinator's buffer was full"
            )
            self._markers[group] = replace(marker, at=oldest.at)

    def read(self, job_id: str | None, after: int | None, limit: int) -> list[LogEntry]:
        """Return up to `limit` entries with an ID above `after`, or the last ones if `after` is None."""
        query = select(logs).where(logs.c.job_id == job_id).limit(limit)
        if after is None:
            query = query.order_by(logs.c.id.desc())
        else:
            query = query.where(logs.c.id > after).order_by("id")
        with self._database.transaction() as connection:
            lines = [LogEntry(**row) for row in connection.execute(query).mappings()]
        return sorted(lines, key=lambda line: line.id)


def _get_retention_group(entry: BufferedEntry) -> tuple[str | None, bool]:
    return entry.job_id, entry.source == COORDINATOR


def _apply_retention(connection: Connection, job_id: str | None, is_coordinator: bool) -> None:
    """Replace the lines beyond MAX_RETAINED_LINES with one marker, which takes the id of the last one."""
    group = logs.c.job_id == job_id, (logs.c.source == COORDINATOR) == is_coordinator
    if deleted := connection.execute(
        build_retention_delete(logs, MAX_RETAINED_LINES, *group).returning(logs)
    ).all():
        last_row = max(deleted, key=lambda row: row.id)
        line_count = sum(count_lines(row.message) for row in deleted)
        marker = create_marker(
            job_id, last_row.source, line_count, f"only the last {MAX_RETAINED_LINES:,} are kept"
        )
        connection.execute(logs.insert(), asdict(marker) | {"id": last_row.id, "at": last_row.at})
