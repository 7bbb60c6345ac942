"""Code shared by all baselines: gradchord's training step, and progress reporting."""

import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

import safetensors.torch
import torch
from torch import Tensor

from benchmarks.comparison.results import Hyperparameters
from benchmarks.comparison.trial import Trial
from gradchord.config.job import Precision
from gradchord.models.devices import choose_precision
from gradchord.models.flat_model import CPU, FlatModel
from gradchord.models.recipe import Batch
from gradchord.models.training import Trainer

SNAPSHOT_SECONDS = 0.5


class SharedProgress:
    """Shared memory for the start time and sample counts, so that they cost a baseline no communication."""

    def __init__(self, workers: int) -> None:
        self.ready = multiprocessing.Barrier(workers)
        self.started = multiprocessing.RawValue("d")
        self.samples = multiprocessing.RawArray("q", workers)
        self.ended = multiprocessing.RawValue("b")


@dataclass(frozen=True)
class RankContext:
    """One process's role in a trial."""

    trial: Trial
    hyperparameters: Hyperparameters
    shared: SharedProgress
    rank: int | None
    """None for the server on the hub."""

    @property
    def workers(self) -> int:
        return len(self.shared.samples)

    def build_model(self) -> FlatModel:
        return FlatModel(self.trial.data.build_recipe(self.trial.workload), self.trial.seed)

    def count_planned_samples(self) -> int:
        return self.trial.workload.epochs * len(self.trial.data.read("train")[1])


class BaselineTrainer:
    def __init__(self, context: RankContext, precision: Precision | None = None) -> None:
        assert context.rank is not None
        self.flat_model = context.build_model()
        precision = precision or choose_precision(context.trial.workload.build_job(), CPU)
        self.trainer = Trainer(self.flat_model, precision)
        self._context, self._rank = context, context.rank
        self._planned_samples = context.count_planned_samples()
        self._batch_iterator = _iter_batches(context, context.trial.data.read("train"))
        Trainer(context.build_model(), precision).step(*next(self._batch_iterator))  # warm-up, not timed
        torch.manual_seed(hash((context.trial.seed, context.rank)))

    def step(self) -> None:
        shared, hyperparameters = self._context.shared, self._context.hyperparameters
        if not shared.samples[self._rank]:
            shared.ready.wait()
            shared.started.value = shared.started.value or time.monotonic()
        progress = min(1.0, sum(shared.samples) / self._planned_samples)
        self.trainer.optimizers.set_lr(hyperparameters.lr * self.flat_model.recipe.schedule(progress))
        self.trainer.step(*next(self._batch_iterator))
        shared.samples[self._rank] += hyperparameters.batch_size


class SnapshotWriter:
    """Records a model as gradchord would publish it: as a moving average, if its recipe keeps one."""

    def __init__(self, context: RankContext, flat_model: FlatModel) -> None:
        self._trial, self._shared, self._flat_model = context.trial, context.shared, flat_model
        self._planned_samples = context.count_planned_samples()
        self._published = context.build_model()
        self._samples = 0
        self._saved_at = 0.0
        self._snapshot_numbers = count(1)
        (context.trial.directory / "checkpoints").mkdir(exist_ok=True)

    def record_progress(self) -> None:
        seconds, samples = time.monotonic() - self._shared.started.value, sum(self._shared.samples)
        if self._shared.ended.value:
            return
        metadata = {"train_seconds": seconds, "samples_seen": samples}
        if self._trial.workload.target is not None:
            self._update_average(samples)
            if seconds > self._saved_at + SNAPSHOT_SECONDS or samples >= self._planned_samples:
                self._saved_at = seconds
                self._save(self._published.model.state_dict(), metadata)
        with (self._trial.directory / "metrics.jsonl").open("a") as metrics:
            print(json.dumps(metadata), file=metrics)
        self._shared.ended.value = samples >= self._planned_samples

    def _update_average(self, samples: int) -> None:
        window = self._flat_model.recipe.averaging * samples
        weight = min(1.0, (samples - self._samples) / window) if window else 1.0
        self._samples = samples
        self._published.parameters.lerp_(self._flat_model.parameters, weight)
        mean, latest = self._published.get_buffers(), self._flat_model.get_buffers()
        self._published.load_buffers(latest._replace(floats=mean.floats.lerp(latest.floats, weight)))

    def _save(self, weights: dict[str, Tensor], metadata: dict[str, float]) -> None:
        path = self._trial.directory / "checkpoints" / f"iteration_{next(self._snapshot_numbers):06}.part"
        tensors = {
            name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()
        }
        safetensors.torch.save_file(tensors, path, {key: str(value) for key, value in metadata.items()})
        path.replace(path.with_suffix(".safetensors"))


def _iter_batches(context: RankContext, data: Batch) -> Iterator[Batch]:
    """Yield batches from this worker's partition of each shuffled epoch."""
    pixels, labels = data
    generator = torch.Generator().manual_seed(context.trial.seed)
    order, size = torch.empty(0, dtype=torch.long), context.hyperparameters.batch_size
    while True:
        while len(order) < size:
            epoch = torch.randperm(len(labels), generator=generator)
            order = torch.cat([order, epoch[context.rank :: context.workers]])
        yield pixels[order[:size]], labels[order[:size]]
        order = order[size:]


def run_training(
    context: RankContext, baseline_trainer: BaselineTrainer, exchange: Callable[[], object] = lambda: None
) -> None:
    """Train until killed. The model of rank 0 is evaluated."""
    writer = SnapshotWriter(context, baseline_trainer.flat_model) if context.rank == 0 else None
    while True:
        baseline_trainer.step()
        exchange()
        if writer:
            writer.record_progress()
