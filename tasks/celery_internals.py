"""All of the worker's use of Celery's and kombu's private or undocumented names. Review it with each upgrade.

The coordinator and Flower also load `ResultBackend`, so this module must not import torch.
"""

import logging
import time
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from celery import Celery
from celery.apps.worker import Worker as CeleryWorker
from celery.backends.redis import RedisBackend
from celery.concurrency import get_implementation
from celery.exceptions import BackendError, CPendingDeprecationWarning
from celery.utils.nodenames import default_nodename
from celery.worker import state
from celery.worker.consumer import Consumer as CeleryConsumer
from kombu.entity import Queue
from kombu.transport import redis as kombu_redis
from redis import RedisError, ResponseError

from gradchord.tasks.gateway import TunneledRedisConnection
from gradchord.tasks.sockets import REDIS_SOCKET_OPTIONS

RESULT_BACKEND = f"{__name__}:ResultBackend"
MEMBER_TRANSPORT = f"{__name__}:MemberTransport"
TUNNEL_TRANSPORT = f"{__name__}:TunnelTransport"
# The watchdog replaces lost units. kombu's tracking of unacknowledged messages costs two round trips per
# unit, and if Redis is unavailable when a task ends, the consumer never receives another.
TRANSPORT_OPTIONS = {"ack_emulation": False}
REJECTED_COMMAND_DELAY_SECONDS = 2

log = logging.getLogger("gradchord")


class ResultBackend(RedisBackend):
    """Neither subscribes to results nor keeps them in memory, because `get()` is never called."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.connparams.update(REDIS_SOCKET_OPTIONS)  # Celery has no setting for the keepalive options

    def on_task_call(self, producer: object, task_id: str) -> None:
        pass

    def add_pending_result(self, result: object, weak: bool = False, start_drainer: bool = True) -> object:
        return result

    def mark_as_done(self, *arguments: Any, **options: Any) -> None:
        # If Redis is unavailable, the result is lost and the watchdog replaces the unit. Log no traceback.
        with suppress(RedisError, BackendError):
            super().mark_as_done(*arguments, **options)


class MemberTransport(kombu_redis.Transport):
    class Channel(kombu_redis.Channel):
        do_restore = False  # a member's ACL forbids requeuing a unit; the watchdog replaces it


class TunnelTransport(MemberTransport):
    class Channel(MemberTransport.Channel):
        connection_class = TunneledRedisConnection  # type: ignore[assignment]


class Consumer(CeleryConsumer):
    def ensure_connected(self, connection: Any) -> Any:
        self.controller.wait_for_broker()
        return super().ensure_connected(connection)

    def on_connection_error_after_connected(self, error: Exception) -> None:
        super().on_connection_error_after_connected(error)
        if isinstance(error, ResponseError):  # Redis still answers pings, so nothing else delays the retry
            log.warning("Redis rejected a command, which will be retried: %s", error)
            time.sleep(REJECTED_COMMAND_DELAY_SECONDS)


class BaseWorkerController(CeleryWorker, ABC):
    """Adapts the lifecycle of Celery's worker to three hooks."""

    def __init__(self, name: str, queues: list[str], *, is_member: bool, **options: Any) -> None:
        options |= {"without_mingle": True, "without_gossip": True, "quiet": True, "consumer_cls": Consumer}
        if is_member:  # its ACL forbids sending events and declaring queues
            options |= {"without_heartbeat": True, "task_events": False}
            for queue in queues:
                self.app.amqp.queues.add(Queue(queue, no_declare=True))
        super().__init__(hostname=name, queues=queues, **options)
        # After `__init__`, in which Celery prepends its own warning filters.
        warnings.filterwarnings("ignore", "(?s).*worker_cancel_long_running", CPendingDeprecationWarning)
        logging.getLogger("kombu.transport.redis").addFilter(_remove_traceback)
        log.setLevel(min(logging.INFO, self.loglevel))

    @abstractmethod
    def wait_for_broker(self) -> None:
        """Called before each connection attempt, in place of Celery's error logging and backoff."""

    @abstractmethod
    def on_ready(self) -> None:
        """Called when the worker first consumes from its queues."""

    @abstractmethod
    def on_exit(self) -> None:
        """Called after the consumer and the pool have stopped."""

    def on_consumer_ready(self, consumer: Consumer) -> None:
        super().on_consumer_ready(consumer)
        self.on_ready()

    def on_stopped(self) -> None:
        super().on_stopped()
        self.on_exit()


def bind_worker_class(app: Celery, class_path: str) -> Any:
    """Import a `BaseWorkerController` and return a subclass of it whose `app` attribute is set."""
    return app.subclass_with_self(class_path)


def raise_if_shutdown_requested() -> None:
    """Celery's signal handlers only set a flag, which a blocking loop must check."""
    state.maybe_shutdown()


def expand_node_name(hostname: str | None) -> str:
    """Return NAME@HOST for a `--hostname` value, or Celery's default name for None."""
    node_name: str = default_nodename(hostname)
    return node_name


def is_in_process_pool(pool: object) -> bool:
    return get_implementation(pool) in map(get_implementation, ("threads", "solo"))


def _remove_traceback(record: logging.LogRecord) -> bool:
    """kombu logs a traceback even for the Redis errors from which it recovers."""
    record.exc_info = None
    return True
