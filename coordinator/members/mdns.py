"""Advertising the gateway by mDNS, at the machine's current addresses."""

import socket
from contextlib import suppress

import psutil
from zeroconf import IPVersion, ServiceInfo, Zeroconf

from gradchord.config.settings import is_loopback
from gradchord.tasks.discovery import SERVICE_TYPE, get_service_name


def list_local_addresses() -> list[str]:
    """Return IPv4 addresses in system order, which lists physical interfaces before containers and VPNs."""
    active_interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    candidates = [
        address
        for name, addresses in psutil.net_if_addrs().items()
        if name in active_interfaces
        for address in addresses
    ]
    return [
        entry.address
        for entry in candidates
        if entry.family == socket.AF_INET and not is_loopback(entry.address)
    ]


class MdnsAdvertiser:
    def __init__(self, fingerprint: str, port: int) -> None:
        self.addresses: list[str] = []
        self._name = get_service_name(fingerprint)
        self._port = port
        self._zeroconf: Zeroconf | None = None

    def refresh_addresses(self) -> bool:
        """Return whether the addresses changed."""
        if (addresses := list_local_addresses()) == self.addresses:
            return False
        self.close()
        with suppress(OSError, RuntimeError):  # an address disappeared; the next call detects that
            if addresses:
                self._zeroconf = Zeroconf(addresses, ip_version=IPVersion.V4Only)
                host = f"{self._name.partition('.')[0]}.local."
                info = ServiceInfo(
                    SERVICE_TYPE, self._name, self._port, server=host, parsed_addresses=addresses
                )
                self._zeroconf.register_service(info, cooperating_responders=True)  # the name is unique
            self.addresses = addresses
        return True

    def close(self) -> None:
        if zeroconf := self._zeroconf:
            self._zeroconf, self.addresses = None, []
            zeroconf.close()
