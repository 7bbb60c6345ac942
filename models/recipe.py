"""The recipe interface: what to train, and how. Built-in and custom models implement the same class."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradchord.config.base import StrictModel
from gradchord.config.errors import UserError
from gradchord.models.data.info import DataInfo as DataInfo

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Tuning:
    """A recipe's hyperparameters for a given number of workers."""

    batch_size: int
    lr: float
    outer_lr: float = 1.0
    """With local steps, the coordinator multiplies the workers' mean weight delta by this."""
    outer_momentum: float = 0.0


class Recipe:
    """Subclasses define `build` and `loss`; the rest has defaults.

    Batches are on the model's device: images as floats in [-1, 1], other data as float32 or int64.
    """

    Options: ClassVar[type[StrictModel]] = StrictModel
    """The schema of the job's `model` keys other than `name`. Their values are in `self.options`."""
    batch_size = 64
    lr = 1e-3
    needs_labels = False
    """Whether the data must have classes."""
    holds_out = True
    """Whether to hold out 10% of the dataset for `evaluate`, if it has no held-out split."""
    max_grad_norm: float | None = None
    keep_optimizer = True
    """Whether a worker keeps its optimizer's state from one work unit to the next."""
    drift_steps = 200
    """The number of local steps per iteration at which four workers need twice as many samples as one."""
    averaging: float = 0.0
    """If above 0, the model that is evaluated, sampled and saved is a moving average of the weights
    over about this fraction of the training so far."""

    goal: tuple[Literal["min", "max"], str] | None = ("min", "held_out_loss")
    """The direction and name of the metric that selects the best model and detects a final regression."""

    def __init__(self, data: DataInfo, options: Any) -> None:
        self.data = data
        self.options = options

    @classmethod
    def image_size(cls, native: int) -> int:
        """Return the default import size for images whose shorter side is `native` pixels."""
        return min(native, 64)

    @classmethod
    def read(cls, path: Path, options: Any) -> Any:
        """Read a custom format into a map-style `Dataset`, or a (training, held-out) pair of them."""
        return None

    def build(self) -> nn.Module:
        """Create the model. Runs on every machine."""
        raise NotImplementedError(f"{type(self).__name__} has no build(self)")

    def initialize(self, model: Any) -> None:
        """Load pretrained weights. Runs once, on the coordinator; workers receive the result."""

    def calibrate(self, model: Any, batches: Iterable[Batch]) -> None:
        """Set dataset statistics from training batches in random order. Runs after `initialize`."""

    def loss(self, model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss over one batch."""
        raise NotImplementedError(f"{type(self).__name__} has no loss(self, model, inputs, targets)")

    def sample_losses(self, model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return per-sample losses for the difficulty-based samplers. Override it to vectorize."""
        pairs = zip(inputs.split(1), targets.split(1), strict=True)
        return torch.stack([self.loss(model, *pair) for pair in pairs])

    def losses(self, model: Any, inputs: Tensor, targets: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield (name, loss) pairs. A loss updates only the parameters of the optimizer with that name.

        With local steps, that optimizer has stepped by the time the next loss is computed.
        """
        yield "loss", self.loss(model, inputs, targets)

    def optimizer(self, model: Any) -> Optimizer:
        """Create the optimizer with `self.lr`; gradchord rescales it to the current learning rate."""
        return torch.optim.AdamW(model.parameters(), self.lr, fused=True)

    def optimizers(self, model: Any) -> dict[str, Optimizer]:
        """Return one optimizer for each name that `losses` yields."""
        return {"loss": self.optimizer(model)}

    def schedule(self, progress: float) -> float:
        """Return the learning rate multiplier at `progress`, the fraction of the job's samples seen."""
        return 1.0

    def tune(self, workers: float) -> Tuning:
        """Return the hyperparameters for local steps.

        `workers` is weighted by throughput: a worker at half the speed of the fastest counts as 0.5.
        """
        if workers < 1.5:
            return Tuning(self.batch_size, self.lr)
        # Workers divide an epoch's steps. Smaller batches and momentum compensate for fewer steps each.
        batch_size = max(self.batch_size // (4 if workers >= 8 and self.batch_size >= 32 else 2), 2)
        has_multiple_losses = type(self).losses is not Recipe.losses  # momentum destabilizes a GAN
        momentum = 0.0 if has_multiple_losses else min(1 - 1 / workers, 0.7)
        return Tuning(batch_size, self.lr * (1 - momentum) ** 0.5, outer_momentum=momentum)

    def tune_overlap(self, workers: float) -> Tuning:
        """Return the hyperparameters for local steps whose transfers overlap with training.

        The outer step then acts one iteration late. With an `outer_lr` of 1, that is stable on a quadratic
        loss for any curvature and any momentum, so the default uses momentum only.
        """
        return Tuning(self.batch_size, self.lr, outer_momentum=min(1 - max(workers, 1) ** -0.5, 0.6))

    @property
    def supports_overlap(self) -> bool:
        """Whether the planner may choose overlap.

        Stale weights destabilize a GAN, and overlap must not bypass a `tune` of the user's own.
        """
        is_built_in = type(self).tune.__module__.startswith("gradchord.")
        is_tuned = is_built_in or type(self).tune_overlap is not Recipe.tune_overlap
        return is_tuned and type(self).losses is Recipe.losses and self.keep_optimizer

    def evaluate(self, model: Any, batches: Iterable[Batch]) -> dict[str, float]:
        """Compute metrics from held-out batches, or from training batches if nothing is held out."""
        totals, sample_count = Counter[str](), 0
        for inputs, targets in batches:
            losses = self.losses(model, inputs, targets)
            totals.update({f"held_out_{name}": float(loss) * len(inputs) for name, loss in losses})
            sample_count += len(inputs)
        return {name: total / sample_count for name, total in totals.items()}

    def trouble(self, metrics: dict[str, float], best_metrics: dict[str, float]) -> str | None:
        """Return a warning if the latest `metrics`, compared with `best_metrics`, indicate a failure."""
        return None

    def require_images(self) -> None:
        if not self.data.images:
            raise UserError("dataset: this model needs images. For rows of numbers, use model: mlp.")

    def sample(self, model: Any, count: int, generator: torch.Generator) -> Tensor | None:
        """For a generative model, return `count` images with values in [-1, 1]."""
        return None

    def sample_text(self, model: Any, generator: torch.Generator) -> str | None:
        """Return text that a language model generates."""
        return None

    def deployable(self, model: Any) -> tuple[nn.Module, Tensor]:
        """Return the module that `export` traces, and an example batch of two inputs."""
        dtype = torch.int64 if self.data.kind == "integer" else torch.float32
        return model, torch.zeros(2, *self.data.shape, dtype=dtype)


def to_pixels(images: Tensor) -> Tensor:
    return images.float().add(1).mul_(127.5).round_().clamp_(0, 255).to(torch.uint8)


def to_channels_last(model: nn.Module) -> nn.Module:
    """Store convolutions' weights in the layout that oneDNN and cuDNN compute in."""
    return model.to(memory_format=torch.channels_last)
