"""How long a work unit with local steps should last.

Long units waste less time on transfers. Short ones keep the workers' models close, so that their mean is a
good model. With overhead o and unit duration h, the time to a given quality is proportional to
(1 + o/h)(1 + h/drift), where `drift` is the recipe's. The minimum is at h = sqrt(o * drift).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradchord.tasks.messages import Throughput

MAX_COMPUTE_RATIO = 14
"""Of compute time to overhead. A longer unit gains almost nothing."""
SINGLE_WORKER_COMPUTE_RATIO = 100
SINGLE_WORKER_MAX_SECONDS = 20
"""A single-worker job keeps no new worker waiting, so its units grow until a crash would lose this much."""
LOW_BANDWIDTH_FRACTION = 0.06
"""A link has low bandwidth if an int4 upload takes this fraction of a short unit."""
MIN_TRANSFER_SECONDS = 0.15
"""A shorter upload measures the server's latency and the machine's load, not the link."""


def count_effective_workers(throughputs: Sequence[Throughput]) -> float:
    """The total speed, in multiples of the fastest device's."""
    return sum(each.samples_per_second for each in throughputs) / max(map(_get_device_speed, throughputs))


@dataclass(frozen=True)
class UnitDurationModel:
    throughputs: Sequence[Throughput]
    """The fastest worker's comes first."""
    batch_size: int
    drift_steps: int
    commit_seconds: float
    is_single_worker: bool = False

    def get_unit_seconds(self, max_samples: float) -> float:
        """Includes the transfers, and the half step by which workers stop early on average."""
        compute_seconds = min(self._compute_seconds, max_samples / self._total_speed)
        return self._transfer_seconds + max(compute_seconds, self._step_seconds) + self._step_seconds / 2

    def fits_one_batch(self, throughput: Throughput, seconds: float) -> bool:
        return throughput.transfer_seconds + self.batch_size / _get_device_speed(throughput) <= seconds

    def is_low_bandwidth(self, throughput: Throughput, update_bytes: int) -> bool:
        seconds = update_bytes / (throughput.upload_bytes_per_second or math.inf)
        return seconds > max(MIN_TRANSFER_SECONDS, LOW_BANDWIDTH_FRACTION * self._drift_seconds / 3)

    @property
    def is_single_worker_faster(self) -> bool:
        """Whether the links are so slow that the fastest worker by itself would clearly finish sooner."""
        compute, transfer = self._compute_seconds, self._transfer_seconds
        if transfer < MIN_TRANSFER_SECONDS:
            return False
        effective_speed = self._total_speed / (1 + transfer / compute) / (1 + compute / self._drift_seconds)
        return effective_speed < 0.75 * self.throughputs[0].samples_per_second

    @property
    def _total_speed(self) -> float:
        return sum(each.samples_per_second for each in self.throughputs)

    @property
    def _step_seconds(self) -> float:
        return self.batch_size / max(map(_get_device_speed, self.throughputs))

    @property
    def _transfer_seconds(self) -> float:
        # Weighted by speed, so that a worker that contributes little cannot lengthen every unit.
        total = sum(each.transfer_seconds * each.samples_per_second for each in self.throughputs)
        return total / self._total_speed

    @property
    def _drift_seconds(self) -> float:
        """`drift_steps` is defined for four workers. A single worker does not drift."""
        peer_fraction = 1 - 1 / count_effective_workers(self.throughputs)
        return self.drift_steps * self._step_seconds * 0.75 / peer_fraction if peer_fraction > 0 else math.inf

    @property
    def _compute_seconds(self) -> float:
        overhead, drift = max(self._transfer_seconds + self.commit_seconds, 0.02), self._drift_seconds
        if self.is_single_worker:
            long_seconds = min(SINGLE_WORKER_COMPUTE_RATIO * overhead, SINGLE_WORKER_MAX_SECONDS)
            return max(MAX_COMPUTE_RATIO * overhead, long_seconds)
        # The optimum is flat, so up to a third of `drift` the workers' throughput decides.
        return min(MAX_COMPUTE_RATIO * overhead, max(drift / 3, math.sqrt(overhead * drift)))


def _get_device_speed(throughput: Throughput) -> float:
    return throughput.samples_per_second / throughput.devices
