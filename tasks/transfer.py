"""Uploading to and downloading from the object store through presigned URLs, which need no credentials."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

from gradchord.config.errors import CorruptObjectError, ServiceUnavailableError
from gradchord.config.settings import get_host_port, is_loopback
from gradchord.tasks.gateway import STORE_PATH, GatewayClient, get_gateway
from gradchord.tasks.messages import BlobInfo, BlobUrl
from gradchord.tasks.sockets import HTTP_SOCKET_OPTIONS

SMALL_OBJECT_BYTES = 2**17

TIMEOUT = urllib3.Timeout(connect=20, read=60)
RETRIES = urllib3.Retry(
    3, backoff_factor=0.2, status_forcelist=(429, 500, 502, 503, 504), redirect=False, raise_on_status=False
)
POOL_OPTIONS: dict[str, Any] = {"maxsize": 8, "blocksize": 2**16, "socket_options": HTTP_SOCKET_OPTIONS}

_pool_manager = urllib3.PoolManager(**POOL_OPTIONS)
# urllib3's retry warning contains the URL, including its signature.
logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)


def describe_blob(content: bytes) -> BlobInfo:
    return BlobInfo(size=len(content), sha256=hashlib.sha256(content).hexdigest())


def download_blob(source: BlobUrl) -> bytes:
    # On a keep-alive connection, Garage delays the last packet of a small object by 40 ms.
    is_direct = source.url.startswith("http:") and not _get_gateway_for_url(source.url)
    headers = {"Connection": "close"} if source.size < SMALL_OBJECT_BYTES and is_direct else {}
    with _send_request("GET", source.url, headers=headers) as response:
        content = response.read(source.size + 1)
    if describe_blob(content).sha256 != source.sha256:
        raise CorruptObjectError(f"{_get_object_path(source.url)} does not match its digest")
    return content


def upload_blob(url: str, content: bytes, headers: dict[str, str] | None = None) -> BlobInfo:
    # With a file object the timeout applies to each block; with bytes it would apply to the entire body.
    with _send_request(
        "PUT", url, BytesIO(content), {"Content-Length": str(len(content)), **(headers or {})}
    ) as response:
        response.drain_conn()
    return describe_blob(content)


@contextmanager
def _send_request(
    method: str, url: str, body: BytesIO | None = None, headers: dict[str, str] | None = None
) -> Iterator[urllib3.BaseHTTPResponse]:
    # urllib3's error messages contain the URL and its signature, so they are never propagated.
    gateway = _get_gateway_for_url(url)
    target = STORE_PATH + urllib3.util.parse_url(url).request_uri if gateway else url
    address = gateway.address if gateway else get_host_port(url)
    options: dict[str, Any] = {"timeout": TIMEOUT, "retries": RETRIES, "preload_content": False}
    try:
        client = gateway.pool if gateway else _get_pool_manager(url)
        with client.urlopen(method, target, body=body, headers=headers or {}, **options) as response:
            if response.status == 404:
                raise CorruptObjectError(f"{_get_object_path(url)} is missing")
            if response.status != 200:
                match = re.search(r"<Message>([ -;=-~]{1,200})<", response.read(2000).decode("latin-1"))
                detail = f" ({match[1]})" if match else ""
                raise ServiceUnavailableError(
                    f"S3 at {address} answered a {method} with {response.status}{detail}"
                )
            yield response
    except urllib3.exceptions.HTTPError as error:
        cause = type(getattr(error, "reason", error)).__name__
        raise ServiceUnavailableError(f"cannot reach S3 at {address} ({cause})") from None


def _get_pool_manager(url: str) -> urllib3.PoolManager:
    parts = urllib3.util.parse_url(url)
    proxy = parts.scheme == "https" and not is_loopback(parts.host) and getproxies().get("https")
    return _get_proxy_manager(proxy) if proxy and not proxy_bypass(parts.netloc or "") else _pool_manager


@cache
def _get_proxy_manager(proxy: str) -> urllib3.ProxyManager:
    parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=unquote(parts.auth) if parts.auth else None)
    return urllib3.ProxyManager(parts.url, proxy_headers=headers, **POOL_OPTIONS)


def _get_gateway_for_url(url: str) -> GatewayClient | None:
    """For a member, a loopback URL refers to the coordinator's machine."""
    return get_gateway() if is_loopback(urllib3.util.parse_url(url).host) else None


def _get_object_path(url: str) -> str:
    return urllib3.util.parse_url(url).path or "the object"
