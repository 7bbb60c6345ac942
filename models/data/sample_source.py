"""The result of every dataset reader: undecoded samples that can be read by index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradchord.config.errors import UserError

MAX_CLASSES = 100_000

NO_TARGET = np.empty(0, np.int64)
"""Empty, so that a loss that needs targets raises an error instead of silently training on zeros."""

Array = NDArray[Any]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class SampleSource:
    sample_count: int
    read_sample: Callable[[int], tuple[Any, Any]]
    """Returns (input, target). An image is file content, a Pillow image, a uint8 array, or None on error."""
    image_format: tuple[int, int] | None = None
    """For images, the channel count and the median shorter side."""
    held_out_count: int = 0
    """The number of trailing samples that form the source's own held-out split."""
    targets: Array | None = None
    """The targets of all samples, if they are known without reading each sample."""
    classes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    get_name: Callable[[int], str] = "sample {}".format
    files: list[str] = field(default_factory=list)
    """The names of the files that the samples are read from."""
    ignored: list[str] = field(default_factory=list)
    """The names of non-image files in an image dataset."""


def encode_labels(names: Sequence[str]) -> tuple[Indices, tuple[str, ...]]:
    """Return each name's label index, and the classes, sorted numerically if all are integers."""
    distinct = sorted(set(names))
    if len(distinct) > MAX_CLASSES:
        raise UserError(f"dataset: it exceeds the limit of {MAX_CLASSES:,} classes.")
    if all(name.removeprefix("-").isdecimal() for name in distinct):
        distinct.sort(key=int)
    labels = {name: index for index, name in enumerate(distinct)}
    return np.fromiter(map(labels.__getitem__, names), np.int64, len(names)), tuple(distinct)


def convert_targets(targets: Array, needs_labels: bool) -> tuple[Array, tuple[str, ...]]:
    """Return the targets and class names. Numeric targets keep their values unless `needs_labels`."""
    if targets.size != len(targets):
        if targets.dtype.kind not in "biuf":
            raise UserError("dataset: a sample may have only one string label.")
        return targets, ()
    targets = targets.ravel()
    if targets.dtype.kind in "SU":
        return encode_labels(
            [name if isinstance(name, str) else name.decode(errors="replace") for name in targets.tolist()]
        )
    if targets.dtype.kind != "f" or (needs_labels and (targets == targets.round()).all()):
        distinct = np.unique(targets := targets.astype(np.int64))
        if needs_labels and len(distinct) > max(50, len(targets) / 3):
            raise UserError(
                f"dataset: {len(targets):,} samples have {len(distinct):,} distinct numeric labels, too "
                "many to be classes. For regression, write a recipe (see docs/recipes.md)."
            )
        if needs_labels or np.array_equal(distinct, np.arange(min(len(distinct), MAX_CLASSES))):
            return encode_labels(list(map(str, targets.tolist())))
    return targets.astype(np.float32), ()
