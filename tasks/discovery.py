"""Discovering a coordinator on the local network by mDNS, and requesting membership."""

import hashlib
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from zeroconf import IPVersion, ServiceBrowser, Zeroconf

from gradchord.config.errors import GradchordError, ServiceUnavailableError, UserError
from gradchord.config.invite import Invite, derive_approval_code, generate_member_secret, hash_secret
from gradchord.tasks.gateway import CONNECT_TIMEOUT_SECONDS, GatewayClient

SERVICE_TYPE = "_gradchord._tcp.local."
DISCOVERY_SECONDS = 2.0
EXTRA_DISCOVERY_SECONDS = 0.5
"""How long discovery continues after the first coordinator responds."""


class CoordinatorAddress(NamedTuple):
    host: str
    port: int
    fingerprint: str


def get_service_name(fingerprint: str) -> str:
    return f"gradchord-{fingerprint[:16]}.{SERVICE_TYPE}"


def discover_coordinators(fingerprint: str | None = None) -> list[CoordinatorAddress]:
    """Return the coordinators that respond, or only the one advertised with `fingerprint`."""
    names: SimpleQueue[str] = SimpleQueue()
    coordinators: dict[str, CoordinatorAddress] = {}
    # OSError: no network is available. Empty: the deadline has passed.
    with suppress(OSError, RuntimeError, Empty), Zeroconf(ip_version=IPVersion.V4Only) as zeroconf:
        ServiceBrowser(zeroconf, SERVICE_TYPE, [lambda name, **_: names.put(name)])
        deadline = time.monotonic() + DISCOVERY_SECONDS
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            name = names.get(timeout=remaining_seconds)
            if name in coordinators or (fingerprint and name != get_service_name(fingerprint)):
                continue
            if (info := zeroconf.get_service_info(SERVICE_TYPE, name, 1000)) and info.port:
                for host in info.parsed_addresses():  # some of a machine's addresses may be unreachable
                    with suppress(OSError):
                        coordinators[name] = CoordinatorAddress(
                            host, info.port, fetch_fingerprint(host, info.port)
                        )
                        deadline = min(deadline, time.monotonic() + EXTRA_DISCOVERY_SECONDS)
                        break
    return list(coordinators.values())


def fetch_fingerprint(host: str, port: int) -> str:
    certificate = ssl.get_server_certificate((host, port), timeout=CONNECT_TIMEOUT_SECONDS)
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()


def request_membership(
    coordinator: CoordinatorAddress, name: str | None, notify: Callable[[str], None]
) -> Invite:
    """Generate the member's secret locally, and poll until the coordinator's owner approves the request."""
    invite = Invite(generate_member_secret(), *coordinator, lan=True)
    gateway = GatewayClient(invite)
    response = gateway.send_request(
        "POST", "/api/join", {"name": name or socket.gethostname(), "digest": hash_secret(invite.secret)}
    )
    if response.status != 201:
        hint = "Choose another --name." if response.status == 422 else "Ask its owner for an invite."
        raise UserError(
            f"The coordinator at {gateway.address} rejected the join request (HTTP {response.status}). {hint}"
        )
    code = derive_approval_code(invite.fingerprint, invite.secret, response.json()["nonce"])
    notify(f"Asked {gateway.address} to join. On the coordinator's machine, run: gradchord approve {code}")
    while True:
        with suppress(ServiceUnavailableError):
            status = gateway.send_request("GET", "/api/join").status
            if status == 200:
                return invite
            if status == 401:
                raise GradchordError("The join request expired without approval. Run `gradchord join` again.")
        time.sleep(0.5)
