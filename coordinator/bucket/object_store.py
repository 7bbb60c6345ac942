"""The S3 client. Only the coordinator has credentials; workers get one presigned URL per object."""

import re
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import batched, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import boto3
from boto3.exceptions import Boto3Error, S3UploadFailedError
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from gradchord.config.errors import CorruptObjectError, ServiceUnavailableError
from gradchord.config.files import sync_path
from gradchord.config.settings import Settings, get_host_port
from gradchord.coordinator.bucket.presign import UrlSigner
from gradchord.tasks.messages import BlobInfo, BlobUrl
from gradchord.tasks.transfer import download_blob, upload_blob

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

Area = Literal["uploads", "log", "weights", "checkpoints"]

URL_LIFETIME_SECONDS = 24 * 3600
URL_REUSE_SECONDS = 600
PAGE_SIZE = 1000  # the most keys that S3 lists or deletes in one request
MAX_CONCURRENT_DELETES = 8
PROBE_TIMEOUT_SECONDS = 5


def build_job_key(job_id: str, area: Area, iteration: int, name: str = "") -> str:
    """Keys sort by iteration, so that old ones can be found without listing the rest."""
    return f"jobs/{job_id}/{area}/{iteration:09}/{name}"


class ObjectStore:
    def __init__(self, settings: Settings) -> None:
        config = settings.get_s3_config()
        self._config = config
        self._bucket_name = config.name
        self._supports_batch_delete = True
        self._address = get_host_port(config.endpoint_url) if config.endpoint_url else "AWS"
        with self._translate_errors():
            session = boto3.Session(config.access_key_id, config.secret_access_key, region_name=config.region)
            if not (credentials := session.get_credentials()):
                raise NoCredentialsError
            self._session, self._client = session, _create_client(session, config.endpoint_url)
            self._internal_signer = self._public_signer = UrlSigner(self._client, config.name, credentials)
            # The signature covers the host, so workers' URLs are signed for the address that they use.
            if config.public_url:
                self._public_signer = UrlSigner(
                    _create_client(session, config.public_url), config.name, credentials
                )
        self._get_cached_url = lru_cache(4096)(
            lambda key, _period, _credentials: self._sign_url(self._public_signer, "GET", key)
        )

    def check_connection(self) -> None:
        with self._translate_errors():
            self._client.list_objects_v2(
                Bucket=self._bucket_name, MaxKeys=1
            )  # unlike HEAD, returns an error message

    def probe_connection(self) -> None:
        """Like `check_connection`, but with one attempt and a short timeout."""
        with self._translate_errors():
            self._probe_client.list_objects_v2(Bucket=self._bucket_name, MaxKeys=1)

    @cached_property
    def _probe_client(self) -> S3Client:
        return _create_client(
            self._session, self._config.endpoint_url, PROBE_TIMEOUT_SECONDS, attempt_count=1
        )

    def presign_download(self, key: str, blob_info: BlobInfo) -> BlobUrl:
        # A URL expires with its credentials, so they are part of the cache key.
        with self._translate_errors():
            credentials = self._public_signer.get_credentials()
        url = self._get_cached_url(key, time.time() // URL_REUSE_SECONDS, credentials)
        return BlobUrl(url=url, size=blob_info.size, sha256=blob_info.sha256)

    def presign_upload(self, key: str, size: int | None, lifetime_seconds: int = URL_LIFETIME_SECONDS) -> str:
        return self._sign_url(
            self._public_signer, "PUT", key, {"Content-Length": str(size)} if size else None, lifetime_seconds
        )

    def put(self, key: str, content: bytes) -> BlobInfo:
        return upload_blob(self._sign_url(self._internal_signer, "PUT", key), content)

    def get(self, key: str, blob_info: BlobInfo) -> bytes:
        url = self._sign_url(self._internal_signer, "GET", key)
        return download_blob(BlobUrl(url=url, size=blob_info.size, sha256=blob_info.sha256))

    def get_manifest(self, key: str) -> bytes:
        """Manifests are the only objects whose digest is not known in advance."""
        with self._translate_errors(key):
            return self._client.get_object(Bucket=self._bucket_name, Key=key)["Body"].read()

    def put_file(self, key: str, path: Path) -> None:
        with self._translate_errors():
            self._client.upload_file(str(path), self._bucket_name, key)

    def get_file(self, key: str, path: Path) -> None:
        with self._translate_errors(key):
            self._client.download_file(self._bucket_name, key, str(path))

    def copy_object(self, source: str, target: str) -> None:
        """S3 may respond 200 to a copy that then fails, so read `target` before relying on it."""
        headers = {"x-amz-copy-source": f"{self._bucket_name}/{source}"}
        upload_blob(self._sign_url(self._internal_signer, "PUT", target, headers), b"", headers)

    def flush(self) -> None:
        """Make the stored objects durable against power loss. Call it before anything references them."""
        if self._config.index_path:
            with suppress(FileNotFoundError):
                sync_path(self._config.index_path)

    def contains_all(self, prefix: str, digests: Iterable[str]) -> bool:
        """Each page starts at the next unconfirmed key, so there is at most one request per digest."""
        remaining_keys = sorted(prefix + digest for digest in digests)
        while remaining_keys:
            with self._translate_errors():
                response = self._client.list_objects_v2(
                    Bucket=self._bucket_name,
                    Prefix=prefix,
                    StartAfter=remaining_keys[0][:-1],
                    MaxKeys=PAGE_SIZE,
                )
            page = [entry["Key"] for entry in response.get("Contents", ())]
            covered_count = bisect_right(remaining_keys, page[-1]) if page else 0
            if not covered_count or not set(page).issuperset(remaining_keys[:covered_count]):
                return False
            del remaining_keys[:covered_count]
        return True

    def list_modified(self, prefix: str) -> Iterator[tuple[str, datetime]]:
        """Yield each key with its modification time."""
        with self._translate_errors():
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket_name, Prefix=prefix
            ):
                yield from ((entry["Key"], entry["LastModified"]) for entry in page.get("Contents", ()))

    def list_keys(self, prefix: str) -> Iterator[str]:
        return (key for key, _ in self.list_modified(prefix))

    def list_job_keys(self, job_id: str, area: Area, before: int | None = None) -> Iterator[str]:
        keys = self.list_keys(f"jobs/{job_id}/{area}/")
        return keys if before is None else takewhile(build_job_key(job_id, area, before).__gt__, keys)

    def delete_objects(self, keys: Iterable[str]) -> None:
        for batch in batched(keys, PAGE_SIZE, strict=False):
            with ThreadPoolExecutor(MAX_CONCURRENT_DELETES, thread_name_prefix="delete") as executor:
                list(executor.map(self._delete_object, self._delete_batch(batch)))

    def _delete_batch(self, keys: Sequence[str]) -> Sequence[str]:
        """Return the keys that were not deleted."""
        if self._supports_batch_delete:
            with self._translate_errors():
                try:
                    response = self._client.delete_objects(
                        Bucket=self._bucket_name,
                        Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True},
                    )
                    return [error["Key"] for error in response.get("Errors", ())]
                except ClientError:
                    # Some stores lack DeleteObjects, or reject the CRC32 checksum that boto3 adds to it.
                    self._supports_batch_delete = False
        return keys

    def _delete_object(self, key: str) -> None:
        # Some stores respond 404 if the object is already deleted.
        with suppress(CorruptObjectError), self._translate_errors(key):
            self._client.delete_object(Bucket=self._bucket_name, Key=key)

    def _sign_url(
        self,
        signer: UrlSigner,
        method: str,
        key: str,
        headers: dict[str, str] | None = None,
        lifetime_seconds: int = URL_LIFETIME_SECONDS,
    ) -> str:
        with self._translate_errors():
            return signer.sign_url(method, key, headers, lifetime_seconds)

    @contextmanager
    def _translate_errors(self, key: str | None = None) -> Iterator[None]:
        location = f"bucket '{self._bucket_name}' of S3 at {self._address}"
        try:
            yield
        except (ClientError, BotoCoreError, Boto3Error) as error:
            cause = error.__context__ if isinstance(error, S3UploadFailedError) else error
            if isinstance(cause, ClientError):
                code, message = (cause.response["Error"].get(part) for part in ("Code", "Message"))
                if key and code in ("NoSuchKey", "404"):
                    raise CorruptObjectError(f"{key} is missing") from None
                raise ServiceUnavailableError(f"cannot use {location} ({code}: {message})") from None
            redacted_message = re.sub(r':? "?https?://\S+', "", " ".join(str(error).split()))
            raise ServiceUnavailableError(f"cannot use {location} ({redacted_message})") from None


def _create_client(
    session: boto3.Session, endpoint_url: str | None, read_timeout: int = 60, attempt_count: int = 3
) -> S3Client:
    return session.client(
        "s3",
        session.region_name or "us-east-1",  # boto3's default region is not valid for presigning
        endpoint_url=endpoint_url,
        config=Config(
            signature_version="s3v4",
            s3={"addressing_style": "path" if endpoint_url else "virtual"},
            # boto3's default checksums break R2, Google Cloud Storage and older servers.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            retries={"mode": "standard", "total_max_attempts": attempt_count},
            connect_timeout=5,
            read_timeout=read_timeout,
            max_pool_connections=16,
        ),
    )
