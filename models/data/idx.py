"""IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import re
import struct
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gradchord.config.errors import UserError
from gradchord.models.data.arrays import read_arrays
from gradchord.models.data.file_source import MAX_FILE_BYTES, READ_ERRORS, FileSource
from gradchord.models.data.sample_source import SampleSource
from gradchord.models.data.splits import find_splits

IMAGE_FILE_PATTERN = re.compile(r"images([-.])idx3-ubyte(\.gz)?$", re.IGNORECASE)
READ_CHUNK_BYTES = 2**24


def read_idx(files: FileSource, names: list[str], needs_labels: bool) -> SampleSource:
    names = [name for name in names if name[:-3] not in names]  # prefer a file to its .gz copy
    stems = {name: IMAGE_FILE_PATTERN.sub("", name).rpartition("/")[2] for name in names}
    test_names = [name for name in names if stems[name] in find_splits(stems.values()).values()]
    train_names = [name for name in names if name not in test_names]
    if len(train_names) != 1 or len(test_names) > 1:
        paths = ", ".join(map(files.format_path, names))
        raise UserError(
            f"dataset: expected one IDX file of training images and at most one test, found {paths}."
        )
    pixels, labels, used_names = [], [], train_names + test_names
    for name in train_names + test_names:
        pixels.append(_read_idx_array(files, name, dimensions=3))
        stem = IMAGE_FILE_PATTERN.sub(r"labels\1idx1-ubyte", name).lower()
        if label_names := [other for other in files.names if other.lower() in (stem, f"{stem}.gz")]:
            labels.append(_read_idx_array(files, label_names[0], dimensions=1))
            used_names.append(label_names[0])
            if len(labels[-1]) != len(pixels[-1]):
                raise UserError(
                    f"dataset: {files.format_path(name)} has {len(pixels[-1])} images "
                    f"and {len(labels[-1])} labels."
                )
        elif needs_labels or labels:
            raise UserError(f"dataset: {files.format_path(name)} has no labels file in the same directory.")
    if len({array.shape[1:] for array in pixels}) > 1:
        raise UserError(f"dataset: the training and test images in {files.path} differ in size.")
    targets = np.concatenate(labels) if len(labels) == len(pixels) else None
    return replace(
        read_arrays(np.concatenate(pixels), targets, sum(map(len, pixels[1:])), needs_labels=True),
        files=used_names,
    )


def _read_idx_array(files: FileSource, name: str, dimensions: int) -> NDArray[np.uint8]:
    display_path, buffer = files.format_path(name), io.BytesIO(files.read_required(name))
    try:
        with gzip.open(buffer) if name.lower().endswith(".gz") else buffer as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * (dimensions + 1)))
            if magic != 0x800 + dimensions or not all(shape):
                raise UserError(f"{display_path} is not a {dimensions}-dimensional IDX file of bytes.")
            if math.prod(shape) > MAX_FILE_BYTES:
                raise UserError(f"{display_path} exceeds the limit of {MAX_FILE_BYTES // 2**30} GB per file.")
            content = bytearray()  # one read of the declared size would allocate all of it first
            while len(content) <= math.prod(shape) and (chunk := file.read(READ_CHUNK_BYTES)):
                content += chunk
    except (*READ_ERRORS, struct.error) as error:
        raise UserError(f"{display_path} is corrupt or truncated: {error}") from None
    if len(content) != math.prod(shape):
        raise UserError(f"{display_path} is corrupt or truncated: its length does not match its header.")
    return np.frombuffer(content, np.uint8).reshape(shape)
