"""Training on one device during a work unit."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from gradchord.config.job import JobSpec
from gradchord.models.code_bundle import CodeBundle
from gradchord.models.devices import choose_precision
from gradchord.models.flat_model import Buffers, FlatModel
from gradchord.models.recipe import Batch, DataInfo
from gradchord.models.registry import make_recipe
from gradchord.models.training import Trainer


class ModelConfig(NamedTuple):
    job: JobSpec
    data: DataInfo
    code: CodeBundle | None


class UnitStartConfig(NamedTuple):
    seed: int
    micro_batch_count: int
    reset_optimizers: bool

    def for_rank(self, rank: int) -> UnitStartConfig:
        return self._replace(seed=hash((self.seed, rank))) if rank else self


class TrainingStats(NamedTuple):
    samples: int
    losses: dict[str, float]
    """Summed over the samples."""
    buffers: Buffers


class DeviceTrainer:
    def __init__(self, model_config: ModelConfig, device: torch.device) -> None:
        job, data, code = model_config
        self._sampler = job.dataset.sampler
        torch.backends.cudnn.deterministic = job.mode.is_deterministic
        torch.backends.cudnn.benchmark = not job.mode.is_deterministic
        torch.backends.cudnn.allow_tf32 = False  # TF32 would reduce fp32 convolutions to a 10-bit mantissa
        # The coordinator uses the same seed, so a worker present at iteration 0 downloads no weights.
        self.flat_model = FlatModel(make_recipe(job.model, data, code), job.hyperparameters.seed, device)
        self.trainer = Trainer(self.flat_model, choose_precision(job, device))
        self._gradient = (
            torch.empty_like(self.flat_model.parameters) if job.mode.exchanges_gradients else None
        )
        self._sample_count = 0
        self._losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

    def begin_unit(self, start: UnitStartConfig, buffers: Buffers) -> None:
        """The unit's parameters must already be loaded into `flat_model`."""
        self.flat_model.load_buffers(buffers)
        torch.manual_seed(start.seed)
        self.trainer.set_micro_batch_count(start.micro_batch_count)
        if start.reset_optimizers:
            self.trainer.optimizers.reset()
        if self._gradient is not None:
            self.flat_model.bind_gradients(self._gradient.zero_())
        self._sample_count = 0
        self._losses.clear()

    def train_step(self, batch: Batch, lr: float, progress: float) -> None:
        selected_batch = self.trainer.select_samples(batch, self._sampler, progress)
        if self._gradient is None:
            self.trainer.optimizers.set_lr(lr * self.flat_model.recipe.schedule(progress))
            losses = self.trainer.step(*selected_batch)
        else:
            losses = self.trainer.accumulate_gradients(*selected_batch, weight=len(batch[0]))
        self.flat_model.rebind_parameters()
        for name, loss in losses.items():
            self._losses[name].add_(loss, alpha=len(batch[0]))
        self._sample_count += len(batch[0])

    def get_stats(self) -> TrainingStats:
        losses = {name: float(total) for name, total in self._losses.items()}
        return TrainingStats(self._sample_count, losses, self.flat_model.get_buffers())

    def get_weighted_vector(self, total_sample_count: int) -> Tensor:
        """Return this device's term in the sample-weighted mean of the gradients or the weights."""
        if self._gradient is not None:
            return self._gradient.div_(total_sample_count)
        return self.flat_model.parameters.mul_(self._sample_count / total_sample_count)
