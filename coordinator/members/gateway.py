"""Running the gateway for members, and keeping their Redis users and the mDNS advertisement current."""

import logging
import socket
import time
from dataclasses import replace
from urllib.parse import urlsplit

from gradchord.config.embedded_servers import EmbeddedServerConfig
from gradchord.config.errors import UserError
from gradchord.config.invite import format_address
from gradchord.config.settings import Settings, get_host_port, is_loopback
from gradchord.coordinator.broker.rate_limiter import RateLimiter
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.coordinator.members.mdns import MdnsAdvertiser, list_local_addresses
from gradchord.coordinator.members.redis_acl import RedisAclManager, is_tunnelled
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.members import MemberRepository
from gradchord.coordinator.servers import nginx
from gradchord.coordinator.servers.binaries import install_binaries
from gradchord.coordinator.servers.supervisor import ProcessSupervisor
from gradchord.coordinator.workers.registry import WorkerRegistry

FULL_SYNC_SECONDS = 30
"""The interval of full syncs. Commands also edit Redis users, and concurrent edits can leave one stale."""

log = logging.getLogger("gradchord")


class GatewayController:
    def __init__(
        self,
        config: GatewayConfig,
        settings: Settings,
        database: Database,
        registry: WorkerRegistry,
        rate_limiter: RateLimiter,
        processes: ProcessSupervisor,
    ) -> None:
        self._database = database
        self._members = MemberRepository(database)
        self._registry = registry
        self._rate_limiter = rate_limiter
        self._follows_address = not config.host
        self._members_version, self._next_full_sync_at = "", 0.0
        if not (config.host or list_local_addresses()):
            raise UserError("--lan: this machine has no network address.")
        routes, binary_directory = build_routes(settings, config), install_binaries(log.info, nginx.PACKAGES)
        self._acl_manager = None if config.shared_login else RedisAclManager(settings.get_broker_url())
        if self._acl_manager:
            self._acl_manager.check_acl_support()
        host = config.host or list_local_addresses()[0]
        self._config = config = replace(config, host=host).save(database)
        self.sync_redis_users()
        address = _get_bind_address(config), config.port
        pem = config.certificate, config.key
        nginx.start(processes, binary_directory, settings.home / "gate", address, routes, pem)
        self._advertiser = MdnsAdvertiser(config.fingerprint, config.port) if config.lan else None
        self.refresh_advertisement()
        log.info("  Open at:      %s (TCP, with TLS)", format_address(config.host, config.port))
        log.info(
            "  Add a worker: gradchord invite NAME%s",
            ", or `gradchord join` on this network" * config.lan,
        )

    def sync_redis_users(self) -> None:
        for handle in self._rate_limiter.list_blocked_members():
            log.warning("Revoked %s, whose workers flooded the coordinator with messages.", handle)
            self._members.revoke_member(handle, "its workers flooded the coordinator with messages")
            self._rate_limiter.unblock_member(handle)
        # Reading many members is slow, so sync only after a change, or after Redis has lost its users.
        version, acl_manager = self._members.get_version(), self._acl_manager
        is_fresh = version == self._members_version and time.monotonic() < self._next_full_sync_at
        if is_fresh and (not acl_manager or acl_manager.has_users(self._registry.members.values())):
            return
        self._registry.update_members(self._members.get_all().values())
        if acl_manager:
            acl_manager.sync_users(self._registry.members.values())
        self._members_version, self._next_full_sync_at = version, time.monotonic() + FULL_SYNC_SECONDS

    def refresh_advertisement(self) -> None:
        if (
            self._advertiser
            and self._advertiser.refresh_addresses()
            and self._advertiser.addresses
            and self._follows_address
        ):
            self._config = replace(self._config, host=self._advertiser.addresses[0]).save(self._database)

    def close(self) -> None:
        if self._advertiser:
            self._advertiser.close()


def _get_bind_address(config: GatewayConfig) -> str:
    if config.is_local:
        return "127.0.0.1" if config.host == "localhost" else config.host
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def build_routes(settings: Settings, config: GatewayConfig) -> nginx.Routes:
    broker_url, s3_config = urlsplit(settings.get_broker_url()), settings.get_s3_config()
    store_url = urlsplit(s3_config.public_url or s3_config.endpoint_url or "https://aws")
    if (
        not is_tunnelled(settings.get_broker_url())
        and is_loopback(broker_url.hostname)
        and not config.is_local
    ):
        raise UserError(
            f"Members cannot use Redis at {get_host_port(settings.get_broker_url())}: "
            "they connect to a rediss:// broker directly. "
            "Set GRADCHORD_BROKER_URL to an address that they can reach, or to a "
            "redis:// URL, which the gateway tunnels."
        )
    # Members route loopback URLs through the gateway, and request all other URLs directly.
    if (store_url.scheme == "http") != is_loopback(store_url.hostname):
        raise UserError(
            f"Members cannot use S3 at {store_url.scheme}://{store_url.netloc}. "
            "GRADCHORD_S3_PUBLIC_URL should be an https:// address that they can reach, "
            "or else http:// on this machine's loopback."
        )
    return nginx.Routes(
        web=get_host_port(settings.get_web_url()),
        redis=format_address(broker_url.hostname or "", broker_url.port or 6379)
        if is_tunnelled(settings.get_broker_url())
        else None,
        store=store_url.netloc if store_url.scheme == "http" else None,
        throttle_port=EmbeddedServerConfig.load(settings.home).throttle_port,
    )
