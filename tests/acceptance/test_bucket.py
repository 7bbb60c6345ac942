"""Presigned URLs, checkpoints, dataset imports and garbage collection, on a real S3 server."""

import shutil
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from botocore.stub import Stubber
from PIL import Image
from safetensors.torch import save
from torch import tensor

from gradchord.config.errors import CorruptObjectError, ServiceUnavailableError, UserError
from gradchord.config.job import JobSpec
from gradchord.coordinator.bucket import limits
from gradchord.coordinator.bucket.assets import JobAssets, save_assets
from gradchord.coordinator.bucket.checkpoints import CheckpointManifest, CheckpointStore, get_model_key
from gradchord.coordinator.bucket.datasets import DatasetManifest
from gradchord.coordinator.bucket.garbage_collection import LAST_COLLECTION_KEY, GarbageCollector
from gradchord.coordinator.bucket.importer import import_dataset
from gradchord.coordinator.bucket.object_store import ObjectStore, build_job_key
from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.jobs.preparation import validate_job
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.job_queue import JobQueue
from gradchord.models.data.loading import open_dataset
from gradchord.models.dcgan import Dcgan
from gradchord.tasks.transfer import describe_blob, upload_blob
from tests.stored.fixtures import FORMAT_FIXTURES, restore_fixture


def test_presigned_upload_allows_one_key_and_size(local_cluster):
    url = local_cluster.store.presign_upload("presigned/allowed", 4)
    for rejected_url, content in (url, b"12345"), (url.replace("/allowed", "/other"), b"1234"):
        with pytest.raises(ServiceUnavailableError, match="403"):
            upload_blob(rejected_url, content)
    assert local_cluster.store.get("presigned/allowed", upload_blob(url, b"1234")) == b"1234"


def test_objects_are_retained_from_second_newest_checkpoint(local_cluster, tmp_path):
    store, job_id = local_cluster.store, "retention"
    checkpoints = CheckpointStore(job_id, store, tmp_path)
    for iteration in range(81):
        for area in "log", "uploads", "weights":
            store.put(build_job_key(job_id, area, iteration, "x"), b"x")
        if iteration % 20 == 0:
            checkpoints.save(iteration, {"weights": tensor([iteration])}).result()

    def get_oldest_iteration(area):
        return int(next(store.list_job_keys(job_id, area)).split("/")[-2])

    expected_iterations = {"checkpoints": 60, "log": 60, "uploads": 64, "weights": 16}
    assert {area: get_oldest_iteration(area) for area in expected_iterations} == expected_iterations
    store.put(build_job_key(job_id, "checkpoints", 90, "state.safetensors"), save({"weights": tensor([90])}))
    assert checkpoints.load() == (80, {"weights": tensor([80])})  # iteration 90 has no manifest

    newer_manifest = CheckpointManifest(format=CheckpointManifest.FORMAT + 1, state=describe_blob(b""))
    newer_manifest.save(store, build_job_key(job_id, "checkpoints", 90))
    with pytest.raises(UserError, match="newer gradchord"):
        checkpoints.load()
    checkpoints.delete_job_objects()
    assert list(store.list_keys(f"jobs/{job_id}/")) == []


def test_import_is_cached_by_content(local_cluster, tmp_path):
    def import_directory(directory):
        """Return the fingerprint, and whether any image was decoded."""
        progress_reports = []
        dataset = open_dataset(JobSpec.parse({"dataset": str(directory)}), Dcgan, tmp_path)
        manifest = import_dataset(
            dataset, local_cluster.store, lambda *report: progress_reports.append(report)
        )
        return manifest.fingerprint, bool(progress_reports)

    (original_directory := tmp_path / "original").mkdir()
    for gray_level in range(3):
        Image.new("L", (8, 8), gray_level).save(original_directory / f"{gray_level}.bmp")
    fingerprint, was_decoded = import_directory(original_directory)
    assert was_decoded
    assert import_directory(original_directory) == (fingerprint, False)
    assert import_directory(shutil.copytree(original_directory, tmp_path / "copy")) == (fingerprint, False)
    Image.new("L", (8, 8), 9).save(original_directory / "0.bmp")
    assert import_directory(original_directory)[0] != fingerprint


