"""Recomputing a member's unit with the worker's own training loop, and comparing the updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, islice

import torch
from torch import Tensor

from gradchord.config.job import Precision
from gradchord.coordinator.verification.rules import BUFFER_TOLERANCE, RecomputationComparison
from gradchord.models.code_bundle import CodeBundle
from gradchord.models.data.order import count_samples, get_batch_sizes
from gradchord.models.devices import choose_precision, get_best_device
from gradchord.models.flat_model import Buffers
from gradchord.models.recipe import Batch
from gradchord.models.training import Trainer
from gradchord.tasks.messages import BlobUrl, UpdateResult, WorkUnit
from gradchord.tasks.replica import Replica
from gradchord.tasks.shards import BatchLoader
from gradchord.tasks.transfer import download_blob
from gradchord.tasks.worker.device_trainer import DeviceTrainer, ModelConfig, TrainingStats, UnitStartConfig
from gradchord.tasks.worker.training_loop import train_unit

MAX_RECOMPUTATIONS = 3
EPSILON = 1e-30


@dataclass(frozen=True)
class SpotCheckRequest:
    unit: WorkUnit
    result: UpdateResult
    update: BlobUrl
    snapshot: bytes
    """The weights that the unit started from."""
    max_prior_cosine: float


@dataclass
class RankEmulator:
    """Takes the steps of one device in a group of `size`."""

    trainer: DeviceTrainer
    rank: int = 0
    size: int = 1

    def begin_unit(self, start: UnitStartConfig, parameters: Tensor, buffers: Buffers) -> None:
        self.trainer.flat_model.parameters.copy_(parameters)
        self.trainer.begin_unit(start.for_rank(self.rank), buffers)

    def train_step(self, batches: Sequence[Batch], lr: float, progress: float) -> None:
        if self.rank < len(batches):
            self.trainer.train_step(batches[self.rank], lr, progress)

    def finish_unit(self) -> tuple[Tensor, TrainingStats]:
        stats = self.trainer.get_stats()
        return self.trainer.get_weighted_vector(stats.samples), stats


class Recomputer:
    """One job's model, cached between requests."""

    _cached: Recomputer | None = None

    def __init__(self, unit: WorkUnit) -> None:
        code = CodeBundle.model_validate_json(download_blob(unit.code)) if unit.code else None
        self._job_id = unit.job_id
        self._trainer = DeviceTrainer(ModelConfig(unit.job, unit.data, code), get_best_device())
        self._flat_model = self._trainer.flat_model
        self._replica = Replica(self._flat_model, unit.job.mode.delta_codec)
        if unit.frozen:
            self._flat_model.load_frozen(download_blob(unit.frozen))

    @classmethod
    def for_job(cls, unit: WorkUnit) -> Recomputer:
        if cls._cached is None or cls._cached._job_id != unit.job_id:
            cls._cached = None  # frees its memory first
            cls._cached = cls(unit)
        return cls._cached

    def run_unit(self, unit: WorkUnit, snapshot: bytes, loader: BatchLoader) -> None:
        """Train on all of the unit's samples, only to see whether that raises."""
        self._replica.load_snapshot(snapshot, unit.weights.iteration)
        self._set_precision(unit, is_default=True)
        start = UnitStartConfig(unit.seed, micro_batch_count=1, reset_optimizers=True)
        train_unit(unit, RankEmulator(self._trainer), start, self._replica, loader.iter_batches(unit))

    def compare_update(self, request: SpotCheckRequest, loader: BatchLoader) -> str | None:
        """An update that mismatches is recomputed again, each time as another correct device might have."""
        replica, unit = self._replica, request.unit
        codec = replica.codecs[unit.codec]
        update = replica.unpack_payload(download_blob(request.update), unit.codec)
        codec.decode_into(update.parts, submitted := torch.zeros_like(replica.parameters))
        replica.load_snapshot(request.snapshot, unit.weights.iteration)
        recomputed: list[Tensor] = []
        buffer_errors = []
        for attempt in range(MAX_RECOMPUTATIONS):
            parts = codec.encode(self._recompute_update(request, loader, attempt), unbiased=True)
            codec.decode_into(parts, decoded := torch.zeros_like(submitted))
            recomputed.append(decoded)
            floats = self._flat_model.get_buffers().floats
            buffer_change = float(floats.dist(replica.buffers.floats)) + BUFFER_TOLERANCE
            buffer_errors.append(float(floats.dist(update.buffers.floats)) / buffer_change)
            comparison = RecomputationComparison(
                cosines=[_compute_cosine(submitted, each) for each in recomputed],
                norm_ratios=[
                    (float(submitted.norm()) + EPSILON) / (float(each.norm()) + EPSILON)
                    for each in recomputed
                ],
                buffer_errors=buffer_errors,
                reference_cosines=[_compute_cosine(*pair) for pair in combinations(recomputed, 2)],
            )
            if (
                not (mismatch := comparison.find_mismatch(request.max_prior_cosine))
                or comparison.is_conclusive
            ):
                break
        return mismatch

    def _recompute_update(self, request: SpotCheckRequest, loader: BatchLoader, attempt: int) -> Tensor:
        """Emulate the worker's devices one after another."""
        unit, result = request.unit, request.result
        self._set_precision(unit, is_default=attempt != 1)
        boundaries = accumulate(get_batch_sizes(count_samples(unit.spans), unit.batch_size), initial=0)
        batch_count, mean = list(boundaries).index(result.samples), torch.zeros_like(self._replica.parameters)
        start = UnitStartConfig(unit.seed + attempt, result.pieces, reset_optimizers=True)
        for rank in range(min(result.devices, batch_count)):
            emulator = RankEmulator(self._trainer, rank, result.devices)
            update = train_unit(
                unit, emulator, start, self._replica, islice(loader.iter_batches(unit), batch_count)
            )
            mean.add_(update.vector, alpha=update.stats.samples / result.samples)
        return mean

    def _set_precision(self, unit: WorkUnit, *, is_default: bool) -> None:
        default = choose_precision(unit.job, self._flat_model.device)
        alternative: Precision = "bf16" if default == "fp32" else "fp32"
        self._trainer.trainer = Trainer(self._flat_model, default if is_default else alternative)


def _compute_cosine(left: Tensor, right: Tensor) -> float:
    return float(torch.cosine_similarity(left, right, dim=0, eps=1e-18))
