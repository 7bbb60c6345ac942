"""Relaying published results to the chord and to Flower.

Members may access neither. An overlapped unit ends after its Celery task, and publishing is one round trip.
"""

import logging
import threading
import time
from collections import deque
from contextlib import suppress

from kombu.exceptions import OperationalError
from pydantic import ValidationError
from redis import RedisError
from redis.client import PubSub
from tenacity import RetryCallState, retry, wait_fixed

from gradchord.config.errors import ServiceUnavailableError
from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.broker.relayed_units import RelayedUnit
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.models.data.order import count_samples
from gradchord.tasks import broker
from gradchord.tasks.messages import TaskResult, UpdateResult
from gradchord.tasks.sockets import TIMEOUT_SECONDS

EVENT_SECONDS = 2.0
MAX_TIMED_SECONDS = 1800
RECONNECT_SECONDS = 0.2

log = logging.getLogger("gradchord")


def _log_unexpected_error(state: RetryCallState) -> None:
    error = state.outcome.exception() if state.outcome else None
    if not isinstance(error, RedisError | ServiceUnavailableError):
        log.error("A published task result could not be read.", exc_info=error)


class ResultRelay:
    def __init__(self, url: str, dispatcher: Dispatcher, registry: WorkerRegistry) -> None:
        self._url = url
        self._dispatcher = dispatcher
        self._registry = registry
        self._unreported_units: deque[tuple[RelayedUnit, float]] = deque(maxlen=10_000)
        threading.Thread(target=self._relay_forever, name="relay", daemon=True).start()

    def send_flower_events(self) -> None:
        unreported_units = [self._unreported_units.popleft() for _ in range(len(self._unreported_units))]
        member_workers = [
            worker for worker in self._registry.list_available(time.monotonic()) if worker.member
        ]
        if not (unreported_units or member_workers):
            return
        with (
            suppress(OperationalError, RedisError),
            self._dispatcher.app.events.default_dispatcher() as events,
        ):
            for worker in member_workers:
                events.hostname = worker.name
                events.send("worker-heartbeat", freq=EVENT_SECONDS, active=int(bool(worker.unit_id)))
            for relayed_unit, seconds in unreported_units:
                events.hostname, uuid = relayed_unit.unit.worker_name, relayed_unit.unit.id
                events.send(
                    "task-received", uuid=uuid, name=broker.COMPUTE_TASK, args=relayed_unit.description
                )
                events.send("task-succeeded", uuid=uuid, runtime=seconds)

    @retry(wait=wait_fixed(RECONNECT_SECONDS), before_sleep=_log_unexpected_error)
    def _relay_forever(self) -> None:
        with broker.connect_redis(self._url) as redis, redis.pubsub() as subscription:
            self._consume_results(subscription)

    def _consume_results(self, subscription: PubSub) -> None:
        subscription.psubscribe(broker.get_result_channel(self._url, "*"))
        awaits_pong = False
        # A subscriber can detect a dropped connection only by sending a ping.
        while (message := subscription.get_message(timeout=TIMEOUT_SECONDS)) or not awaits_pong:
            if awaits_pong := not message:
                subscription.ping()
            elif message["type"] == "pmessage":
                self._relay_result(broker.get_channel_sender(message["channel"]), message["data"])
        raise ServiceUnavailableError(f"Redis did not answer a ping within {TIMEOUT_SECONDS} s")

    def _relay_result(self, sender: str, payload: bytes) -> None:
        if not self._dispatcher.rate_limiter.allow_message(sender, payload):
            return
        try:
            task_result = TaskResult.model_validate_json(payload)
        except ValidationError:
            return
        if not (relayed_unit := self._dispatcher.relayed_units.claim_unit(task_result.unit_id, sender)):
            return
        outcome = task_result.outcome
        seconds = time.monotonic() - relayed_unit.dispatched_at
        if isinstance(outcome, UpdateResult):
            reported_timings = ("download_seconds", "compute_seconds", "upload_seconds")
            outcome = outcome.model_copy(
                update={name: min(getattr(outcome, name), seconds) for name in reported_timings}
            )
            if seconds < MAX_TIMED_SECONDS:
                self._registry.record_timing(
                    sender, (min(outcome.samples, count_samples(relayed_unit.unit.spans)), seconds)
                )
        self._dispatcher.complete_chord_part(
            relayed_unit.chord, TaskResult(unit_id=task_result.unit_id, worker=sender, outcome=outcome)
        )
        self._unreported_units.append((relayed_unit, seconds))
