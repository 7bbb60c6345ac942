"""Deleting datasets and assets that no job references.

Each job's asset manifest references its dataset and assets. These manifests, not the database, determine
what is retained, so a job that is missing from the database does not lose its objects.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from gradchord.config.errors import ServiceUnavailableError
from gradchord.config.formats import UnsupportedFormatError
from gradchord.coordinator.bucket.assets import ASSET_MANIFEST_PREFIX, ASSET_PREFIX, AssetManifest
from gradchord.coordinator.bucket.datasets import DATASET_PREFIX, SHARD_PREFIX, DatasetManifest
from gradchord.coordinator.bucket.manifests import MANIFEST_NAME
from gradchord.coordinator.bucket.object_store import ObjectStore

RETENTION_PERIOD = timedelta(days=7)
"""Newer objects are never deleted, so that the next job on the same data needs no import."""
COLLECTION_INTERVAL = timedelta(days=1)
LAST_COLLECTION_KEY = "last-pruned"

log = logging.getLogger("gradchord")


class GarbageCollector:
    def __init__(self, store: ObjectStore, filter_ended_jobs: Callable[[list[str]], set[str]]) -> None:
        self._filter_ended_jobs = filter_ended_jobs
        self._store = store
        self._lock = threading.Lock()
        self._suspension_count = 0

    @contextmanager
    def suspend_collection(self) -> Iterator[None]:
        """Use while storing a new job, which may reuse an old import before its manifest references it."""
        with self._lock:
            self._suspension_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._suspension_count -= 1

    def collect_if_due(self) -> None:
        now = datetime.now(UTC)
        with self._lock:
            try:
                if not self._suspension_count and self._is_due(now):
                    self.collect_garbage(before=now - RETENTION_PERIOD)
                    self._store.put(LAST_COLLECTION_KEY, now.isoformat().encode())
            except (ServiceUnavailableError, UnsupportedFormatError) as error:
                # A manifest in a newer format may reference objects that appear unused.
                log.warning("Garbage collection of the bucket is postponed: %s", error)

    def collect_garbage(self, before: datetime) -> None:
        """Safe to interrupt, because a manifest is deleted before the objects that it lists."""
        manifests = self._prune_jobs(before)
        used_fingerprints, shard_keys = {manifest.dataset for manifest in manifests}, set[str]()
        for key, modified_at in list(self._store.list_modified(DATASET_PREFIX)):
            dataset = DatasetManifest.load_if_valid(self._store, key.removesuffix(MANIFEST_NAME))
            if modified_at < before and not (dataset and dataset.fingerprint in used_fingerprints):
                self._store.delete_objects([key])
            elif dataset:
                shard_keys.update(SHARD_PREFIX + shard.sha256 for shard in dataset.train + dataset.held_out)
        asset_keys = {
            ASSET_PREFIX + asset.sha256 for manifest in manifests for asset in manifest.objects.values()
        }
        for prefix, used_keys in (SHARD_PREFIX, shard_keys), (ASSET_PREFIX, asset_keys):
            self._store.delete_objects(
                key
                for key, modified_at in self._store.list_modified(prefix)
                if modified_at < before and key not in used_keys
            )

    def _is_due(self, now: datetime) -> bool:
        return all(
            modified_at < now - COLLECTION_INTERVAL
            for _, modified_at in self._store.list_modified(LAST_COLLECTION_KEY)
        )

    def _prune_jobs(self, before: datetime) -> list[AssetManifest]:
        """Delete the objects of ended jobs, and return the asset manifests of the remaining jobs."""
        modification_times = {
            key.removeprefix(ASSET_MANIFEST_PREFIX).partition("/")[0]: modified_at
            for key, modified_at in self._store.list_modified(ASSET_MANIFEST_PREFIX)
        }
        ended_job_ids = self._filter_ended_jobs(
            [job_id for job_id, modified_at in modification_times.items() if modified_at < before]
        )
        for job_id in ended_job_ids:
            # A crash or a late upload may have left objects after the job's own cleanup.
            self._store.delete_objects(self._store.list_keys(f"jobs/{job_id}/"))
            self._store.delete_objects([f"{ASSET_MANIFEST_PREFIX}{job_id}/{MANIFEST_NAME}"])
        remaining = (
            AssetManifest.load_if_valid(self._store, f"{ASSET_MANIFEST_PREFIX}{job_id}/")
            for job_id in modification_times.keys() - ended_job_ids
        )
        return [manifest for manifest in remaining if manifest]
