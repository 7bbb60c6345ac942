"""Sending the worker's state to the coordinator, every second and on each state change."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError
from redis import RedisError

from gradchord.tasks.broker import (
    connect_redis,
    get_active_unit_key,
    get_control_channel,
    get_heartbeat_channel,
    get_result_channel,
)
from gradchord.tasks.messages import Heartbeat, ScriptCommand, TaskResult, WorkerNotification
from gradchord.tasks.worker.log_buffer import MAX_BUFFERED_BATCHES, BufferedLogHandler

INTERVAL_SECONDS = 1.0
PING_SECONDS = 20
"""The gateway and home routers close idle connections."""
CONTROL_MESSAGE: TypeAdapter[WorkerNotification | ScriptCommand] = TypeAdapter(
    WorkerNotification | ScriptCommand
)


class HeartbeatSender:
    def __init__(
        self,
        url: str,
        name: str,
        log_buffer: BufferedLogHandler,
        build_heartbeat: Callable[[], Heartbeat],
        on_control_message: Callable[[WorkerNotification | ScriptCommand], None],
    ) -> None:
        self.closed_unit_ids: set[str] = set()
        """The units that this worker holds, and that the coordinator has closed."""
        self.last_sent_at = time.monotonic()
        self.has_subscriber = False
        """Whether a coordinator was subscribed to the last heartbeat."""
        self._log_buffer = log_buffer
        self._redis = connect_redis(url)
        self._heartbeat_channel = get_heartbeat_channel(url, name)
        self._result_channel = get_result_channel(url, name)
        self._control_channel = get_control_channel(url, name)
        self._build_heartbeat = build_heartbeat
        self._on_control_message = on_control_message
        self._send_lock = threading.Lock()
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run_loop, name="heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def send(self, task_result: TaskResult | None = None) -> bool:
        """Publish a heartbeat, and `task_result` for the coordinator to relay. Return True if sent."""
        with self._send_lock, suppress(RedisError), self._redis.pipeline(transaction=False) as pipeline:
            heartbeat = self._build_heartbeat().model_copy(update={"log": self._log_buffer.peek_batch()})
            pipeline.publish(self._heartbeat_channel, heartbeat.model_dump_json())
            if task_result:
                pipeline.publish(self._result_channel, task_result.model_dump_json())
            for unit_id in (unit_ids := heartbeat.unit_ids):
                pipeline.exists(get_active_unit_key(unit_id))
            replies = pipeline.execute()
            self.has_subscriber = replies[0] > 0
            if heartbeat.log and self.has_subscriber:
                self._log_buffer.remove_batch(heartbeat.log)
            are_active = replies[len(replies) - len(unit_ids) :]
            self.closed_unit_ids = {
                unit_id for unit_id, is_active in zip(unit_ids, are_active, strict=True) if not is_active
            }
            self.last_sent_at = time.monotonic()
            return True
        self.has_subscriber = False
        return False

    def flush_log(self) -> None:
        """Deliver the buffered lines now. The count is bounded, as a script's child may still be printing."""
        for _ in range(2 * MAX_BUFFERED_BATCHES):
            if not (self._log_buffer.has_lines and self.send() and self.has_subscriber):
                return

    def _run_loop(self) -> None:
        while not self._stopped.is_set():
            with suppress(RedisError), self._redis.pubsub() as subscription:
                subscription.subscribe(self._control_channel)
                pinged_at = time.monotonic()
                while not self._stopped.is_set():
                    if time.monotonic() > pinged_at + PING_SECONDS:
                        pinged_at = time.monotonic()
                        subscription.ping()
                    message = subscription.get_message(timeout=INTERVAL_SECONDS)
                    if message and message["type"] == "message" and message["data"]:
                        with suppress(ValidationError):
                            self._on_control_message(CONTROL_MESSAGE.validate_json(message["data"]))
                    # A subscription only receives, so it cannot detect a changed coordinator address.
                    if not self.send():
                        break
            self._stopped.wait(INTERVAL_SECONDS)
