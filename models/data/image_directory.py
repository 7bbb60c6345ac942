"""Image datasets: a flat directory, or one directory per class.

Either may be nested in wrapper directories, or split into directories such as `train` and `val`.
"""

from dataclasses import replace

import numpy as np

from gradchord.config.errors import UserError
from gradchord.models.data import images
from gradchord.models.data.file_source import READ_ERRORS, FileSource, escape_undecodable, normalize_nfc
from gradchord.models.data.sample_source import NO_TARGET, Array, SampleSource, encode_labels
from gradchord.models.data.splits import find_splits


def read_image_directories(files: FileSource, names: list[str], needs_labels: bool) -> SampleSource:
    train_names, held_out_names, depth = names, [], _skip_wrapper_directories(names, 0)
    if splits := find_splits({_get_directory_name(name, depth) for name in names}):
        train_names = [name for name in names if _get_directory_name(name, depth) in splits]
        held_out_names = [name for name in names if _get_directory_name(name, depth) in splits.values()]
        depth = _skip_wrapper_directories(train_names, depth + 1)
    elif (training_directory := _find_unpaired_training_directory(names, depth)) and needs_labels:
        raise UserError(
            f"dataset: {files.path} has a directory {training_directory} of classes, but no sibling "
            f"named val or test. Rename the directory to hold out, or specify {training_directory} itself."
        )
    class_names = {_get_directory_name(name, depth) for name in train_names} - {""}
    if class_names and not any(_get_directory_name(name, depth) in class_names for name in held_out_names):
        held_out_names = []  # an unlabeled test set, as in a competition
    names = train_names + held_out_names

    unlabeled_name = next(
        (name for name in names if _get_directory_name(name, depth) not in class_names), None
    )
    if needs_labels and len(class_names) < 2:
        raise UserError(f"dataset: this model needs labels. Create one directory per class in {files.path}.")
    if needs_labels and unlabeled_name:
        raise UserError(
            f"dataset: {files.format_path(unlabeled_name)} has no label: it is not in a class directory."
        )
    targets, classes = (
        (None, ()) if unlabeled_name else encode_labels([_get_directory_name(name, depth) for name in names])
    )
    source = read_image_files(files, names, targets, classes, len(held_out_names))
    return replace(source, ignored=[name for name in files.names if not images.is_image(name)])


def read_image_files(
    files: FileSource, names: list[str], targets: Array | None, classes: tuple[str, ...], held_out_count: int
) -> SampleSource:
    def read_sample(index: int) -> tuple[bytes | None, Array]:
        try:
            return files.read(names[index]), NO_TARGET if targets is None else targets[index]
        except READ_ERRORS:
            return None, NO_TARGET

    def get_name(index: int) -> str:
        return files.format_path(names[index])

    image_format = images.infer_image_format(
        read_sample(index)[0] for index in np.random.RandomState(0).permutation(len(names))
    )
    if image_format is None:
        raise UserError(f"dataset: none of the {len(names)} images in {files.path} can be read.")
    return SampleSource(
        len(names),
        read_sample,
        image_format,
        held_out_count,
        targets,
        classes,
        get_name=get_name,
        files=names,
    )


def _find_unpaired_training_directory(names: list[str], depth: int) -> str | None:
    train_names = [
        name for name in names if _get_directory_name(name, depth).lower() in ("train", "training")
    ]
    return (
        _get_directory_name(train_names[0], depth)
        if len({_get_directory_name(name, depth + 1) for name in train_names}) > 1
        else None
    )


def _skip_wrapper_directories(names: list[str], depth: int) -> int:
    while len(directories := {_get_directory_name(name, depth) for name in names}) == 1 and directories != {
        ""
    }:
        depth += 1
    return depth


def _get_directory_name(name: str, depth: int) -> str:
    """Return the directory name at `depth` in a file's path, or "" if there is none."""
    parts = name.split("/", depth + 1)
    return escape_undecodable(normalize_nfc(parts[depth])) if len(parts) > depth + 1 else ""
