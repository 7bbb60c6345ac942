"""Plain text as fixed-length sequences of bytes."""

import logging
import mimetypes
import unicodedata
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from gradchord.config.errors import UserError
from gradchord.config.terminal import escape_line
from gradchord.models.data.file_source import FileSource, open_file_source

FILE_SEPARATOR = b"\n\n"
HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_BYTES = 2**18
MIN_SEQUENCES = 10

log = logging.getLogger("gradchord")

Sequences = NDArray[np.uint8]


def read_sequences(path: Path, length: int) -> tuple[Sequences, Sequences]:
    """Return the training and the held-out sequences of a text file, a directory or an archive."""
    files = open_file_source(path)
    texts = {name: _read_text(files, name) for name in files.names}
    if binary_names := [name for name, text in texts.items() if text is None]:
        log.warning(
            "Ignored %d files that are not text, such as %s.", len(binary_names), escape_line(binary_names[0])
        )
    content = FILE_SEPARATOR.join(filter(None, texts.values()))
    if (count := len(content) // length) < MIN_SEQUENCES:
        raise UserError(
            f"dataset: {path} has {len(content):,} bytes of text, and a model.context of {length - 1} "
            f"needs at least {MIN_SEQUENCES * length:,}."
        )
    sequences = np.frombuffer(content, np.uint8, count * length).reshape(count, length)
    # Split by content, so that identical sequences are on the same side.
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, sequences), np.uint64, count)
    held_out_count = max(1, min(int(HELD_OUT_FRACTION * count), MAX_HELD_OUT_BYTES // length))
    is_held_out = hashes <= np.partition(hashes, held_out_count - 1)[held_out_count - 1]
    if is_held_out.all():
        raise UserError(f"dataset: {path} repeats one sequence, so none can be held out.")
    return sequences[~is_held_out], sequences[is_held_out]


def _read_text(files: FileSource, name: str) -> bytes | None:
    """Return UTF-8 in NFC with Unix line endings, or None for a binary file among others."""
    try:
        text = files.read_required(name).decode("utf-8-sig")
        if "\0" not in text:
            return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n")).encode()
    except UnicodeDecodeError:
        pass
    if len(files.names) == 1 or (mimetypes.guess_file_type(name)[0] or "").startswith("text/"):
        raise UserError(
            f"dataset: {files.format_path(name)} is not UTF-8, or contains NUL bytes. Save it as UTF-8."
        )
    return None
