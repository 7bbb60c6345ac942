"""All of the coordinator's use of Celery's and kombu's private names. Review it with each upgrade."""

import logging
from queue import Empty
from typing import Any

from celery import Celery
from kombu.transport import redis

TRANSPORT = f"{__name__}:Transport"


class Transport(redis.Transport):
    class Channel(redis.Channel):
        def _brpop_read(self, **options: Any) -> Any:
            """An item that is not a Celery message would otherwise end the consumer."""
            try:
                return super()._brpop_read(**options)
            except (Empty, *self.connection_errors, self.ResponseError):
                raise
            except Exception as error:
                logging.getLogger(__name__).warning("Dropped an item of the callback's queue: %.200r", error)
                raise Empty from None


def list_chord_keys(app: Celery, chord_id: str) -> list[bytes]:
    return [app.backend.get_key_for_group(chord_id, f".{suffix}") for suffix in "cjst"]


def list_queue_keys(queue: str) -> list[str]:
    return [queue, f"_kombu.binding.{queue}", f"_kombu.binding_permanent.{queue}"]
