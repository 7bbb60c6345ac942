"""Image classifiers: a multilayer perceptron, a small convolutional network, and torchvision's."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
lazy from torchvision.models import get_model

from gradchord.config.base import StrictModel
from gradchord.config.errors import UserError
from gradchord.models.data import augment
from gradchord.models.devices import is_out_of_memory
from gradchord.models.muon import Muon
from gradchord.models.recipe import Batch, Recipe, Tuning, to_channels_last

CALIBRATION_BATCH_COUNT = 256


class Classifier(Recipe):
    """Cross-entropy, accuracy, augmentation and a schedule. A subclass needs only `build`."""

    class Options(StrictModel):
        augment: Literal["auto", "none", "crop", "crop+flip"] = "auto"

    needs_labels = True
    goal = ("max", "accuracy")
    lr = 2e-3

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(model(self.augment(inputs) if model.training else inputs), targets)

    def augment(self, inputs: Tensor) -> Tensor:
        """By default, crop color images only. Flipping is opt-in, because it can change an image's class."""
        augmentation = getattr(self.options, "augment", "auto")
        if augmentation == "none" or (
            augmentation == "auto" and not (self.data.images and self.data.shape[0] == 3)
        ):
            return inputs
        self.require_images()
        return augment.crop_randomly(augment.flip_randomly(inputs) if augmentation == "crop+flip" else inputs)

    def sample_losses(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        if type(self).loss is not Classifier.loss:
            return super().sample_losses(model, inputs, targets)
        return cross_entropy(model(inputs), targets, reduction="none")

    def schedule(self, progress: float) -> float:
        return min(0.1 + progress * 30, 1.0, 0.02 + (1 - progress) * 1.5)

    def tune(self, workers: float) -> Tuning:
        return Tuning(self.batch_size, self.lr * min(workers, 4) ** 0.5)

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        sample_count, correct_count, total_loss = 0, 0, 0.0
        for inputs, targets in batches:
            logits = model(inputs)
            sample_count += len(targets)
            correct_count += int((logits.argmax(1) == targets).sum())
            total_loss += float(cross_entropy(logits, targets, reduction="sum"))
        return {"accuracy": correct_count / sample_count, "held_out_loss": total_loss / sample_count}


class Standardize(nn.Module):
    """Scales each column to zero mean and unit variance.

    The statistics are frozen parameters, so they are transferred only once.
    """

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(column_count), requires_grad=False)
        self.deviation = nn.Parameter(torch.ones(column_count), requires_grad=False)

    def fit(self, batches: Iterable[Tensor]) -> None:
        row_count, origin, offset_sum, square_sum = 0, None, 0 * self.mean.double(), 0 * self.mean.double()
        for rows in batches:
            # Offsets from the first row give a constant column a variance of exactly zero.
            origin = rows[0].double() if origin is None else origin
            offsets = rows - origin
            row_count += len(rows)
            offset_sum = offset_sum + offsets.sum(0)
            square_sum = square_sum + offsets.square().sum(0)
        if origin is not None:
            deviation = (square_sum / row_count - (offset_sum / row_count).square()).sqrt().float()
            self.mean.copy_(origin + offset_sum / row_count)
            self.deviation.copy_(deviation.where(deviation > 0, self.mean.abs().clamp(min=1)))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.deviation


class Mlp(Classifier):
    class Options(Classifier.Options):
        width: int = Field(256, ge=1, le=65_536)
        depth: int = Field(2, ge=1, le=64)

    lr = 1e-3

    def build(self) -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        feature_count = math.prod(self.data.shape)
        if not self.data.images:
            layers.append(Standardize(feature_count))
        for _ in range(self.options.depth):
            layers += [nn.Linear(feature_count, self.options.width), nn.ReLU()]
            feature_count = self.options.width
        model = nn.Sequential(*layers, nn.Linear(feature_count, len(self.data.classes)))
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        return model

    def calibrate(self, model: nn.Sequential, batches: Iterable[Batch]) -> None:
        if isinstance(layer := model[1], Standardize):
            layer.fit(
                inputs.reshape(len(inputs), -1) for inputs, _ in islice(batches, CALIBRATION_BATCH_COUNT)
            )


class Cnn(Classifier):
    class Options(Classifier.Options):
        width: int = Field(32, ge=1, le=1024)

    lr = 3e-3

    def build(self) -> nn.Module:
        self.require_images()
        channels, height, width = self.data.shape
        layers: list[nn.Module] = []
        out_channels = self.options.width
        while min(height, width) > 4:
            layers += [
                nn.Conv2d(channels, out_channels, 3, padding=1, bias=False),
                nn.MaxPool2d(2),  # before BatchNorm, which then processes a quarter of the values
                nn.BatchNorm2d(out_channels),
                nn.ReLU(inplace=True),
            ]
            channels, out_channels = out_channels, min(2 * out_channels, 8 * self.options.width)
            height, width = height // 2, width // 2
        head = nn.Linear(channels * height * width, len(self.data.classes))
        return to_channels_last(nn.Sequential(*layers, nn.Flatten(), head))

    def optimizer(self, model: nn.Module) -> Optimizer:
        return Muon(model.parameters(), self.lr, (0.8, 0.99))

    def tune(self, workers: float) -> Tuning:
        # Averaging over more workers reduces noise, which permits smaller batches and outer momentum.
        momentum = 1 - min(max(workers, 1), 16) ** -0.5
        if workers < 8:
            return Tuning(self.batch_size, self.lr * (1 - momentum) ** 0.5, outer_momentum=momentum)
        return Tuning(self.batch_size // 4, self.lr, outer_momentum=momentum)


class TorchvisionClassifier(Classifier):
    """Any classifier that torchvision can build by name, trained from scratch."""

    name: str
    lr = 1e-3

    def build(self) -> nn.Module:
        self.require_images()
        options: dict[str, object] = {}
        if self.name in ("googlenet", "inception_v3"):
            options = {"aux_logits": False, "init_weights": True}
        elif self.name.startswith("vit_"):
            options = {"image_size": self.data.shape[1]}
        model = get_model(self.name, num_classes=len(self.data.classes), **options)
        # A hook, not a wrapper, so that the saved weights load into torchvision's own model.
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].expand(-1, 3, -1, -1))
        return to_channels_last(model)

    def initialize(self, model: nn.Module) -> None:
        try:
            model.eval()(torch.zeros(1, *self.data.shape))
        except (AssertionError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"dataset.image_size: {self.name} does not support images of {self.data.shape[1]} pixels "
                f"({str(error).splitlines()[0]}). Try 224."
            ) from None
