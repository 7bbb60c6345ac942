"""Aggregating an iteration's updates. The same inputs give the same bits, so a replay is exact."""

import math
import weakref
from pathlib import Path
from tempfile import TemporaryFile

import torch
from torch import Tensor

from gradchord.models.flat_model import BufferAverager, Buffers
from gradchord.tasks.messages import WireCodec
from gradchord.tasks.payloads import Payload
from gradchord.tasks.replica import Replica

CHUNK_ELEMENTS = 2**20


class MeanAggregator:
    """Weights each update by its sample count. Memory does not grow with the number of updates."""

    def __init__(self, replica: Replica, *, keep_decoded: bool = False) -> None:
        """With `keep_decoded`, each update is decoded into `last_decoded` before it is added."""
        self.vector = torch.zeros_like(replica.parameters)
        self.last_decoded = torch.empty_like(self.vector) if keep_decoded else None
        self.buffers = BufferAverager(replica.buffers)
        self._replica = replica
        self._sample_counts: list[int] = []
        self._step_counts: list[int] = []

    @property
    def sample_count(self) -> int:
        return sum(self._sample_counts)

    def add_update(
        self, update: Payload, codec: WireCodec, sample_count: int, step_count: int, weight: float = 1.0
    ) -> None:
        """A `weight` below 1 scales down the update, and its change to the buffers."""
        if self.last_decoded is None:
            self._replica.codecs[codec].decode_into(update.parts, self.vector, sample_count * weight)
        else:
            self._replica.codecs[codec].decode_into(update.parts, self.last_decoded.zero_())
            self._add_decoded(self.last_decoded, sample_count, weight)
        buffers = update.buffers
        if weight != 1:
            pairs = zip(self._replica.buffers, buffers, strict=True)
            buffers = Buffers(*(old.double().lerp(new.double(), weight) for old, new in pairs))
        self.buffers.add_buffers(buffers, sample_count)
        self._sample_counts.append(sample_count)
        self._step_counts.append(step_count)

    def get_gradient(self) -> Tensor:
        return self.vector.div_(self.sample_count)

    def get_change(self, outer_lr: float) -> Tensor:
        """The mean change per step, times the longest unit's steps. For equal units, that is the mean.

        A slow worker takes fewer steps, so a plain mean with its change would hold the others back.
        """
        total_weight = math.sumprod(self._sample_counts, self._step_counts)
        return self.vector.mul_(outer_lr * max(self._step_counts) / total_weight)

    def _add_decoded(self, update: Tensor, sample_count: int, weight: float) -> None:
        self.vector.add_(update, alpha=sample_count * weight)


class TrimmedMeanAggregator(MeanAggregator):
    """The element-wise mean of the middle updates. They are spilled to a file, and sorted in chunks."""

    def __init__(self, replica: Replica, *, median: bool, temporary_directory: Path) -> None:
        super().__init__(replica, keep_decoded=True)
        self._is_median = median
        self._file = TemporaryFile(dir=temporary_directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._weights: list[float] = []

    def get_gradient(self) -> Tensor:
        return self._compute_trimmed_mean([1.0] * len(self._weights))

    def get_change(self, outer_lr: float) -> Tensor:
        max_steps = max(self._step_counts)
        return self._compute_trimmed_mean([outer_lr * max_steps / steps for steps in self._step_counts])

    def _add_decoded(self, update: Tensor, sample_count: int, weight: float) -> None:
        self._file.write(update.numpy().data)
        self._weights.append(weight)

    def _compute_trimmed_mean(self, scales: list[float]) -> Tensor:
        update_count, size = len(scales), len(self.vector)
        trim_count = (update_count - 1) // 2 if self._is_median else (update_count + 1) // 4
        factors = (torch.tensor(scales) * torch.tensor(self._weights)).unsqueeze(1)
        for start in range(0, size, width := max(1, CHUNK_ELEMENTS // update_count)):
            rows = torch.empty(update_count, min(width, size - start))
            for index, row in enumerate(rows):
                self._file.seek((index * size + start) * row.element_size())
                self._file.readinto(row.numpy().data)
            middle = rows.mul_(factors).sort(0).values[trim_count : update_count - trim_count]
            torch.mean(middle, 0, out=self.vector[start : start + width])
        return self.vector
