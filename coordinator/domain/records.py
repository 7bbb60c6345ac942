"""The records of the commit log. Field names are also column names."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gradchord.config.job import JobSpec

if TYPE_CHECKING:  # these load torch, and a dataclass would resolve a lazy import
    from gradchord.models.data.order import Span
    from gradchord.models.recipe import Tuning
    from gradchord.tasks.messages import UpdateResult, WireCodec

Status = Literal["QUEUED", "RUNNING", "PAUSED", "RECOVERING", "COMPLETED", "FAILED", "CANCELLED"]
ACTIVE_STATUSES: tuple[Status, ...] = ("QUEUED", "RUNNING", "RECOVERING")
FINAL_STATUSES: tuple[Status, ...] = ("COMPLETED", "CANCELLED")


@dataclass(frozen=True)
class Job:
    id: str
    spec: JobSpec
    dataset: str
    """The fingerprint of the imported dataset; empty until it is imported."""
    output: Path
    sweep_id: str | None = None


@dataclass(frozen=True)
class DispatchedUnit:
    id: str
    position: int
    """Updates are aggregated in this order."""
    queue: str
    spans: list[Span]
    member: str | None = None

    @property
    def worker_name(self) -> str:
        """The worker whose own queue holds the unit; empty for a shared queue."""
        return self.queue.partition(".")[2]

    @property
    def needs_inspection(self) -> bool:
        """Whether the policy sees each decoded update. That changes rounding, so a replay must match it."""
        return self.member is not None


@dataclass(frozen=True)
class CompletedUnit:
    """A work unit whose update is in S3."""

    unit: DispatchedUnit
    worker: str
    result: UpdateResult
    weight: float = 1.0
    """Below 1 if the update was clipped."""


@dataclass(frozen=True)
class IterationRecord:
    """A job's state after an iteration. Counts are cumulative."""

    iteration: int = 0
    seen: list[Span] = field(default_factory=list)
    steps: int = 0
    train_seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    workers: int = 0
    tuning: Tuning | None = None
    """The effective values, with the schedule applied."""
    metrics: dict[str, float] = field(default_factory=dict)
    timing: dict[str, float] = field(default_factory=dict)
    """Of this iteration only: its sample count, and the mean seconds that a unit spent in each phase."""
    delta_codec: WireCodec | None = None
    """That of an overlapped iteration. A blocking one uses the job's."""

    @property
    def samples_seen(self) -> int:
        return sum(stop - start for start, stop in self.seen)
