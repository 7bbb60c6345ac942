"""The subscription to workers' heartbeats."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from redis import Redis
from redis.client import PubSub

from gradchord.coordinator.broker.connection import BrokerConnection
from gradchord.coordinator.broker.rate_limiter import RateLimiter
from gradchord.tasks import broker
from gradchord.tasks.messages import Heartbeat, HeartbeatHeader
from gradchord.tasks.sockets import TIMEOUT_SECONDS
from gradchord.tasks.version import PROTOCOL

RESPONSE_TIMEOUT_SECONDS = 0.5


class HeartbeatSubscriber:
    def __init__(self, connection: BrokerConnection, rate_limiter: RateLimiter) -> None:
        self._connection = connection
        self._url = connection.url
        self._rate_limiter = rate_limiter
        self._subscription: PubSub | None = None
        self._error_count = 0

    def read_heartbeats(self) -> Iterator[HeartbeatHeader]:
        """Those that have arrived since the last call. A new subscription requests one from every worker."""
        with self._connection.use_client() as redis:
            expected_count, deadline = 0, time.monotonic() + RESPONSE_TIMEOUT_SECONDS
            # A subscription cannot detect a broken connection, so any error of Redis renews it.
            if self._subscription is None or self._error_count != self._connection.error_count:
                self._subscription, expected_count = self._subscribe_and_request(redis)
            senders: set[str] = set()
            while time.monotonic() < deadline + RESPONSE_TIMEOUT_SECONDS and (
                message := self._subscription.get_message(
                    timeout=max(0, deadline - time.monotonic()) if len(senders) < expected_count else 0
                )
            ):
                if message["type"] != "pmessage":
                    continue
                senders.add(sender := broker.get_channel_sender(message["channel"]))
                if self._rate_limiter.allow_message(sender, message["data"]):
                    with suppress(ValidationError):
                        if (header := _parse_heartbeat(message["data"])).name == sender:
                            yield header

    def find_disconnected(self, names: Collection[str]) -> list[str]:
        channels = [broker.get_control_channel(self._url, name) for name in names]
        with self._connection.use_client() as redis:
            counts: Any = redis.pubsub_numsub(*channels) if channels else []
        return [name for name, (_, count) in zip(names, counts, strict=True) if not count]

    def charge_subscriptions(self) -> None:
        """Members' subscriptions use Redis's memory, so they count toward the rate limit."""
        for get_channel in (
            broker.get_control_channel,
            broker.get_heartbeat_channel,
            broker.get_result_channel,
        ):
            with self._connection.use_client() as redis:
                channels: Any = redis.pubsub_channels(get_channel(self._url, f"*{broker.MEMBER_SEPARATOR}*"))
            for channel in channels:
                self._rate_limiter.allow_message(broker.get_channel_sender(channel), b"")

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()

    def _subscribe_and_request(self, redis: Redis) -> tuple[PubSub, int]:
        """Return the subscription, and the number of workers that were asked for a heartbeat."""
        self.close()
        self._error_count, self._subscription = self._connection.error_count, redis.pubsub()
        self._subscription.psubscribe(broker.get_heartbeat_channel(self._url, "*"))
        self._subscription.get_message(timeout=TIMEOUT_SECONDS)
        channels: Any = redis.pubsub_channels(broker.get_control_channel(self._url, "*"))
        with redis.pipeline(transaction=False) as pipeline:
            for channel in channels:
                pipeline.publish(channel, "")
            pipeline.execute()
        return self._subscription, len(channels)


def _parse_heartbeat(content: bytes) -> HeartbeatHeader:
    header = HeartbeatHeader.model_validate_json(content)
    return Heartbeat.model_validate_json(content) if header.protocol == PROTOCOL else header
