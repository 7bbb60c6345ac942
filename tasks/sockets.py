"""Detecting and closing dead connections, which takes 15 minutes with the system's defaults."""

import socket
import threading
from collections.abc import Container
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from urllib3.connection import HTTPConnection, HTTPSConnection

TIMEOUT_SECONDS = 10
"""The response timeout for Redis and the gateway."""
DEAD_CONNECTION_SECONDS = 20
"""The timeout for TCP acknowledgements. Bufferbloat or a Wi-Fi outage can delay them by several seconds."""

_PROBE_SECONDS = 4
_KEEPALIVE_BY_NAME = {
    "TCP_KEEPIDLE": _PROBE_SECONDS,
    "TCP_KEEPALIVE": _PROBE_SECONDS,  # its name on macOS
    "TCP_KEEPINTVL": _PROBE_SECONDS,
    "TCP_KEEPCNT": DEAD_CONNECTION_SECONDS // _PROBE_SECONDS - 1,
    "TCP_USER_TIMEOUT": DEAD_CONNECTION_SECONDS * 1000,  # no probes are sent while data is unacknowledged
}
_KEEPALIVE_OPTIONS: dict[int, int] = {
    getattr(socket, name): value for name, value in _KEEPALIVE_BY_NAME.items() if hasattr(socket, name)
}
REDIS_SOCKET_OPTIONS: dict[str, Any] = {
    "socket_timeout": TIMEOUT_SECONDS,
    "socket_connect_timeout": TIMEOUT_SECONDS,
    "socket_keepalive": True,
    "socket_keepalive_options": _KEEPALIVE_OPTIONS,
}
HTTP_SOCKET_OPTIONS = [
    *HTTPConnection.default_socket_options,
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, option, value) for option, value in _KEEPALIVE_OPTIONS.items()),
]


class SocketTracker:
    """Tracks the sockets connected to one server, so that any thread can shut them down."""

    def __init__(self) -> None:
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.Lock()

    def track_socket(self, sock: socket.socket) -> None:
        with self._lock:
            self._sockets.add(sock)

    def shutdown_all(self, excluded_addresses: Container[str] = ()) -> None:
        """Shut down each socket whose local address is not excluded, which wakes its blocked threads."""
        with self._lock:
            for sock in self._sockets:
                with suppress(OSError):
                    if sock.getsockname()[0] not in excluded_addresses:
                        # SSLSocket.shutdown disables TLS first, while another thread may be sending.
                        socket.socket.shutdown(sock, socket.SHUT_RDWR)


class TrackedConnection(HTTPSConnection):
    def __init__(self, tracker: SocketTracker, **options: Any) -> None:
        super().__init__(socket_options=HTTP_SOCKET_OPTIONS, **options)
        self._tracker = tracker

    def connect(self) -> None:
        super().connect()
        self._tracker.track_socket(self.sock)
