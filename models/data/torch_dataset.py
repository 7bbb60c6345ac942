"""Map-style `Dataset` objects: a user's own, or torchvision's by name."""

import inspect
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
lazy from torchvision import datasets

from gradchord.config.errors import UserError, suggest_name
from gradchord.models.code_bundle import wrap_user_errors
from gradchord.models.data import images
from gradchord.models.data.arrays import TARGET_KEYS
from gradchord.models.data.sample_source import MAX_CLASSES, NO_TARGET, SampleSource


def read_torch_dataset(dataset: Any, origin: str) -> SampleSource:
    """`dataset` is a map-style dataset, or a (training, held-out) pair of them.

    A sample is an input, or an input and a target. Pillow images are decoded as images; tensors are stored
    unchanged.
    """
    parts = list(dataset) if isinstance(dataset, tuple | list) and len(dataset) == 2 else [dataset]
    if not all(hasattr(part, "__getitem__") and hasattr(part, "__len__") and len(part) for part in parts):
        raise UserError(f"dataset: {origin} should return a Dataset with a length and at least one sample.")
    train_count, lock = len(parts[0]), threading.Lock()

    def read_sample(index: int) -> tuple[Any, Any]:
        with lock, wrap_user_errors(f"dataset: {origin} failed on sample {index}"):
            sample = parts[0][int(index)] if index < train_count else parts[1][int(index) - train_count]
            sample_input, target = _unpack_sample(sample)
            return sample_input if isinstance(sample_input, Image.Image) else _to_array(
                sample_input
            ), _to_array(target)

    sample_count, (sample_input, target) = sum(map(len, parts)), read_sample(0)
    image_format, classes = None, tuple[str, ...]()
    if isinstance(sample_input, Image.Image):
        image_format = images.infer_image_format(
            read_sample(index)[0] for index in np.random.RandomState(0).permutation(sample_count)
        )
    if target.dtype.kind in "iu" and not target.ndim:
        classes = tuple(map(str, getattr(parts[0], "classes", ())))
        classes = classes or _create_class_names(
            {int(read_sample(index)[1]) for index in range(sample_count)}
        )
    return SampleSource(sample_count, read_sample, image_format, sample_count - train_count, classes=classes)


def read_torchvision_dataset(name: str, directory: Path) -> SampleSource:
    class_names = {
        key.lower(): key
        for key in datasets.__all__
        if "download" in _get_parameter_names(getattr(datasets, key, None))
    }
    if name.lower() not in class_names:
        raise UserError(f"dataset: torchvision cannot download '{name}'. {suggest_name(name, class_names)}")
    dataset_class = getattr(datasets, class_names[name.lower()])
    if "train" in _get_parameter_names(dataset_class):
        splits: list[dict[str, object]] = [{"train": True}, {"train": False}]
    else:
        splits = [{}]
    try:
        parts = tuple(dataset_class(str(directory), download=True, **split) for split in splits)
    except Exception as error:
        raise UserError(
            f"dataset: cannot load torchvision's {dataset_class.__name__}: {' '.join(str(error).split())}"
        ) from None
    return read_torch_dataset(
        parts if len(parts) == 2 else parts[0], f"torchvision's {dataset_class.__name__}"
    )


def _to_array(value: Any) -> Any:
    array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected a Pillow image, a tensor or numbers, got {type(value).__name__}")
    return array


def _unpack_sample(sample: Any) -> tuple[Any, Any]:
    """Return the input and the target."""
    if isinstance(sample, Mapping):
        sample = sorted(sample.items(), key=lambda item: item[0] in TARGET_KEYS)
        if [key in TARGET_KEYS for key, _ in sample] not in ([False], [False, True]):
            keys = ", ".join(str(key) for key, _ in sample)
            raise TypeError(
                f"a dict sample should contain one input and an optional label or target, got the keys {keys}"
            )
        sample = tuple(value for _, value in sample)
    elif not isinstance(sample, tuple | list) or (
        type(sample) is list and isinstance(sample[0], int | float)
    ):
        sample = (sample,)
    if len(sample) > 2:
        raise TypeError(f"a sample should be an input and an optional target, got {len(sample)} elements")
    return sample[0], sample[1] if len(sample) == 2 else NO_TARGET


def _create_class_names(labels: set[int]) -> tuple[str, ...]:
    return tuple(map(str, range(max(labels) + 1))) if min(labels) >= 0 and max(labels) < MAX_CLASSES else ()


def _get_parameter_names(dataset_class: Any) -> list[str]:
    return list(inspect.signature(dataset_class).parameters) if inspect.isclass(dataset_class) else []
