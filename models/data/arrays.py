"""In-memory array datasets: NPZ files, and the arrays that other readers produce."""

import io
import math
import zipfile
from dataclasses import replace
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from gradchord.config.errors import UserError
from gradchord.models.data.file_source import MAX_FILE_BYTES, READ_ERRORS, FileSource
from gradchord.models.data.sample_source import NO_TARGET, Array, SampleSource, convert_targets
from gradchord.models.data.splits import HELD_OUT_SPLIT_NAMES

INPUT_KEYS = ("x", "images", "inputs", "features", "data", "arr_0")
TARGET_KEYS = ("y", "labels", "targets", "label", "target", "arr_1")


def read_arrays(
    inputs: Array, targets: Array | None, held_out_count: int, *, needs_labels: bool
) -> SampleSource:
    """Treat uint8 inputs as images if they have the shape of grayscale or color images."""
    image_format, classes = None, tuple[str, ...]()
    if inputs.dtype == np.uint8:
        if inputs.ndim == 4 and inputs.shape[1] in (1, 3) and inputs.shape[3] not in (1, 3, 4):
            inputs = inputs.transpose(0, 2, 3, 1)
        inputs = inputs[..., 0] if inputs.shape[3:] == (1,) else inputs
        if inputs.ndim >= 3 and inputs.shape[3:] in ((), (3,), (4,)):
            image_format = (1 if inputs.ndim == 3 else 3, min(inputs.shape[1:3]))
    if targets is not None:
        targets, classes = convert_targets(targets, needs_labels)

    def read_sample(index: int) -> tuple[Array, Array]:
        return inputs[index], NO_TARGET if targets is None else targets[index]

    return SampleSource(len(inputs), read_sample, image_format, held_out_count, targets, classes)


def read_npz(files: FileSource, name: str, needs_labels: bool) -> SampleSource:
    display_path = files.format_path(name)
    try:
        with zipfile.ZipFile(io.BytesIO(files.read(name))) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
                raise OSError(f"its uncompressed size exceeds the limit of {MAX_FILE_BYTES // 2**30} GB")
            arrays = {
                entry.filename.removesuffix(".npy").lower(): _read_array(archive, entry)
                for entry in archive.infolist()
                if _is_array(archive, entry)
            }
        if not arrays:
            raise ValueError("no entry is in the NPY format")
    except (*READ_ERRORS, ValueError, OverflowError, MemoryError, RuntimeError, TokenError) as error:
        raise UserError(f"dataset: cannot read {display_path} as arrays of numbers: {error}") from None

    def find_array(keys: tuple[str, ...], splits: tuple[str, ...]) -> Array | None:
        names = (
            f"{prefix}_{suffix}".strip("_")
            for split in splits
            for key in keys
            for prefix, suffix in ((key, split), (split, key))
        )
        return next((arrays[name] for name in names if name in arrays), None)

    train_inputs, train_targets = (
        find_array(INPUT_KEYS, ("train", "")),
        find_array(TARGET_KEYS, ("train", "")),
    )
    if train_inputs is None or (needs_labels and train_targets is None):
        raise UserError(
            f"dataset: {display_path} contains {', '.join(arrays)}. Name the inputs x and the labels y."
        )
    inputs, targets = [train_inputs], [] if train_targets is None else [train_targets]
    for split in HELD_OUT_SPLIT_NAMES:
        held_out_inputs, held_out_targets = (
            find_array(INPUT_KEYS, (split,)),
            find_array(TARGET_KEYS, (split,)),
        )
        if held_out_inputs is not None and (held_out_targets is not None or not targets):
            inputs.append(held_out_inputs)
            targets += [held_out_targets] if targets and held_out_targets is not None else []
            break
    if any(array.dtype.kind not in "biuf" or not array.ndim or not array.size for array in inputs):
        raise UserError(f"dataset: the inputs in {display_path} are not rows of numbers.")
    if any(len({array.shape[1:] for array in group}) > 1 for group in (inputs, targets)):
        raise UserError(f"dataset: the training and held-out arrays in {display_path} differ in shape.")
    for split_inputs, split_targets in zip(inputs, targets, strict=False):
        if split_inputs.shape[:1] != split_targets.shape[:1]:
            raise UserError(
                f"dataset: {display_path} has {len(split_inputs)} inputs and {split_targets.size} labels."
            )
    all_targets, held_out_count = np.concatenate(targets) if targets else None, sum(map(len, inputs[1:]))
    return replace(
        read_arrays(np.concatenate(inputs), all_targets, held_out_count, needs_labels=needs_labels),
        files=[name],
    )


def _is_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bool:
    with archive.open(entry) as file:
        return file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    """NumPy allocates what the header declares before it reads any data, so check that size first."""
    with archive.open(entry) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        declared_bytes, stored_bytes = math.prod(shape) * dtype.itemsize, entry.file_size - file.tell()
        if declared_bytes > stored_bytes and not dtype.hasobject:  # `read_array` rejects objects
            raise ValueError(
                f"the header of {entry.filename} declares {declared_bytes:,} bytes for the shape {shape}, "
                f"but {stored_bytes:,} follow it"
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def generate_synthetic_dataset() -> SampleSource:
    """Ten block patterns with heavy noise: learnable, but not within the first few steps."""
    rng = np.random.RandomState(0)
    patterns = rng.standard_normal((10, 4, 4)).repeat(4, axis=1).repeat(4, axis=2)
    labels = rng.randint(10, size=9216)
    pixels = 128 + 12 * patterns[labels] + 40 * rng.standard_normal((len(labels), 16, 16))
    return read_arrays(pixels.clip(0, 255).astype(np.uint8), labels, held_out_count=1024, needs_labels=True)
