"""A presigned URL expires with the temporary credentials that signed it."""

import boto3
from botocore.credentials import Credentials

from gradchord.config.settings import Settings
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.tasks.transfer import describe_blob


def test_download_url_is_signed_again_after_credential_renewal(monkeypatch, tmp_path):
    credentials = Credentials("FIRSTKEY", "secret", "token")
    monkeypatch.setattr(boto3.Session, "get_credentials", lambda _: credentials)
    settings = Settings.model_construct(
        home=tmp_path,
        s3_bucket="bucket",
        s3_endpoint_url="http://127.0.0.1:1",
        s3_access_key_id="unused",
        s3_secret_access_key="unused",
    )
    store = ObjectStore(settings)  # signing needs no server
    assert "FIRSTKEY" in store.presign_download("shard", describe_blob(b"")).url
    credentials.access_key = "SECONDKEY"
    assert "SECONDKEY" in store.presign_download("shard", describe_blob(b"")).url