def import_images(store, directory, valid_names, corrupt_names=()):
    for gray_level, name in enumerate([*valid_names, *corrupt_names]):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), gray_level).save(directory / name, "PNG")
    for name in corrupt_names:
        (directory / name).write_bytes(b"not an image")
    dataset = open_dataset(JobSpec.parse({"dataset": str(directory)}), Dcgan, directory)
    return import_dataset(dataset, store, lambda *_: None)


@pytest.mark.parametrize(
    ("valid_names", "corrupt_names", "message"),
    [
        ("a.png b.png", "c.heic d.heic e.heic", "3 of its 5 images cannot be read, .*c.heic"),
        ("cat/a.png cat/b.png dog/c.png", "owl/d.heic", "of the class 'owl' can be read, .*d.heic"),
        ("train/a.png train/b.png", "val/c.png", "none of its held-out images"),
    ],
    ids=["majority", "class", "held-out-split"],
)
def test_import_rejects_too_many_unreadable_images(
    local_cluster, tmp_path, valid_names, corrupt_names, message
):
    with pytest.raises(UserError, match=message):
        import_images(local_cluster.store, tmp_path, valid_names.split(), corrupt_names.split())


def test_import_reports_unsupported_file_types(local_cluster, tmp_path, caplog):
    unreadable_names = ["owl/a.svg", "owl/b.SVG", "cat/notes.txt", "dog/c.png", "dog/d.png"]
    manifest = import_images(local_cluster.store, tmp_path, ["cat/a.png", "dog/b.png"], unreadable_names)
    assert (manifest.size, len(manifest.skipped_files)) == (2, 2)
    assert "3 in total: 2 .svg, 1 .txt. No image was imported from owl." in caplog.text


def test_garbage_collection_keeps_only_recent_or_referenced_objects(local_cluster, tmp_path):
    with (
        restore_fixture(local_cluster, FORMAT_FIXTURES[-1]) as (restored_cluster, expected),
        closing(Database(restored_cluster.settings.get_database_url())) as database,
    ):
        store = restored_cluster.store
        paused_job, ended_job = (
            Job(expected[key], JobSpec(), "", Path()) for key in ("interrupted", "finished")
        )
        [(fingerprint,)] = restored_cluster.execute_sql("SELECT DISTINCT dataset FROM jobs")
        unused_dataset = import_images(store, tmp_path, [f"{index}.png" for index in range(7)])
        save_assets(replace(paused_job, dataset=fingerprint), store, {"frozen": b"referenced"})
        save_assets(
            replace(ended_job, dataset=unused_dataset.fingerprint), store, {"frozen": b"unreferenced"}
        )
        store.put(build_job_key(ended_job.id, "uploads", 3, "late"), b"late")
        store.delete_objects([LAST_COLLECTION_KEY])
        collector = GarbageCollector(store, JobQueue(database).filter_ended_jobs)
        initial_keys = set(store.list_keys(""))

        with collector.suspend_collection():
            collector.collect_if_due()
        assert set(store.list_keys("")) == initial_keys
        collector.collect_if_due()
        assert set(store.list_keys("")) == initial_keys | {LAST_COLLECTION_KEY}

        collector.collect_garbage(before=datetime.now(UTC) + timedelta(minutes=1))
        deleted_keys = initial_keys - set(store.list_keys(""))
        assert not [key for key in deleted_keys if paused_job.id in key]
        assert [key for key in store.list_keys("") if ended_job.id in key] == [get_model_key(ended_job.id)]
        assert f"assets/contents/{describe_blob(b'unreferenced').sha256}" in deleted_keys
        assert f"shards/{unused_dataset.train[0].sha256}" in deleted_keys
        assert JobAssets(paused_job, store).read("frozen") == b"referenced"
        assert DatasetManifest.load_complete(store, fingerprint).size == 128
        with pytest.raises(CorruptObjectError):
            DatasetManifest.load_complete(store, unused_dataset.fingerprint)


