"""Planning iterations whose transfers overlap with training. Pure functions of plain values.

A cycle is the time from one commit to the next. In it, a worker downloads a delta, ends its unit and uploads
the update, while it continues training. Short cycles keep the workers' models close, so each link gets
the densest codec that fits a cycle of a few steps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

from gradchord.config.job import CodecName
from gradchord.coordinator.domain.planning import Candidate
from gradchord.coordinator.iteration.unit_duration import MIN_TRANSFER_SECONDS
from gradchord.tasks.messages import SPARSE_CODECS, Throughput, WireCodec

CYCLE_STEPS = 6
MIN_TRANSFER_STEPS = 3
"""With shorter transfers, blocking reaches a given quality sooner."""
UPLOAD_FRACTION = 0.55
"""Of a cycle. The rest is for the commit and the download."""
DOWNLOAD_FRACTION = 0.35
MIN_BUDGET_SECONDS = 0.25
"""A shorter transfer is mostly latency, which a sparser codec does not reduce."""
DELTA_SIZE_RATIO = 3
"""A delta holds several workers' updates, so it is this many times larger: about four times as dense."""
MAX_DOWNLOAD_RATIO = 5
"""Every worker gets the same delta. It is sized for the slowest link within this factor of the median."""
MAX_STRAGGLER_RATIO = 1.5
"""A worker is left out if it needs this many times the typical worker's cycle."""
MAX_CYCLE_DRIFT_FRACTION = 0.15
"""Of the recipe's `drift_steps`. With longer cycles, overlap does not beat a single worker."""
OVERPROVISION_FACTOR = 2.5
MIN_STEPS_TO_OVERPROVISION = 3
MAX_BUFFER_INTERVAL = 4
MAX_BUFFER_FRACTION = 0.1
DEFAULT_CODEC: WireCodec = "sparse32"
"""For a worker whose link has not been measured."""
CODECS_BY_SIZE: tuple[WireCodec, ...] = (*SPARSE_CODECS, "int4")


@dataclass(frozen=True)
class OverlapModel:
    workers: Sequence[Candidate]
    """The fastest comes first, and has been measured."""
    batch_size: int
    commit_seconds: float
    get_size: Callable[[WireCodec], int]
    """Of an encoded vector without buffers, in bytes."""
    explicit_codec: CodecName | None = None

    def is_transfer_bound(self) -> bool:
        """Whether a blocking unit would lose more time to its transfers than overlap loses to staleness."""
        seconds = median_low(
            max(each.transfer_seconds, self.get_size("int4") / (each.upload_bytes_per_second or math.inf))
            for each in self._throughputs
        )
        return seconds > max(MIN_TRANSFER_SECONDS, MIN_TRANSFER_STEPS * self._step_seconds)

    def is_feasible(self, drift_steps: int) -> bool:
        """Whether the links can carry the sparsest codec often enough."""
        limit = max(MAX_CYCLE_DRIFT_FRACTION * drift_steps * self._step_seconds, 1.5 * self.target_seconds)
        return self.expected_seconds <= limit

    @cached_property
    def target_seconds(self) -> float:
        return max(CYCLE_STEPS * self._step_seconds, MIN_BUDGET_SECONDS / UPLOAD_FRACTION)

    @cached_property
    def min_unit_seconds(self) -> float:
        """On a fast link, shorter units would spend too much time on encoding."""
        return (CYCLE_STEPS - 1) * self._step_seconds

    @cached_property
    def expected_seconds(self) -> float:
        return max(self.min_unit_seconds, median_low(map(self._estimate_cycle, self._throughputs)))

    @cached_property
    def delta_codec(self) -> WireCodec:
        if self.explicit_codec in ("none", "bf16", "int8"):
            return self.explicit_codec
        links = sorted(self._throughputs, key=_get_download_rate)
        min_rate = median_low(map(_get_download_rate, links)) / MAX_DOWNLOAD_RATIO
        slowest = next(each for each in links if _get_download_rate(each) >= min_rate)
        update_size = self.get_size(self.select_codec(slowest))
        affordable_size = _get_download_rate(slowest) * DOWNLOAD_FRACTION * self.target_seconds
        return self._find_densest_codec(max(affordable_size, DELTA_SIZE_RATIO * update_size))

    def select_codec(self, throughput: Throughput | None) -> WireCodec:
        if self.explicit_codec or not (throughput and throughput.upload_bytes_per_second):
            return self.explicit_codec or DEFAULT_CODEC
        return self._find_densest_codec(
            throughput.upload_bytes_per_second * UPLOAD_FRACTION * self.target_seconds
        )

    def select_workers(self) -> list[Candidate]:
        """Every commit waits for the slowest worker, so one that would lengthen the cycle is left out."""
        limit = MAX_STRAGGLER_RATIO * max(self.expected_seconds, self.target_seconds)
        return [
            worker
            for worker in self.workers
            if not (throughput := worker.throughput)
            or max(self._estimate_cycle(throughput), self._get_step_seconds(throughput)) <= limit
        ]

    def get_unit_size(self, worker: Candidate, cycle_seconds: float) -> int:
        """A worker never runs out of samples, unless its steps are so long that one more would be late."""
        if not worker.throughput:
            return CYCLE_STEPS * self.batch_size
        step_count = cycle_seconds / self._get_step_seconds(worker.throughput)
        if step_count >= MIN_STEPS_TO_OVERPROVISION:
            step_count *= OVERPROVISION_FACTOR
        return max(1, math.floor(step_count)) * worker.throughput.devices * self.batch_size

    def get_buffer_interval(self, buffer_size: int) -> int:
        """In iterations. Buffers are sent exactly, so large ones are sent less often."""
        update_size = self.get_size(self.select_codec(self._throughputs[0]))
        return min(MAX_BUFFER_INTERVAL, max(1, math.ceil(buffer_size / (MAX_BUFFER_FRACTION * update_size))))

    @cached_property
    def _throughputs(self) -> list[Throughput]:
        return [worker.throughput for worker in self.workers if worker.throughput]

    @cached_property
    def _step_seconds(self) -> float:
        return min(map(self._get_step_seconds, self._throughputs))

    def _get_step_seconds(self, throughput: Throughput) -> float:
        return self.batch_size * throughput.devices / throughput.samples_per_second

    def _estimate_cycle(self, throughput: Throughput) -> float:
        upload = self.get_size(self.select_codec(throughput)) / (
            throughput.upload_bytes_per_second or math.inf
        )
        download = self.get_size(self.delta_codec) / (throughput.download_bytes_per_second or math.inf)
        return upload + self.commit_seconds + download + self._step_seconds / 2

    def _find_densest_codec(self, max_size: float) -> WireCodec:
        return next(
            (codec for codec in reversed(CODECS_BY_SIZE) if self.get_size(codec) <= max_size),
            CODECS_BY_SIZE[0],
        )


def _get_download_rate(throughput: Throughput) -> float:
    return throughput.download_bytes_per_second or 0
