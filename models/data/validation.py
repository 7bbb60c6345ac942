"""Limits on the unreadable samples that an import may skip, and a summary of ignored files."""

from collections import Counter
from pathlib import PurePosixPath
from posixpath import dirname, splitext
from textwrap import shorten

import numpy as np

from gradchord.config.errors import UserError
from gradchord.models.data.file_source import escape_undecodable
from gradchord.models.data.loading import OpenedDataset

MAX_LISTED_SUFFIXES = 5


def check_skipped(dataset: OpenedDataset, skipped: list[int]) -> None:
    """Raise `UserError` if the unreadable samples, at the indices `skipped`, make the dataset unusable."""
    if not skipped:
        return
    source, readable_train_indices = dataset.source, np.setdiff1d(dataset.train_indices, skipped)

    def create_error(reason: str, example_index: int) -> UserError:
        return UserError(
            f"dataset: {reason}, including {source.get_name(example_index)}. "
            "Convert those files to JPEG or PNG, or remove them."
        )

    if 2 * len(skipped) > source.sample_count or len(readable_train_indices) < 2:
        raise create_error(
            f"{len(skipped):,} of its {source.sample_count:,} images cannot be read", min(skipped)
        )
    if len(dataset.held_out_indices) and np.isin(dataset.held_out_indices, skipped).all():
        raise create_error("none of its held-out images can be read", dataset.held_out_indices[0])
    if source.classes and source.targets is not None:
        missing_class_indices = dataset.train_indices[
            ~np.isin(source.targets[dataset.train_indices], source.targets[readable_train_indices])
        ]
        if len(missing_class_indices):
            name = source.classes[source.targets[missing_class_indices[0]]]
            raise create_error(
                f"none of the training images of the class '{name}' can be read", missing_class_indices[0]
            )


def describe_ignored(dataset: OpenedDataset) -> str | None:
    if not (ignored := dataset.source.ignored):
        return None
    suffix_counts = Counter(splitext(name)[1].lower() or "without a suffix" for name in ignored)
    counts = ", ".join(
        f"{count:,} {suffix}" for suffix, count in suffix_counts.most_common(MAX_LISTED_SUFFIXES)
    )
    overflow = " and others" if len(suffix_counts) > MAX_LISTED_SUFFIXES else ""
    message = f"Ignored non-image files, {len(ignored):,} in total: {counts}{overflow}."
    image_directories = map(PurePosixPath, set(map(dirname, dataset.source.files)))
    image_ancestors = {
        str(ancestor) for directory in image_directories for ancestor in (directory, *directory.parents)
    }
    if imageless_directories := sorted(
        set(map(dirname, ignored)) - image_ancestors - {""}
    ):  # each may be a missing class
        directory_list = shorten(", ".join(imageless_directories), 200, placeholder=" ...")
        message += f" No image was imported from {directory_list}."
    return escape_undecodable(message)
