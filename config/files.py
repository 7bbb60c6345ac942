"""Atomic file writes, and CSV output that is safe to open in a spreadsheet."""

import csv
import io
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes, *, private: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        temporary_path.touch(mode=0o600 if private else 0o666)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    with suppress(OSError):  # Windows, and some network file systems, cannot sync a directory
        sync_path(path.parent)


def sync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to stable storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def format_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Encode with a byte-order mark, which Excel needs to detect UTF-8."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([header, *([_escape_formula(cell) for cell in row] for row in rows)])
    return buffer.getvalue().encode("utf-8-sig")


def _escape_formula(cell: object) -> object:
    """Insert an apostrophe before text that a spreadsheet would evaluate as a formula.

    In locales whose list separator is a semicolon, each semicolon starts a new cell, even inside quotes.
    """
    if not isinstance(cell, str):
        return cell
    return re.sub(r'(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])', r"\1'", cell)
