"""Dataset shards: the file format, a worker's disk cache, and batching."""

import os
import threading
from collections.abc import Iterator
from compression import zstd
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

import safetensors.torch
import torch

from gradchord.config.formats import check_format_version
from gradchord.models.data.order import ShuffleWindow, count_samples, get_batch_sizes
from gradchord.models.data.samplers import stratify_indices
from gradchord.models.recipe import Batch
from gradchord.tasks.messages import BlobUrl, WorkUnit
from gradchord.tasks.transfer import describe_blob, download_blob

DATA_FORMAT = 1
"""The version of the shard format, the dataset manifest and the seeded sample order."""
SHARD_MAGIC = b"gradchord shard "
MAX_CACHED_WINDOWS = 3


def pack_shard(batch: Batch) -> bytes:
    """In every format version, the first line holds the version number."""
    tensors = safetensors.torch.save({"inputs": batch[0], "targets": batch[1]})
    return b"%b%d\n%b" % (SHARD_MAGIC, DATA_FORMAT, zstd.compress(tensors, level=1))


def unpack_shard(content: bytes) -> Batch:
    first_line, _, compressed = content.partition(b"\n")
    check_format_version("A shard", int(first_line.removeprefix(SHARD_MAGIC)), DATA_FORMAT)
    tensors = safetensors.torch.load(zstd.decompress(compressed))
    return tensors["inputs"], tensors["targets"]


def concatenate_batches(batches: list[Batch]) -> Batch:
    inputs, targets = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(targets)


class ShardCache:
    """Files named by their digest, shared by this machine's workers, and safe to delete at any time."""

    def __init__(self, directory: Path, limit_bytes: float) -> None:
        self._directory = directory
        self._limit_bytes = limit_bytes
        self._unchecked_bytes = limit_bytes

    def read(self, shard: BlobUrl) -> Batch:
        path = self._directory / shard.sha256
        with suppress(OSError):
            content = path.read_bytes()
            if describe_blob(content).sha256 == shard.sha256:
                path.touch()
                return unpack_shard(content)
        content = download_blob(shard)
        with suppress(OSError):  # a full disk costs only a second download
            self._evict_shards(shard.size)
            path.write_bytes(content)
        return unpack_shard(content)

    def _evict_shards(self, size: int) -> None:
        """Evict least recently used shards. The directory is scanned once per tenth of the limit written."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._unchecked_bytes += size
        if self._unchecked_bytes < self._limit_bytes / 10:
            return
        self._unchecked_bytes, remaining_bytes = size, self._limit_bytes * 0.9
        for entry in sorted(os.scandir(self._directory), key=lambda entry: -entry.stat().st_mtime):
            remaining_bytes -= entry.stat().st_size
            if remaining_bytes < 0:
                Path(entry).unlink(missing_ok=True)


class BatchLoader:
    """Splits a unit's samples into batches, and prefetches the next shuffle window."""

    def __init__(self, cache: ShardCache) -> None:
        self._cache = cache
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="shards")
        self._windows: dict[tuple[str, ShuffleWindow], Future[Batch]] = {}
        self._lock = threading.Lock()

    def prefetch_unit(self, unit: WorkUnit) -> None:
        """Start loading the unit's first window. Any thread may call this."""
        self._prefetch_window(unit, next(unit.order.iter_windows(unit.spans))[0])

    def iter_batches(self, unit: WorkUnit) -> Iterator[Batch]:
        slices = self._iter_window_slices(unit)
        inputs, targets = next(slices)
        for size in get_batch_sizes(count_samples(unit.spans), unit.batch_size):
            while len(inputs) < size:
                inputs, targets = concatenate_batches([(inputs, targets), next(slices)])
            yield inputs[:size], targets[:size]
            inputs, targets = inputs[size:], targets[size:]

    def _iter_window_slices(self, unit: WorkUnit) -> Iterator[Batch]:
        for current, upcoming in pairwise(chain(unit.order.iter_windows(unit.spans), [None])):
            assert current is not None
            window, part = current
            future = self._prefetch_window(unit, window)
            if upcoming:
                self._prefetch_window(unit, upcoming[0])
            inputs, targets = future.result()
            yield inputs[part], targets[part]

    def _prefetch_window(self, unit: WorkUnit, window: ShuffleWindow) -> Future[Batch]:
        def load_window() -> Batch:
            inputs, targets = concatenate_batches(
                [self._cache.read(unit.shards[shard]) for shard in window.shards]
            )
            order = torch.from_numpy(window.get_permutation())
            if unit.job.dataset.sampler == "stratified":
                order = order[stratify_indices(targets[order])]
            return inputs[order], targets[order]

        with self._lock:
            future = self._windows.pop((unit.job_id, window), None)
            if future is None or (future.done() and future.exception()):
                future = self._executor.submit(load_window)
            self._windows[unit.job_id, window] = future
            if len(self._windows) > MAX_CACHED_WINDOWS:
                del self._windows[next(iter(self._windows))]
            return future
