"""Storing the weights for workers to fetch: a delta for each iteration, and a snapshot on demand."""

from collections import deque
from collections.abc import Collection

from gradchord.coordinator.bucket.object_store import ObjectStore, build_job_key
from gradchord.tasks.messages import BlobInfo, DeltaUrl, WeightsManifest, WireCodec
from gradchord.tasks.payloads import Payload
from gradchord.tasks.replica import Replica
from gradchord.tasks.transfer import describe_blob

MAX_DELTAS = 48
"""A new worker needs those that were published while it fetched a snapshot."""

StoredBlob = tuple[str, BlobInfo]


class WeightStore:
    def __init__(self, job_id: str, replica: Replica, store: ObjectStore) -> None:
        self._job_id = job_id
        self._replica = replica
        self._store = store
        self._deltas: deque[tuple[StoredBlob, WireCodec]] = deque(maxlen=MAX_DELTAS)
        self._snapshot: StoredBlob | None = None

    def reset(self) -> None:
        self._deltas.clear()
        self._snapshot = None

    def publish_delta(self, delta: Payload, codec: WireCodec) -> None:
        """Call this after the replica has applied `delta`."""
        self._snapshot = None
        self._deltas.append((self._store_blob(delta.to_bytes()), codec))
        snapshot_size = self._replica.parameters.nbytes  # deltas that add up to more are slower to fetch
        while len(self._deltas) > 1 and sum(blob.size for (_, blob), _ in self._deltas) > snapshot_size:
            self._deltas.popleft()

    def build_manifest(self, held_iterations: Collection[int | None]) -> WeightsManifest:
        """The downloads that bring workers from `held_iterations` to the current weights."""
        current = self._replica.iteration
        lags = [current - iteration for iteration in held_iterations if iteration is not None]
        covered_lags = [lag for lag in lags if 0 <= lag <= len(self._deltas)]
        if len(covered_lags) < len(held_iterations) and self._snapshot is None:
            self._snapshot = self._store_blob(self._replica.create_snapshot())
        deltas = list(self._deltas)[len(self._deltas) - max(covered_lags, default=0) :]
        return WeightsManifest(
            iteration=current,
            digest=self._replica.compute_digest(),
            deltas=[
                DeltaUrl(blob=self._store.presign_download(*stored), codec=codec) for stored, codec in deltas
            ],
            snapshot=self._store.presign_download(*self._snapshot) if self._snapshot else None,
        )

    def _store_blob(self, content: bytes) -> StoredBlob:
        # Keyed by digest, so that a former leader cannot overwrite what its successor published.
        key = build_job_key(self._job_id, "weights", self._replica.iteration, describe_blob(content).sha256)
        return key, self._store.put(key, content)
