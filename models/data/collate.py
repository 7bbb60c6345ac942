"""Collation of samples into the input and target tensors of a shard or batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradchord.config.errors import UserError
from gradchord.models.recipe import Batch, DataInfo


def collate_samples(samples: Sequence[tuple[Any, Any]], info: DataInfo) -> Batch:
    inputs, targets = zip(*samples, strict=True)
    if shapes := {np.shape(sample_input) for sample_input in inputs} - {info.shape}:
        raise UserError(
            f"dataset: its inputs differ in shape: {info.shape} and {min(shapes)}. Pad or crop them."
        )
    if len(shapes := {np.shape(target) for target in targets}) > 1:
        raise UserError(
            f"dataset: its targets differ in shape: {min(shapes)} and {max(shapes)}. Pad or crop them."
        )
    stacked = torch.from_numpy(np.stack(inputs)).contiguous() if info.images else _stack_numeric(inputs)
    labels = _stack_numeric(targets)
    if info.classes and not 0 <= labels.min() <= labels.max() < len(info.classes):
        raise UserError(f"dataset: its labels should range from 0 to {len(info.classes) - 1}.")
    return stacked, labels


def _stack_numeric(arrays: Sequence[Any]) -> Tensor:
    stacked = np.stack(arrays)
    tensor = torch.from_numpy(
        stacked.astype(np.float32 if stacked.dtype.kind == "f" else np.int64, order="C")
    )
    if not tensor.isfinite().all():
        raise UserError("dataset: it contains NaN or infinity.")
    return tensor
