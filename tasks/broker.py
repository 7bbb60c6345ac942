"""How the coordinator and the workers use Redis: Celery's settings, and the names of queues and keys."""

import os
import ssl
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gradchord.tasks.gateway import TUNNEL_HOST, GatewayClient, TunneledRedisConnection
from gradchord.tasks.sockets import REDIS_SOCKET_OPTIONS
lazy from gradchord.tasks import celery_internals

COMPUTE_TASK = "tasks.compute"
SCRIPT_TASK = "tasks.script"
CALLBACK_TASK = "coordinator.aggregate"
CALLBACK_QUEUE = "coordinator"
MEMBER_SEPARATOR = "+"
"""Follows the member's handle at the start of a worker name. Names of other workers cannot contain it."""


def build_celery_settings(url: str) -> dict[str, Any]:
    os.environ.pop("CELERY_RESULT_BACKEND", None)  # set for another project, it would override result_backend
    # By default, kombu does not verify the certificate of a rediss:// server.
    tls_options = (
        {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
        if url.startswith("rediss:")
        else None
    )
    return {
        "broker_url": url,
        "broker_use_ssl": tls_options,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,  # consumers must survive a temporarily full or read-only Redis
        "broker_transport_options": REDIS_SOCKET_OPTIONS | celery_internals.TRANSPORT_OPTIONS,
        "result_backend": f"{celery_internals.RESULT_BACKEND}+{url}",
        "result_expires": 3600,
        "result_backend_transport_options": {"retry_policy": {"max_retries": 2}},
        "redis_backend_use_ssl": tls_options,
        "accept_content": ["json"],
        "worker_concurrency": 1,
        "worker_prefetch_multiplier": 1,
        "worker_enable_prefetch_count_reduction": False,
        "worker_cancel_long_running_tasks_on_connection_loss": False,  # a thread cannot be cancelled
        "worker_send_task_events": True,
    }


def build_member_settings(url: str) -> dict[str, Any]:
    """A member's ACL allows only consuming from its own queues and publishing on its own channels."""
    transport = celery_internals.TUNNEL_TRANSPORT if uses_gateway(url) else celery_internals.MEMBER_TRANSPORT
    return build_celery_settings(url) | {
        "broker_transport": transport,
        "result_backend": None,
        "worker_send_task_events": False,
        "worker_enable_remote_control": False,
    }


def connect_redis(url: str, gateway: GatewayClient | None = None) -> redis.Redis:
    tunnel_options: dict[str, Any] = (
        {"connection_class": TunneledRedisConnection, "gateway": gateway} if uses_gateway(url) else {}
    )
    retry = Retry(NoBackoff(), 1)  # enough to replace a connection that was closed while idle
    return redis.Redis.from_url(url, retry=retry, **REDIS_SOCKET_OPTIONS, **tunnel_options)


def uses_gateway(url: str) -> bool:
    return urlsplit(url).hostname == TUNNEL_HOST


def get_member_handle(worker: str) -> str | None:
    handle, separator, _ = worker.partition(MEMBER_SEPARATOR)
    return handle if separator else None


def get_worker_queue(hardware: str, worker: str) -> str:
    return f"{hardware}.{worker}"


def get_active_unit_key(unit_id: str) -> str:
    """The key exists while the coordinator accepts a result for the unit."""
    return f"gradchord:open:{unit_id}"


def get_heartbeat_channel(url: str, worker: str) -> str:
    return _get_channel(url, f"from:{worker}")


def get_result_channel(url: str, worker: str) -> str:
    """A member cannot write to the chord. It publishes its results here, and the coordinator relays them."""
    return _get_channel(url, f"done:{worker}")


def get_control_channel(url: str, worker: str) -> str:
    """Carries heartbeat requests, notifications and commands. A killed worker unsubscribes immediately."""
    return _get_channel(url, f"to:{worker}")


def get_channel_sender(channel: bytes) -> str:
    """The name is trustworthy, because Redis lets a member publish only under its own handle."""
    return channel.decode(errors="replace").split(":", 3)[3]


def get_database_number(url: str) -> int:
    return int(urlsplit(url).path.strip("/") or 0)


def _get_channel(url: str, name: str) -> str:
    # Channels ignore database numbers, and two clusters may share a Redis.
    return f"gradchord:{get_database_number(url)}:{name}"
