"""Sending work units as chords, reading their results, and revoking them."""

import json
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from celery import Celery, chord
from celery.app.task import Context

from gradchord.coordinator.broker.callback import ChordCallback, serve_callbacks
from gradchord.coordinator.broker.celery_internals import TRANSPORT, list_chord_keys, list_queue_keys
from gradchord.coordinator.broker.connection import BrokerConnection
from gradchord.coordinator.broker.rate_limiter import MESSAGES_PER_SCRIPT, MESSAGES_PER_UNIT, RateLimiter
from gradchord.coordinator.broker.relayed_units import ChordHandle, RelayedUnit, RelayedUnitTable
from gradchord.coordinator.domain.records import DispatchedUnit
from gradchord.tasks import broker
from gradchord.tasks.messages import ScriptCommand, ScriptUnit, TaskResult, WorkerNotification, WorkUnit

ACTIVE_KEY_TTL_SECONDS = 7 * 24 * 3600


class Dispatcher:
    def __init__(self, connection: BrokerConnection) -> None:
        self.app = Celery("gradchord", set_as_current=False)
        self.app.conf.update(
            broker.build_celery_settings(connection.url),
            broker_transport=TRANSPORT,
            worker_enable_remote_control=False,
        )
        self.rate_limiter = RateLimiter()
        self.relayed_units = RelayedUnitTable()
        self._connection = connection
        self._callbacks: dict[str, ChordCallback] = {}

    def start_callback_consumer(self) -> None:
        serve_callbacks(self.app, self._callbacks)

    def send(
        self,
        units: Sequence[DispatchedUnit],
        messages: Sequence[WorkUnit | ScriptUnit],
        on_complete: ChordCallback | None = None,
    ) -> ChordHandle:
        """`on_complete` runs on the consumer's thread, which all jobs share, so it must not block."""
        chord_id = str(uuid.uuid4())
        first = messages[0]
        task, description, message_budget = broker.SCRIPT_TASK, first.job.name, MESSAGES_PER_SCRIPT
        if isinstance(first, WorkUnit):
            task, message_budget = broker.COMPUTE_TASK, MESSAGES_PER_UNIT
            description += f", iteration {first.iteration}"
        header = [
            # Flower shows `argsrepr` instead of the arguments, which hold presigned URLs.
            self.app.signature(task, [message.model_dump(mode="json")]).set(
                task_id=unit.id, queue=unit.queue, argsrepr=f"{description}, unit {unit.position + 1}"
            )
            for unit, message in zip(units, messages, strict=True)
        ]
        callback = self.app.signature(broker.CALLBACK_TASK, kwargs={"chord_id": chord_id})
        callback.set(queue=broker.CALLBACK_QUEUE, argsrepr=description, ignore_result=True)
        handle = ChordHandle(chord_id, [unit.id for unit in units], callback)
        for unit in units:
            if unit.member:
                self.rate_limiter.consume_budget(unit.member, -message_budget)
                self.relayed_units.record_served_job(unit.member, first.job_id)
            if unit.member or (isinstance(first, WorkUnit) and first.overlap):
                self.relayed_units.add_unit(RelayedUnit(unit, handle, description, time.monotonic()))
        with self._connection.use_client() as redis:
            with redis.pipeline(transaction=False) as pipeline:
                for unit in units:
                    pipeline.set(broker.get_active_unit_key(unit.id), 1, ex=ACTIVE_KEY_TTL_SECONDS)
                pipeline.execute()
            if on_complete:
                self._callbacks[chord_id] = on_complete
            try:
                chord(header, callback, app=self.app, task_id=chord_id).apply_async()
            except BaseException:
                self.remove_callback(handle)
                raise
        return handle

    def remove_callback(self, handle: ChordHandle) -> None:
        self._callbacks.pop(handle.id, None)

    def fetch_results(self, unit_ids: Sequence[str]) -> list[TaskResult]:
        with self._connection.use_client() as redis:
            stored: Any = redis.mget(map(self.app.backend.get_key_for_task, unit_ids)) if unit_ids else []
        results = []
        for unit_id, content in zip(unit_ids, stored, strict=True):
            # If the result is absent or invalid, the watchdog abandons the unit.
            with suppress(ValueError, TypeError, KeyError):
                results.append(
                    TaskResult.model_validate(json.loads(content)["result"] | {"unit_id": unit_id})
                )
        return results

    def complete_chord_part(self, handle: ChordHandle, result: TaskResult) -> None:
        """Store a result on behalf of a worker, so that the callback does not wait for it."""
        index = handle.unit_ids.index(result.unit_id)
        request = Context(id=result.unit_id, group=handle.id, group_index=index, chord=handle.callback)
        with self._connection.use_client():
            self.app.backend.mark_as_done(result.unit_id, result.model_dump(mode="json"), request=request)

    def revoke_units(
        self,
        unit_ids: Collection[str],
        workers: Collection[str] = (),
        ended_chords: Collection[ChordHandle] = (),
    ) -> None:
        """Any worker that has these units, or takes them later, drops them. `workers` are notified now."""
        self.relayed_units.remove_units(unit_ids)
        with self._connection.use_client() as redis, redis.pipeline(transaction=False) as pipeline:
            for unit_id in unit_ids:
                pipeline.delete(
                    broker.get_active_unit_key(unit_id), self.app.backend.get_key_for_task(unit_id)
                )
            for name in workers:
                pipeline.publish(broker.get_control_channel(self._connection.url, name), "")
            for ended_chord in ended_chords:  # Celery would keep its keys for an hour
                pipeline.delete(*list_chord_keys(self.app, ended_chord.id))
            pipeline.execute()

    def is_unit_active(self, unit_id: str) -> bool:
        with self._connection.use_client() as redis:
            return bool(redis.exists(broker.get_active_unit_key(unit_id)))

    def notify_worker(self, name: str, message: WorkerNotification | ScriptCommand) -> None:
        with self._connection.use_client() as redis:
            redis.publish(broker.get_control_channel(self._connection.url, name), message.model_dump_json())

    def delete_queue(self, queue: str) -> None:
        with self._connection.use_client() as redis:
            redis.delete(*list_queue_keys(queue))
        self.app.amqp.queues.pop(queue, None)
