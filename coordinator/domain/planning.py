"""The planner's input and output."""

from dataclasses import dataclass

from gradchord.models.data.order import Span
from gradchord.models.recipe import Tuning
from gradchord.tasks.messages import Throughput, WireCodec


@dataclass(frozen=True)
class Candidate:
    """A worker that can take a unit."""

    name: str
    throughput: Throughput | None
    """None until the worker has been measured on this job."""

    @property
    def samples_per_second(self) -> float:
        return self.throughput.samples_per_second if self.throughput else 0.0

    def estimate_seconds(self, sample_count: float) -> float:
        if not self.throughput:
            return 0.0
        return self.throughput.transfer_seconds + sample_count / self.throughput.samples_per_second


@dataclass(frozen=True)
class PlannedUnit:
    position: int
    worker: str
    spans: list[Span]
    codec: WireCodec


@dataclass(frozen=True)
class OverlapPlan:
    delta_codec: WireCodec
    min_seconds: float
    """A unit lasts at least this long, even if the next one has arrived."""
    sends_buffers: bool


@dataclass(frozen=True)
class Plan:
    units: list[PlannedUnit]
    tuning: Tuning
    time_limit_seconds: float | None
    expected_seconds: float
    quorum: int | None
    """How many units the iteration needs. None: all that are not late, and at least one."""
    overlap: OverlapPlan | None = None
    """None if the workers wait for their transfers."""
