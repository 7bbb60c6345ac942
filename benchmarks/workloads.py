"""The models, datasets and quality targets of the benchmarks."""

import sysconfig
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch

from gradchord.config.job import JobSpec
from gradchord.config.loading import apply_overrides
from gradchord.models.data.collate import collate_samples
from gradchord.models.data.loading import open_dataset
from gradchord.models.recipe import Batch, DataInfo, Recipe
from gradchord.models.registry import find_recipe, make_recipe

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
"""The directory of Debian's dataset-fashion-mnist package."""
PYTHON_REFERENCE = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py")
"""The language reference that `help()` prints: about 0.6 MB of English."""
SMALL_GPT = {"name": "gpt", "width": 64, "depth": 3, "context": 32}


@dataclass(frozen=True)
class Workload:
    name: str
    model: str | dict[str, Any]
    dataset: dict[str, Any]
    epochs: int
    """The length of every system's learning rate schedule, and the limit on its training."""
    target: float | None = None
    """An accuracy, a Fréchet distance or bits per byte. If None, only throughput is measured."""

    def build_job(self, seed: int = 0) -> JobSpec:
        hyperparameters = {"epochs": self.epochs, "seed": seed}
        return apply_overrides(
            {"model": self.model, "dataset": self.dataset, "hyperparameters": hyperparameters}, []
        )

    @cached_property
    def is_classifier(self) -> bool:
        return find_recipe(self.build_job().model).needs_labels

    def meets_target(self, quality: float) -> bool:
        assert self.target is not None
        return quality >= self.target if self.is_classifier else quality <= self.target


def build_standard_workloads(fashion_mnist: Path) -> list[Workload]:
    full_dataset = {"source": str(fashion_mnist)}
    return [
        Workload("dcgan", "dcgan", full_dataset, epochs=1, target=20),
        Workload("cnn", "cnn", full_dataset, epochs=1, target=0.89),
        Workload("gpt", SMALL_GPT, {"source": str(PYTHON_REFERENCE)}, epochs=3, target=2.1),
        Workload("dcgan64", "dcgan", {"source": "fashion-sample", "image_size": 64, "channels": 3}, 100),
        Workload("resnet18", "resnet18", {"source": "fashion-sample", "image_size": 32}, 100),
    ]


@dataclass(frozen=True)
class DecodedDataset:
    """A workload's samples as gradchord would import them, decoded into a local file."""

    info: DataInfo
    path: Path

    def build_recipe(self, workload: Workload) -> Recipe:
        return make_recipe(workload.build_job().model, self.info)

    def read(self, split: str) -> Batch:
        with safetensors.safe_open(self.path, "pt") as file:
            return file.get_tensor(f"{split}.pixels"), file.get_tensor(f"{split}.labels")


def decode_dataset(workload: Workload, cache: Path) -> DecodedDataset:
    job = workload.build_job()
    dataset = open_dataset(job, find_recipe(job.model), cache)
    path = cache / f"{dataset.get_stat_fingerprint()[:16] if dataset.files else workload.name}.safetensors"
    if not (dataset.files and path.exists()):  # a recipe's own reader gives no fingerprint
        tensors = {}
        held_out = dataset.held_out_indices if len(dataset.held_out_indices) else dataset.train_indices
        for split, indices in ("train", dataset.train_indices), ("held_out", held_out):
            tensors[f"{split}.pixels"], tensors[f"{split}.labels"] = collate_samples(
                dataset.decode_samples(indices), dataset.info
            )
        cache.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return DecodedDataset(dataset.info, path)
