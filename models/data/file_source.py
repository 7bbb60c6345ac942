"""Uniform read access to the files in a directory or archive.

No entry is extracted under its own name, so an archive cannot cause path traversal.
"""

import errno
import gzip
import io
import lzma
import os
import shutil
import tarfile
import threading
import time
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from weakref import finalize

import numpy as np
import xxhash

from gradchord.config.errors import UserError

MAX_FILES = 20_000_000
MAX_FILE_BYTES = 4 * 2**30
MAX_UNPACKED_BYTES = 2**40
MAX_COMPRESSION_RATIO = 200
"""The maximum compression ratio. Images barely compress, and CSV files compress about tenfold."""
IGNORED_NAMES = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
READ_ERRORS = (
    OSError,
    EOFError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
)


class FileSource(ABC):
    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self.path, self._opened_at = path, time.time_ns()
        self.names = sorted(names, key=normalize_nfc)
        """Relative POSIX paths, excluding hidden files and `IGNORED_NAMES`."""
        self._hashes = np.zeros(len(self.names), np.uint64)
        self._indices = {name: index for index, name in enumerate(self.names)}

    @abstractmethod
    def _read_content(self, name: str) -> bytes: ...

    def read(self, name: str) -> bytes:
        """Raises one of `READ_ERRORS` on failure."""
        content = self._read_content(name)
        self._hashes[self._indices[name]] = xxhash.xxh3_64_intdigest(content)
        return content

    def get_hashes(self, names: list[str]) -> bytes:
        """Return the content hashes of `names` as last read. Files that were never read are read now."""
        indices = np.fromiter(map(self._indices.__getitem__, names), np.int64)
        for index in indices[self._hashes[indices] == 0]:
            with suppress(*READ_ERRORS):
                self.read(self.names[index])
        return self._hashes[indices].tobytes()

    def get_stat_fingerprints(self, names: list[str]) -> Iterator[object]:
        """Yield values that change whenever a file in `names` changes."""
        yield self._get_stat_fingerprint(str(self.path))

    def _get_stat_fingerprint(self, path: str) -> object:
        try:
            stat = os.stat(path)  # noqa: PTH116
        except OSError:
            return path
        # A file modified since opening may have been read in its old state; its fingerprint must not recur.
        return path, stat.st_size, stat.st_mtime_ns, min(stat.st_ctime_ns, self._opened_at)

    def format_path(self, name: str) -> str:
        return escape_undecodable(f"{self.path}/{name}")

    def read_required(self, name: str) -> bytes:
        try:
            return self.read(name)
        except READ_ERRORS as error:
            raise UserError(f"dataset: cannot read {self.format_path(name)}: {error}") from None


def open_file_source(path: Path) -> FileSource:
    if path.is_dir():
        return DirectorySource(path, list(_walk_directory(path)))
    with path.open("rb") as file:
        prefix = file.read(200).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if prefix.startswith((b"<!doctype html", b"<html", b"<?xml", b"<head")):
        raise UserError(f"dataset: {path} is a web page, not a dataset. Its download probably failed.")
    if not prefix:
        raise UserError(f"dataset: {path} is empty.")
    try:
        if path.name.lower().endswith(".zip"):
            return ZipSource(path)
        if path.name.lower().endswith(TAR_SUFFIXES):
            return TarSource(path)
    except READ_ERRORS as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise UserError(
                f"dataset: {gettempdir()} has no free space to extract {path}. Set TMPDIR, or extract it "
                "first."
            ) from None
        raise UserError(f"dataset: {path} is corrupt or truncated ({str(error).splitlines()[0]}).") from None
    return DirectorySource(path.parent, [path.name])


class DirectorySource(FileSource):
    def _read_content(self, name: str) -> bytes:
        with open(f"{self.path}/{name}", "rb") as file:  # noqa: PTH123 (a Path costs as much as the read)
            _check_size(os.fstat(file.fileno()).st_size)
            return file.read()

    def get_stat_fingerprints(self, names: list[str]) -> Iterator[object]:
        return (self._get_stat_fingerprint(f"{self.path}/{name}") for name in names)


class ZipSource(FileSource):
    def __init__(self, path: Path) -> None:
        self._zip = zipfile.ZipFile(path)
        finalize(self, self._zip.close)
        entries = self._zip.infolist()
        _check_totals(path, len(entries), sum(entry.file_size for entry in entries))
        if any(entry.flag_bits & 1 for entry in entries):
            raise UserError(f"dataset: {path} is password-protected. Extract it, and specify the directory.")
        self._entries = {_decode_zip_name(entry): entry for entry in entries if not entry.is_dir()}
        super().__init__(path, filter(_is_included, self._entries))

    def _read_content(self, name: str) -> bytes:
        _check_size((entry := self._entries[name]).file_size)
        try:
            with self._zip.open(entry) as file:
                return file.read(entry.file_size)  # an unbounded read would inflate the entire stream
        except NotImplementedError as error:
            raise UserError(
                f"dataset: {self.path}: {error}. Extract it, and specify the directory."
            ) from None


class TarSource(FileSource):
    """A compressed tar has no random access, so its files are copied into one anonymous temporary file."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._spool = TemporaryFile()  # noqa: SIM115
        finalize(self, self._spool.close)
        self._extents: dict[str, tuple[int, int]] = {}
        with tarfile.open(path) as tar:
            for file_count, member in enumerate(tar, 1):
                _check_totals(path, file_count, self._spool.tell() + member.size)
                name = member.name.removeprefix("./")
                if member.isfile() and _is_included(name) and (content := tar.extractfile(member)):
                    self._extents[name] = self._spool.tell(), member.size
                    shutil.copyfileobj(content, self._spool, io.DEFAULT_BUFFER_SIZE * 16)
        super().__init__(path, self._extents)

    def _read_content(self, name: str) -> bytes:
        offset, size = self._extents[name]
        _check_size(size)
        with self._lock:
            self._spool.seek(offset)
            return self._spool.read(size)


def normalize_nfc(name: str) -> str:
    """macOS stores file names in decomposed form (NFD)."""
    return unicodedata.normalize("NFC", name)


def escape_undecodable(name: str) -> str:
    """Backslash-escape the bytes of a file name that are not valid UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _is_included(name: str) -> bool:
    return not any(map(_is_ignored, name.split("/")))


def _is_ignored(part: str) -> bool:
    return part.startswith(".") or part in IGNORED_NAMES


def _walk_directory(directory: Path) -> Iterator[str]:
    visited, file_count = set(), 0

    def raise_read_error(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, subdirectories, files in os.walk(directory, onerror=raise_read_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:  # a symlink cycle
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(filter(_is_included, subdirectories))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        _check_totals(directory, file_count := file_count + len(files), 0)
        yield from (prefix + name for name in files if not _is_ignored(name))


def _decode_zip_name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename.replace("\\", "/").removeprefix("./")
    if entry.flag_bits & 0x800:
        return name
    try:  # macOS writes UTF-8 names without setting the UTF-8 flag
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise OSError(f"its size exceeds the limit of {MAX_FILE_BYTES // 2**30} GB per file")


def _check_totals(path: Path, file_count: int, unpacked_bytes: int) -> None:
    if file_count > MAX_FILES:
        raise UserError(f"dataset: {path} exceeds the limit of {MAX_FILES:,} files per dataset.")
    if unpacked_bytes > 2**26 and unpacked_bytes > min(
        MAX_UNPACKED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size
    ):
        raise UserError(
            f"dataset: {path} expands to over 1 TB, or to over {MAX_COMPRESSION_RATIO} times its size."
        )
