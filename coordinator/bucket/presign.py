"""Presigning URLs. boto3's `generate_presigned_url` is slower: it resolves the endpoint on every call."""

from typing import TYPE_CHECKING
from urllib.parse import quote

from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials, ReadOnlyCredentials

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class UrlSigner:
    def __init__(self, client: S3Client, bucket: str, credentials: Credentials) -> None:
        template_url = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "x"})
        self._base_url = template_url.partition("?")[0].removesuffix("x")
        self._region = client.meta.region_name
        self._credentials = credentials

    def get_credentials(self) -> ReadOnlyCredentials:
        """Temporary credentials are refreshed before they expire."""
        return self._credentials.get_frozen_credentials()

    def sign_url(self, method: str, key: str, headers: dict[str, str] | None, lifetime_seconds: int) -> str:
        """The object store rejects a request to the URL that lacks `headers`."""
        request = AWSRequest(method, self._base_url + quote(key), headers)
        S3SigV4QueryAuth(self.get_credentials(), "s3", self._region, lifetime_seconds).add_auth(request)
        return str(request.url)
