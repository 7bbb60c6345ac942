"""A worker's log lines, buffered by job until a heartbeat delivers them to the coordinator."""

import logging
import threading
from collections import deque
from dataclasses import dataclass, field

from gradchord.tasks.messages import MAX_BATCH_LINES, LogBatch, LogLine

MAX_LINE_LENGTH = 1000
BATCH_BYTES = 16_000
"""A member's 32 workers can each send this many bytes per second within the member's rate limit."""
MAX_BUFFERED_BATCHES = 16
BUFFER_BYTES = MAX_BUFFERED_BATCHES * BATCH_BYTES


@dataclass
class JobBuffer:
    lines: deque[tuple[LogLine, int]] = field(default_factory=deque)
    """Pairs of a line and its JSON size in bytes."""
    size: int = 0
    first_index: int = 0
    """The index of `lines[0]` among the job's lines."""
    delivered_index: int = 0
    """Lines from this index to `first_index` were dropped."""

    def remove_oldest(self) -> None:
        self.size -= self.lines.popleft()[1]
        self.first_index += 1


class BufferedLogHandler(logging.Handler):
    """Buffers only records that belong to a job. Others may contain the worker owner's private details."""

    def __init__(self) -> None:
        super().__init__()
        self.job_id: str | None = None
        """The job of a record that has no `job_id` attribute."""
        self._buffers: dict[str, JobBuffer] = {}
        self._buffers_lock = threading.Lock()

    @property
    def has_lines(self) -> bool:
        with self._buffers_lock:
            return any(buffer.lines for buffer in self._buffers.values())

    def emit(self, record: logging.LogRecord) -> None:
        if not (job_id := getattr(record, "job_id", self.job_id)):
            return
        message = record.getMessage()
        if len(message) > MAX_LINE_LENGTH:
            message = f"{message[:MAX_LINE_LENGTH]} [{len(message) - MAX_LINE_LENGTH:,} characters dropped]"
        line = LogLine.model_validate(
            {"level": record.levelname, "message": message.encode(errors="replace")}
        )
        size = len(line.model_dump_json().encode())
        with self._buffers_lock:
            if job_id not in self._buffers:
                self._buffers = {key: other for key, other in self._buffers.items() if other.lines}
            buffer = self._buffers.setdefault(job_id, JobBuffer())
            buffer.lines.append((line, size))
            buffer.size += size
            while buffer.size > BUFFER_BYTES:  # keep the newest lines, which contain any traceback
                buffer.remove_oldest()

    def peek_batch(self) -> LogBatch | None:
        """Return the oldest lines of the oldest job. They stay in the buffer until `remove_batch`."""
        with self._buffers_lock:
            for job_id, buffer in self._buffers.items():
                lines, batch_size = list[LogLine](), 0
                for line, size in buffer.lines:
                    if (batch_size := batch_size + size) > BATCH_BYTES or len(lines) == MAX_BATCH_LINES:
                        break
                    lines.append(line)
                if lines:
                    return LogBatch(
                        job_id=job_id,
                        first_index=buffer.first_index,
                        dropped_count=buffer.first_index - buffer.delivered_index,
                        lines=lines,
                    )
        return None

    def remove_batch(self, batch: LogBatch) -> None:
        with self._buffers_lock:
            buffer = self._buffers[batch.job_id]
            buffer.delivered_index = batch.first_index + len(batch.lines)
            while buffer.first_index < buffer.delivered_index:
                buffer.remove_oldest()
