"""A job's immutable inputs: its dataset, code and frozen parameters."""

from functools import cached_property
from typing import Literal

from gradchord.coordinator.bucket.datasets import DatasetManifest
from gradchord.coordinator.bucket.manifests import Manifest
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.domain.records import Job
from gradchord.models.code_bundle import CodeBundle
from gradchord.tasks.messages import BlobInfo, BlobUrl
from gradchord.tasks.transfer import describe_blob

ASSET_MANIFEST_PREFIX = "assets/jobs/"
ASSET_PREFIX = "assets/contents/"
"""Assets are keyed by digest, so that a sweep's trials share one copy of a large frozen network."""

AssetName = Literal["code", "frozen"]


class AssetManifest(Manifest):
    FORMAT = 1
    DESCRIPTION = "The manifest of the job's code and frozen parameters"

    dataset: str
    objects: dict[AssetName, BlobInfo]


class JobAssets:
    def __init__(self, job: Job, store: ObjectStore) -> None:
        self._store, self._dataset_fingerprint = store, job.dataset
        self._objects = AssetManifest.load(store, _get_manifest_prefix(job)).objects
        self.code = CodeBundle.model_validate_json(content) if (content := self.read("code")) else None

    @cached_property
    def data(self) -> DatasetManifest:
        return DatasetManifest.load_complete(self._store, self._dataset_fingerprint)

    def read(self, name: AssetName) -> bytes | None:
        blob_info = self._objects.get(name)
        return self._store.get(ASSET_PREFIX + blob_info.sha256, blob_info) if blob_info else None

    def get_url(self, name: AssetName) -> BlobUrl | None:
        blob_info = self._objects.get(name)
        return self._store.presign_download(ASSET_PREFIX + blob_info.sha256, blob_info) if blob_info else None


def save_assets(job: Job, store: ObjectStore, contents: dict[AssetName, bytes | None]) -> None:
    objects = {
        name: store.put(ASSET_PREFIX + describe_blob(content).sha256, content)
        for name, content in contents.items()
        if content
    }
    AssetManifest(format=AssetManifest.FORMAT, dataset=job.dataset, objects=objects).save(
        store, _get_manifest_prefix(job)
    )


def _get_manifest_prefix(job: Job) -> str:
    return f"{ASSET_MANIFEST_PREFIX}{job.id}/"
