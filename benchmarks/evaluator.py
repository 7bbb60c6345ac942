"""Measuring the quality of snapshots, in the same way for every system."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.workloads import DecodedDataset
from gradchord.config.job import ModelSpec
from gradchord.models.frechet import compute_frechet_distance
from gradchord.models.gpt import Gpt
from gradchord.models.registry import make_recipe

CLASSIFIED_IMAGE_COUNT = 5000
GENERATED_IMAGE_COUNT = 1500
BATCH_SIZE = 100
FEATURE_EXTRACTOR_STEPS = 1500


class Point(NamedTuple):
    seconds: float
    samples: int
    quality: float


def evaluate_snapshot(model: ModelSpec, data: DecodedDataset, snapshot: Path) -> Point:
    with safetensors.safe_open(snapshot, "pt") as file:
        metadata = file.metadata()
    quality = _get_evaluator(model, data).measure_quality(safetensors.torch.load_file(snapshot))
    return Point(
        seconds=float(metadata["train_seconds"]), samples=int(metadata["samples_seen"]), quality=quality
    )


def prepare_evaluator(model: ModelSpec, data: DecodedDataset) -> None:
    _get_evaluator(model, data)


class Evaluator:
    """Held-out accuracy or bits per byte, or the Fréchet distance in the features of a small classifier."""

    def __init__(self, model: ModelSpec, data: DecodedDataset) -> None:
        self._recipe = make_recipe(model, data.info)
        self._model = self._recipe.build().eval()
        pixels, labels = data.read("held_out")
        indices = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[
            :CLASSIFIED_IMAGE_COUNT
        ]
        self._inputs, self._labels = data.info.to_inputs(pixels[indices]), labels[indices]
        if data.info.kind == "image" and not self._recipe.needs_labels:
            self._features = _build_feature_extractor(data)[:-1].requires_grad_(False)
            self._real = self._features(self._inputs)

    @torch.no_grad()
    def measure_quality(self, weights: dict[str, Tensor]) -> float:
        self._model.load_state_dict(weights)
        if self._recipe.needs_labels:
            logits = torch.cat([self._model(images) for images in self._inputs.split(BATCH_SIZE)])
            return float((logits.argmax(1) == self._labels).float().mean())
        if isinstance(self._recipe, Gpt):
            batches = zip(self._inputs.split(BATCH_SIZE), self._labels.split(BATCH_SIZE), strict=True)
            return self._recipe.evaluate(self._model, batches)["bits_per_byte"]
        generator = torch.Generator().manual_seed(0)
        generated = (
            self._recipe.sample(self._model, BATCH_SIZE, generator)
            for _ in range(GENERATED_IMAGE_COUNT // BATCH_SIZE)
        )
        fake = torch.cat([self._features(images) for images in generated])
        return compute_frechet_distance(self._real, fake.nan_to_num())


@lru_cache
def _get_evaluator(model: ModelSpec, data: DecodedDataset) -> Evaluator:
    return Evaluator(model, data)


def _build_feature_extractor(data: DecodedDataset) -> nn.Sequential:
    """A classifier of the real images. It uses no recipe, so a change to one cannot affect the metric."""
    pixels, labels = data.read("train")
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(pixels.shape[1], 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, 1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(8),
        nn.Flatten(),
        nn.Linear(32 * 8 * 8, 64),
        nn.ReLU(),
        nn.Linear(64, int(labels.max()) + 1),
    )
    cache_path = data.path.with_suffix(".features")
    if cache_path.exists():
        model.load_state_dict(safetensors.torch.load_file(cache_path))
        return model
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.randint(len(labels), (FEATURE_EXTRACTOR_STEPS, 32)):
        optimizer.zero_grad()
        cross_entropy(model(data.info.to_inputs(pixels[batch])), labels[batch]).backward()
        optimizer.step()
    safetensors.torch.save_file(model.state_dict(), cache_path)
    return model
