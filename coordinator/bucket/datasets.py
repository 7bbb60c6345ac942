"""A dataset in the bucket: shuffled shards keyed by digest, and a manifest that lists them."""

from collections.abc import Iterator, Sequence
from typing import Self

from gradchord.config.errors import CorruptObjectError
from gradchord.coordinator.bucket.manifests import Manifest
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.models.recipe import Batch, DataInfo
from gradchord.tasks.messages import BlobInfo, BlobUrl
from gradchord.tasks.shards import DATA_FORMAT, unpack_shard

SHARD_PREFIX, DATASET_PREFIX = "shards/", "datasets/"


class DatasetManifest(Manifest):
    FORMAT = DATA_FORMAT
    DESCRIPTION = "The dataset"

    fingerprint: str
    info: DataInfo
    size: int
    shard_size: int
    train: list[BlobInfo]
    held_out: list[BlobInfo]
    skipped_files: list[str]

    @classmethod
    def load_complete(cls, store: ObjectStore, fingerprint: str) -> Self:
        if not (manifest := cls.load(store, _get_manifest_prefix(fingerprint))).is_complete(store):
            raise CorruptObjectError("some of the dataset's shards are missing from the bucket")
        return manifest

    @classmethod
    def find_by_key(cls, store: ObjectStore, key: str) -> Self | None:
        """The manifest's shards may have been deleted; check with `is_complete`."""
        return cls.load_if_valid(store, _get_manifest_prefix(key))

    def save_under_keys(self, store: ObjectStore, keys: Sequence[str]) -> None:
        for key in keys:
            self.find_by_key(store, key)  # raises instead of overwriting a newer format
        for key in keys:
            self.save(store, _get_manifest_prefix(key))

    def is_complete(self, store: ObjectStore) -> bool:
        return store.contains_all(SHARD_PREFIX, (shard.sha256 for shard in self.train + self.held_out))

    def get_shard_url(self, store: ObjectStore, shard_index: int) -> BlobUrl:
        return store.presign_download(SHARD_PREFIX + self.train[shard_index].sha256, self.train[shard_index])

    def iter_evaluation_shards(self, store: ObjectStore) -> Iterator[Batch]:
        return (
            unpack_shard(store.get(SHARD_PREFIX + shard.sha256, shard))
            for shard in self.held_out or self.train
        )


def _get_manifest_prefix(key: str) -> str:
    return f"{DATASET_PREFIX}{key}/"
