"""The training loop of one work unit. Workers and the coordinator's spot checks both run it."""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradchord.config.errors import DivergedError
from gradchord.models.flat_model import Buffers
from gradchord.models.recipe import Batch
from gradchord.tasks.messages import WorkUnit
from gradchord.tasks.replica import Replica
from gradchord.tasks.worker.device_trainer import TrainingStats, UnitStartConfig


class Devices(Protocol):
    size: int

    def begin_unit(self, start: UnitStartConfig, parameters: Tensor, buffers: Buffers) -> None: ...

    def train_step(self, batches: Sequence[Batch], lr: float, progress: float) -> None: ...

    def finish_unit(self) -> tuple[Tensor, TrainingStats]: ...


class LocalUpdate(NamedTuple):
    vector: Tensor
    """The mean gradient, or the weights minus the replica's."""
    stats: TrainingStats
    step_count: int
    compute_seconds: float
    """Excludes the time spent waiting for shards."""


def train_unit(
    unit: WorkUnit,
    devices: Devices,
    start: UnitStartConfig,
    replica: Replica,
    batches: Iterable[Batch],
    should_stop: Callable[[int, float], bool] = lambda _sample_count, _seconds: False,
    initial: tuple[Tensor, Buffers] | None = None,
) -> LocalUpdate:
    """Train from `initial`, or from the replica. `should_stop` gets each step's samples and seconds."""
    devices.begin_unit(start, *(initial or (replica.parameters, replica.buffers)))
    sample_count, step_count, compute_seconds = 0, 0, 0.0
    for step_batches in batched(batches, devices.size, strict=False):
        started_at = time.perf_counter()
        devices.train_step(step_batches, unit.lr, unit.get_progress_after(sample_count))
        step_seconds = time.perf_counter() - started_at
        step_samples = sum(len(inputs) for inputs, _ in step_batches)
        sample_count += step_samples
        step_count += 1
        compute_seconds += step_seconds
        if should_stop(step_samples, step_seconds):
            break
    vector, stats = devices.finish_unit()
    if not unit.job.mode.exchanges_gradients:
        vector.sub_(replica.parameters)
    # The coordinator rejects an update whose norm overflows, so that counts as divergence too.
    scalars = torch.tensor([*stats.losses.values(), 4 * float(vector.dot(vector))])
    if not (scalars.isfinite().all() and stats.buffers.floats.isfinite().all()):
        raise DivergedError
    return LocalUpdate(vector, stats, step_count, compute_seconds)
