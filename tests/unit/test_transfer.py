import socket
import threading
import time
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import urllib3

from gradchord.config.errors import ServiceUnavailableError
from gradchord.tasks import transfer

UPLOAD_BYTES = 40_000_000


@pytest.fixture
def server(monkeypatch):
    """A listening socket. urllib3 also applies the connect timeout to sending, so it is reduced to 2 s."""
    monkeypatch.setattr(transfer, "TIMEOUT", urllib3.Timeout(connect=2, read=60))
    monkeypatch.setattr(transfer, "RETRIES", urllib3.Retry(0))
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def upload_to_server(server):
    return transfer.upload_blob(f"http://127.0.0.1:{server.getsockname()[1]}/x", bytes(UPLOAD_BYTES))


def test_progressing_upload_may_exceed_the_timeout(server):
    received_sizes = []

    def read_slowly():
        with server.accept()[0] as client, client.makefile("rb") as stream:
            while stream.readline().strip():
                pass
            for _ in range(100):
                received_sizes.append(len(stream.read(UPLOAD_BYTES // 100)))
                time.sleep(0.04)
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    threading.Thread(target=read_slowly, daemon=True).start()
    assert upload_to_server(server).size == sum(received_sizes) == UPLOAD_BYTES


@pytest.mark.timeout(15)  # below the default connect timeout, so it fails if the patched TIMEOUT is unused
def test_stalled_upload_times_out(server):
    with pytest.raises(ServiceUnavailableError, match="cannot reach S3"):
        upload_to_server(server)


@pytest.fixture
def proxy_requests(monkeypatch):
    """Start a proxy that rejects every CONNECT, and yield its (target, authorization) records."""
    requests = []

    class RejectingHandler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            requests.append((self.path, self.headers["Proxy-Authorization"]))
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), RejectingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://ada:a%40b@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "direct.invalid")
        yield requests
        server.shutdown()


def test_https_url_uses_the_proxy(proxy_requests, monkeypatch):
    monkeypatch.setattr(transfer, "RETRIES", urllib3.Retry(0))
    with pytest.raises(ServiceUnavailableError, match=r"proxied.invalid \(ProxyError\)"):
        transfer.upload_blob("https://proxied.invalid/x?X-Amz-Signature=secret", b"x")
    assert proxy_requests == [("proxied.invalid:443", f"Basic {b64encode(b'ada:a@b').decode()}")]


@pytest.mark.parametrize(
    "url", ["https://direct.invalid:9000/x", "https://127.0.0.1/x", "http://proxied.invalid/x"]
)
def test_no_proxy_loopback_and_http_urls_bypass_the_proxy(proxy_requests, url):
    assert not isinstance(transfer._get_pool_manager(url), urllib3.ProxyManager)
