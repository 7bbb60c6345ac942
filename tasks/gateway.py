"""The client of the coordinator's gateway: one TLS port with a pinned certificate, for the API, S3 and Redis.

The route and fields of `MemberSession` are stable, as deploy/pi/update.py reads them across versions.
"""

import logging
import socket
from contextlib import closing, suppress
from functools import cache
from typing import Any

import redis
import urllib3
from pydantic import BaseModel, ValidationError

from gradchord.config.errors import ServiceUnavailableError, UserError
from gradchord.config.invite import Invite, format_address
from gradchord.config.settings import Settings
from gradchord.tasks.retry import retry_until_success
from gradchord.tasks.sockets import TIMEOUT_SECONDS, SocketTracker, TrackedConnection
lazy from gradchord.tasks.discovery import discover_coordinators

TUNNEL_HOST = "gate.invalid"
"""The placeholder host in a broker URL that selects the tunnel through the gateway."""
STORE_PATH = "/s3"
CONNECT_TIMEOUT_SECONDS = 3
RETRY_SECONDS = 1

log = logging.getLogger("gradchord")


class MemberSession(BaseModel):
    """The coordinator's version, and the member's identity, broker URL and credit."""

    version: str
    protocol: int
    handle: str
    name: str
    broker_url: str
    quarantine: str | None
    """The reason for the member's quarantine, if any."""
    units: int
    samples: int
    compute_seconds: float


class InviteRejectedError(UserError):
    """The coordinator does not accept the invite. Retrying cannot succeed."""


class GatewayClient:
    def __init__(self, invite: Invite) -> None:
        self.invite = invite
        self.sockets = SocketTracker()
        self.pool = self._create_pool(invite.host, invite.port)

    @property
    def address(self) -> str:
        return format_address(self.pool.host, self.pool.port or 0)

    def send_request(self, method: str, path: str, body: object = None) -> urllib3.BaseHTTPResponse:
        headers = {"Authorization": f"Bearer {self.invite.secret}"}
        timeout = urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=TIMEOUT_SECONDS)
        retries = urllib3.Retry(1, connect=0, other=0, redirect=False)  # for a connection closed while idle
        try:
            return self.pool.request(
                method, path, json=body, headers=headers, timeout=timeout, retries=retries
            )
        except urllib3.exceptions.HTTPError as error:
            raise ServiceUnavailableError(self._describe_error(getattr(error, "reason", error))) from None

    def fetch_session(self) -> MemberSession:
        response = self.send_request("GET", "/api/welcome")
        if response.status == 401:
            raise InviteRejectedError(
                f"The coordinator at {self.address} does not accept this invite: it was revoked, replaced or "
                "mistyped. Ask its owner for a new one; or, on its network, run `gradchord join --anew`."
            )
        try:
            return MemberSession.model_validate_json(response.data)
        except ValidationError:
            raise ServiceUnavailableError(
                f"the coordinator at {self.address} is not ready ({response.status})"
            ) from None

    def wait_for_session(self) -> MemberSession:
        last_message = ""

        def handle_error(error: ServiceUnavailableError) -> float:
            nonlocal last_message
            if self.rediscover_address():
                return 0
            if str(error) != last_message:
                log.warning("Waiting, as %s.", last_message := str(error))
            return RETRY_SECONDS

        return retry_until_success(self.fetch_session, ServiceUnavailableError, handle_error)

    def is_reachable(self) -> bool:
        """Return whether a new connection succeeds."""
        with (
            suppress(OSError, urllib3.exceptions.HTTPError),
            closing(self._create_connection(CONNECT_TIMEOUT_SECONDS)) as connection,
        ):
            connection.connect()
            return True
        return False

    def rediscover_address(self) -> bool:
        """Switch to the coordinator's new address, if any. Certificate pinning makes every address safe."""
        if not self.invite.lan:
            return False
        for host, port, fingerprint in discover_coordinators(self.invite.fingerprint):
            is_new_address = (host, port) != (self.pool.host, self.pool.port)
            # It may have several addresses, and switching from a working one would abort a transfer.
            if fingerprint == self.invite.fingerprint and is_new_address and not self.is_reachable():
                old_pool, self.pool = self.pool, self._create_pool(host, port)
                old_pool.close()  # otherwise an aborted request would retry the old address
                self.sockets.shutdown_all()
                log.warning("The coordinator is now at %s.", self.address)
                return True
        return False

    def open_tunnel(self) -> socket.socket:
        """Open a connection to Redis with HTTP CONNECT."""
        connection = self._create_connection(TIMEOUT_SECONDS)
        try:
            connection.connect()
            tunnel: socket.socket = connection.sock
            tunnel.sendall(b"CONNECT redis:6379 HTTP/1.1\r\nHost: redis:6379\r\n\r\n")
            with tunnel.makefile("rb") as response:  # Redis never sends first, so no data follows the headers
                status = response.readline(200)
                while response.readline(1000).strip():
                    pass
            if b" 200 " not in status:
                raise ConnectionError(f"the gateway responded with status {status[9:12]!r}")
            return tunnel
        except (OSError, urllib3.exceptions.HTTPError) as error:
            connection.close()
            raise ConnectionError(self._describe_error(error)) from None

    @property
    def _connection_options(self) -> dict[str, Any]:
        return {
            "tracker": self.sockets,
            "cert_reqs": "CERT_NONE",
            "assert_fingerprint": self.invite.fingerprint,
        }

    def _create_connection(self, timeout: float) -> TrackedConnection:
        pool = self.pool
        return TrackedConnection(host=pool.host, port=pool.port, timeout=timeout, **self._connection_options)

    def _create_pool(self, host: str, port: int) -> urllib3.HTTPSConnectionPool:
        pool = urllib3.HTTPSConnectionPool(host, port, maxsize=8, blocksize=2**16, **self._connection_options)
        pool.ConnectionCls = TrackedConnection
        return pool

    def _describe_error(self, error: Exception) -> str:
        if "Fingerprints did not match" in str(error):
            return (
                f"{self.address} presents another certificate than the one pinned in the invite, "
                "so it is another cluster or this network intercepts TLS"
            )
        cause = getattr(error.__cause__ or error, "strerror", None) or str(error).rpartition(": ")[2][:80]
        return f"the coordinator at {self.address} cannot be reached ({cause})"


class TunneledRedisConnection(redis.Connection):
    def __init__(self, gateway: GatewayClient | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._gateway = gateway or get_gateway()

    def _connect(self) -> socket.socket:
        assert self._gateway
        tunnel = self._gateway.open_tunnel()
        tunnel.settimeout(self.socket_timeout)
        return tunnel


@cache
def get_gateway() -> GatewayClient | None:
    """Return the client for GRADCHORD_INVITE, or None if that is unset."""
    invite = Settings.load().invite
    return GatewayClient(Invite.parse(invite)) if invite else None
