"""Bringing a worker's replica to the published weights. Fetching may run ahead of applying."""

import time
from typing import NamedTuple

from gradchord.config.errors import GradchordError
from gradchord.tasks.messages import BlobUrl, WeightsManifest, WireCodec
from gradchord.tasks.replica import Replica
from gradchord.tasks.transfer import download_blob
from gradchord.tasks.worker.throughput import ThroughputEstimator


class UnitAbortedError(GradchordError):
    """The worker returns the unit without a result. This does not count as a worker failure."""


class FetchedWeights(NamedTuple):
    manifest: WeightsManifest
    deltas: list[tuple[bytes, WireCodec]]
    snapshot: bytes | None = None


class ReplicaSynchronizer:
    def __init__(self, replica: Replica, estimator: ThroughputEstimator) -> None:
        self.replica = replica
        self.iteration: int | None = 0
        """Of the weights that were fetched last; None if the replica needs a snapshot."""
        self.downloaded_bytes = 0
        self._estimator = estimator

    def fetch_weights(self, manifest: WeightsManifest) -> FetchedWeights:
        if self.iteration is not None and 0 <= (lag := manifest.iteration - self.iteration) <= len(
            manifest.deltas
        ):
            deltas = manifest.deltas[len(manifest.deltas) - lag :]
            fetched = FetchedWeights(
                manifest, [(self.fetch_blob(delta.blob), delta.codec) for delta in deltas]
            )
        else:
            fetched = FetchedWeights(manifest, [], self._fetch_snapshot(manifest))
        self.iteration = manifest.iteration
        return fetched

    def apply_weights(self, fetched: FetchedWeights) -> bool:
        """Return False if it took a snapshot."""
        replica, (manifest, deltas, snapshot) = self.replica, fetched
        if snapshot is None:
            for content, codec in deltas:
                replica.apply_delta(replica.unpack_payload(content, codec), codec)
            if (replica.iteration, replica.compute_digest()) == (manifest.iteration, manifest.digest):
                return True
            snapshot = self._fetch_snapshot(manifest)
        replica.load_snapshot(snapshot, manifest.iteration)
        return False

    def fetch_blob(self, source: BlobUrl) -> bytes:
        started_at = time.perf_counter()
        content = download_blob(source)
        self._estimator.record_download(source.size, time.perf_counter() - started_at)
        self.downloaded_bytes += source.size
        return content

    def _fetch_snapshot(self, manifest: WeightsManifest) -> bytes:
        try:
            if manifest.snapshot is None:
                raise UnitAbortedError("the worker needs a snapshot of the weights")
            return self.fetch_blob(manifest.snapshot)
        except Exception:
            self.iteration = None
            raise
