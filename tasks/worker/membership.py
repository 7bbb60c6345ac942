"""Background threads of a member's worker: recovering from address changes, and logging the credit."""

import logging
import threading
import time
from contextlib import suppress
from datetime import timedelta

import psutil

from gradchord.config.errors import GradchordError
from gradchord.tasks.gateway import GatewayClient
from gradchord.tasks.worker.heartbeat import INTERVAL_SECONDS, HeartbeatSender

REPORT_SECONDS = 60
STALE_HEARTBEAT_SECONDS = 2 * INTERVAL_SECONDS

log = logging.getLogger("gradchord")


def monitor_connection(gateway: GatewayClient, heartbeat_sender: HeartbeatSender) -> None:
    """While heartbeats fail, detect an address change at either end without waiting for TCP timeouts."""

    def run_monitor() -> None:
        while True:
            time.sleep(INTERVAL_SECONDS)
            is_stale = time.monotonic() > heartbeat_sender.last_sent_at + STALE_HEARTBEAT_SECONDS
            # A lost local address returns after a Wi-Fi outage, so require that a new connection succeeds.
            if is_stale and not gateway.rediscover_address() and gateway.is_reachable():
                gateway.sockets.shutdown_all(excluded_addresses=_get_local_addresses())

    threading.Thread(target=run_monitor, name="connection-monitor", daemon=True).start()


def _get_local_addresses() -> set[str]:
    """Return this machine's addresses, without the zone ID of link-local ones."""
    return {
        entry.address.partition("%")[0] for entries in psutil.net_if_addrs().values() for entry in entries
    }


class CreditReporter:
    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway
        self._last_message = ""

    def start(self) -> None:
        def run_reporter() -> None:
            while True:
                self.log_credit()
                time.sleep(REPORT_SECONDS)

        threading.Thread(target=run_reporter, name="credit", daemon=True).start()

    def log_credit(self) -> None:
        with suppress(GradchordError):
            session = self._gateway.fetch_session()
            duration = timedelta(seconds=round(session.compute_seconds))
            message = (
                f"Credit of {session.name}: {session.units:,} units, {session.samples:,} samples, "
                f"{duration} of computing."
            )
            if message != self._last_message:
                log.info("%s", message)
            self._last_message = message
