"""The zip archive that transfers a script's output and files to the coordinator."""

import io
import zipfile
import zlib
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

from gradchord.config.errors import CorruptObjectError
from gradchord.tasks.messages import MAX_RESULT_BYTES, MAX_RESULT_FILES

OUTPUT_FILE = "output.txt"
FILES_DIRECTORY = "files"
ZIP_RECORD_BYTES = 1000


def pack_results(directory: Path) -> tuple[bytes, int]:
    """Return an archive of the output and the smallest files, and the count of files over the limits."""
    sizes = {
        path: path.stat().st_size + ZIP_RECORD_BYTES
        for path in sorted((directory / FILES_DIRECTORY).rglob("*"))
        if path.is_file() and not path.is_symlink()
    }
    smallest_paths = sorted(sizes, key=sizes.__getitem__)[: MAX_RESULT_FILES - 1]
    available_bytes = 0.99 * MAX_RESULT_BYTES - (directory / OUTPUT_FILE).stat().st_size
    included_paths = smallest_paths[
        : bisect_right(list(accumulate(sizes[path] for path in smallest_paths)), available_bytes)
    ]
    content = io.BytesIO()
    with zipfile.ZipFile(
        content, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for path in directory / OUTPUT_FILE, *included_paths:
            archive.write(path, path.relative_to(directory))
    return content.getvalue(), len(sizes) - len(included_paths)


def unpack_results(content: bytes, directory: Path) -> None:
    """Extract the output and the files of an untrusted archive into `directory`."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = archive.infolist()
            if (
                len(entries) > MAX_RESULT_FILES
                or sum(entry.file_size for entry in entries) > MAX_RESULT_BYTES
            ):
                raise ValueError(f"it exceeds {MAX_RESULT_FILES:,} files or {MAX_RESULT_BYTES:,} bytes")
            files = [entry for entry in entries if entry.filename.startswith(f"{FILES_DIRECTORY}/")]
            # `extractall` removes `..` from names and creates no symbolic links.
            archive.extractall(directory, [archive.getinfo(OUTPUT_FILE), *files])
    except (zipfile.BadZipFile, KeyError, RuntimeError, ValueError, zlib.error) as error:
        raise CorruptObjectError(f"the archive of the script's results cannot be read ({error})") from None