def redirect_to_missing_bucket(params, **_):
    params["Bucket"] = "no-such-bucket"


def drop_last_key(params, **_):
    params["Delete"]["Objects"].pop()


@pytest.mark.parametrize("modify_request", [redirect_to_missing_bucket, drop_last_key])
def test_failed_batch_delete_falls_back_to_single_deletes(local_cluster, modify_request):
    def add_error_to_response(parsed, **_):
        parsed["Errors"] = [{"Key": "deletion/b", "Code": "InternalError"}]

    store = ObjectStore(local_cluster.settings)
    store._client.meta.events.register("provide-client-params.s3.DeleteObjects", modify_request)
    store._client.meta.events.register("after-call.s3.DeleteObjects", add_error_to_response)
    for name in "ab":
        store.put(f"deletion/{name}", b"x")
    store.delete_objects(["deletion/missing key", "deletion/a", "deletion/b"])
    assert list(store.list_keys("deletion/")) == []


def test_checkpoint_is_saved_when_cleanup_fails(local_cluster, tmp_path, caplog):
    store = ObjectStore(local_cluster.settings)
    for operation in "DeleteObjects", "DeleteObject":
        store._client.meta.events.register(
            f"provide-client-params.s3.{operation}", redirect_to_missing_bucket
        )
    checkpoints = CheckpointStore("failed-cleanup", store, tmp_path)
    for iteration in range(3):
        checkpoints.save(iteration, {"weights": tensor([iteration])}).result()
    assert checkpoints.load()[0] == 2
    assert "Could not delete obsolete objects" in caplog.text and "NoSuchBucket" in caplog.text
    assert "not saved" not in caplog.text


def test_upload_error_includes_server_message(local_cluster, tmp_path):
    (tmp_path / "state").write_bytes(b"x")
    store = ObjectStore(local_cluster.settings)
    with Stubber(store._client) as stubber:
        stubber.add_client_error("put_object", "QuotaExceeded", "The bucket is full")
        with pytest.raises(ServiceUnavailableError, match="QuotaExceeded: The bucket is full"):
            store.put_file("state", tmp_path / "state")


def test_validation_rejects_model_above_object_size_limit(local_cluster, monkeypatch):
    settings = local_cluster.settings.model_copy(update={"s3_bucket": "hosted"})  # never contacted

    def validate_spec(**overrides):
        spec = JobSpec.parse({"model": {"name": "mlp", "width": 8}, "dataset": "synthetic", **overrides})
        validate_job(Job("large", spec, "", Path()), settings)

    monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 10_000)  # the model has 2,218 parameters
    validate_spec()
    with pytest.raises(UserError, match="optimizer's two moments"):
        validate_spec(resources={"workers": 1})
    with pytest.raises(UserError, match=r"trained weights take .* in one upload"):
        validate_spec(model="mlp")


@pytest.mark.parametrize(("aws_region", "expected_region"), [("eu-west-3", "eu-west-3"), (None, "us-east-1")])
def test_region_defaults_to_aws_config(local_cluster, monkeypatch, tmp_path, aws_region, expected_region):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "config").write_text(f"[default]\nregion = {aws_region}" if aws_region else "")
    for name in "AWS_DEFAULT_REGION", "AWS_PROFILE":
        monkeypatch.delenv(name, raising=False)
    overrides = {"s3_bucket": "hosted", "s3_access_key_id": "key", "s3_secret_access_key": "secret"}
    store = ObjectStore(local_cluster.settings.model_copy(update=overrides))
    assert f"%2F{expected_region}%2Fs3%2F" in store.presign_upload("x", 1)  # signing sends no request
