"""Importing a dataset into the bucket in parallel, or reusing an earlier import."""

import hashlib
import logging
import math
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from gradchord.config.terminal import escape_line
from gradchord.coordinator.bucket.datasets import SHARD_PREFIX, DatasetManifest
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.signals import exit_with_parent
from gradchord.models.data.collate import collate_samples
from gradchord.models.data.images import decode_images
from gradchord.models.data.loading import OpenedDataset
from gradchord.models.data.sample_source import Indices
from gradchord.models.data.validation import check_skipped, describe_ignored
from gradchord.tasks.messages import BlobInfo
from gradchord.tasks.shards import pack_shard
from gradchord.tasks.transfer import describe_blob

SHARD_BYTES = 2**20
MIN_SHARD_SAMPLES = 16
CHUNK_SAMPLES = 128
CHUNK_BYTES = 2**21
PROCESS_POOL_MIN_FILES = 3000
"""From this file count on, the speedup of processes over threads exceeds their startup time."""

ProgressCallback = Callable[[int, int], None]

log = logging.getLogger("gradchord")


def import_dataset(
    dataset: OpenedDataset, store: ObjectStore, report_progress: ProgressCallback
) -> DatasetManifest:
    """`report_progress` is called with the processed and the total sample count."""
    if ignored := describe_ignored(dataset):
        log.warning("%s", escape_line(ignored))
    if not dataset.files:
        manifest = _run_import(dataset, store, report_progress)
        manifest.save_under_keys(store, [manifest.fingerprint])
        return manifest
    stat_fingerprint = dataset.get_stat_fingerprint()
    if (unchanged := DatasetManifest.find_by_key(store, stat_fingerprint)) and unchanged.is_complete(store):
        return unchanged
    # Compute the content digest only if files with the same names were imported before.
    filename_match = DatasetManifest.find_by_key(store, dataset.filename_fingerprint)
    content_match = (
        DatasetManifest.find_by_key(store, dataset.get_content_digest()) if filename_match else None
    )
    # The other import's `skipped_files` would contain that copy's paths.
    if content_match and not content_match.skipped_files and content_match.is_complete(store):
        content_match.save_under_keys(store, [content_match.fingerprint, stat_fingerprint])
        return content_match
    manifest = _run_import(dataset, store, report_progress)
    # Recompute the digest from the files as the import read them, because one may have changed.
    manifest.save_under_keys(
        store,
        [manifest.fingerprint, dataset.get_content_digest(), dataset.filename_fingerprint, stat_fingerprint],
    )
    return manifest


def _run_import(
    dataset: OpenedDataset, store: ObjectStore, report_progress: ProgressCallback
) -> DatasetManifest:
    with (
        _create_decoder_pool(dataset) as decoders,
        ThreadPoolExecutor(2, thread_name_prefix="import") as uploaders,
    ):
        return _Importer(dataset, store, report_progress, decoders, uploaders).run()


def _create_decoder_pool(dataset: OpenedDataset) -> Executor:
    if len(dataset.source.files) < PROCESS_POOL_MIN_FILES:
        return ThreadPoolExecutor(_get_pool_size(), thread_name_prefix="import")
    return ProcessPoolExecutor(_get_pool_size(), multiprocessing.get_context("spawn"), exit_with_parent)


def _get_pool_size() -> int:
    return min(os.cpu_count() or 1, 32)


class _Importer:
    def __init__(
        self,
        dataset: OpenedDataset,
        store: ObjectStore,
        report_progress: ProgressCallback,
        decoders: Executor,
        uploaders: Executor,
    ) -> None:
        self._dataset = dataset
        self._store = store
        self._report_progress = report_progress
        self._decoders = decoders
        self._uploaders = uploaders
        sample_bytes = math.prod(dataset.info.shape) * (1 if dataset.info.images else 8)
        self._shard_size = max(MIN_SHARD_SAMPLES, SHARD_BYTES // sample_bytes)
        self._skipped_indices: list[int] = []
        self._processed_count = 0

    def run(self) -> DatasetManifest:
        dataset = self._dataset
        train = self._store_shards(dataset.train_indices)
        sample_count = len(dataset.train_indices) - len(self._skipped_indices)
        held_out = self._store_shards(dataset.held_out_indices)
        check_skipped(dataset, self._skipped_indices)
        skipped_files = sorted(map(dataset.source.get_name, self._skipped_indices))
        return DatasetManifest(
            format=DatasetManifest.FORMAT,
            fingerprint=hashlib.sha256(
                ascii((dataset.info, train, held_out, skipped_files)).encode()
            ).hexdigest(),
            info=dataset.info,
            size=sample_count,
            shard_size=self._shard_size,
            train=train,
            held_out=held_out,
            skipped_files=skipped_files,
        )

    def _store_shards(self, indices: Indices) -> list[BlobInfo]:
        # Datasets are often sorted by class, and an epoch shuffles only a few shards at a time.
        samples = self._iter_samples(np.random.RandomState(0).permutation(indices))
        groups = batched(samples, self._shard_size, strict=False)
        return list(self._uploaders.map(self._store_shard, groups, buffersize=4))

    def _iter_samples(self, indices: Indices) -> Iterator[tuple[Any, Any]]:
        dataset, pending_targets = self._dataset, deque[tuple[int, Any]]()
        chunks = self._iter_chunks(indices, pending_targets)
        if dataset.info.images:
            decode = partial(decode_images, channels=dataset.info.shape[0], size=dataset.info.shape[1])
            chunks = self._decoders.map(decode, chunks, buffersize=3 * _get_pool_size())
        for chunk in chunks:
            for sample_input in chunk:
                index, target = pending_targets.popleft()
                if sample_input is None:
                    self._skipped_indices.append(index)
                else:
                    yield sample_input, target
            self._processed_count += len(chunk)
            self._report_progress(self._processed_count, dataset.source.sample_count)

    def _iter_chunks(self, indices: Indices, pending_targets: deque[tuple[int, Any]]) -> Iterator[list[Any]]:
        """Yield the inputs in chunks, and append each sample's index and target to `pending_targets`."""
        chunk, chunk_bytes = [], 0
        for index in indices:
            sample_input, target = self._dataset.source.read_sample(index)
            pending_targets.append((index, target))
            chunk.append(sample_input)
            chunk_bytes += (
                len(sample_input)
                if isinstance(sample_input, bytes)
                else math.prod(np.atleast_1d(getattr(sample_input, "size", 0)))
            )
            if len(chunk) == CHUNK_SAMPLES or chunk_bytes > CHUNK_BYTES:
                yield chunk
                chunk, chunk_bytes = [], 0
        yield chunk

    def _store_shard(self, samples: Sequence[tuple[Any, Any]]) -> BlobInfo:
        shard = pack_shard(collate_samples(samples, self._dataset.info))
        return self._store.put(SHARD_PREFIX + describe_blob(shard).sha256, shard)
