"""The coordinator's Redis client, and the translation of its errors."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from celery.exceptions import BackendError
from kombu.exceptions import OperationalError
from redis import Redis, RedisError

from gradchord.config.errors import ServiceUnavailableError
from gradchord.config.settings import get_host_port
from gradchord.tasks.broker import connect_redis
from gradchord.tasks.sockets import TIMEOUT_SECONDS

FAIL_FAST_SECONDS = 3


class BrokerConnection:
    def __init__(self, url: str) -> None:
        self.url = url
        self.error_count = 0
        self._redis = connect_redis(url)
        self._last_timeout = (0.0, "")

    @contextmanager
    def use_client(self) -> Iterator[Redis]:
        """After a timeout, calls fail immediately for a while, so that their timeouts do not add up."""
        started_at, (retry_at, message) = time.monotonic(), self._last_timeout
        if started_at < retry_at:
            raise ServiceUnavailableError(message)
        try:
            yield self._redis
        except (RedisError, OperationalError, BackendError) as error:
            self.error_count += 1
            cause = str(error).rpartition(". ")[2].rstrip(".")
            message = f"cannot use Redis at {get_host_port(self.url)} ({cause})"
            if (now := time.monotonic()) - started_at >= TIMEOUT_SECONDS:
                self._last_timeout = now + FAIL_FAST_SECONDS, message
            raise ServiceUnavailableError(message) from None

    def check_connection(self) -> None:
        with self.use_client() as redis:
            redis.ping()

    def close(self) -> None:
        self._redis.close()
