"""The chord's callback. A Celery worker inside the coordinator runs it, and it wakes the job's thread."""

import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from celery import Celery
from celery.worker import WorkController
from pydantic import ValidationError

from gradchord.tasks.broker import CALLBACK_QUEUE, CALLBACK_TASK
from gradchord.tasks.messages import TaskResult

ChordCallback = Callable[[list[TaskResult]], None]


def serve_callbacks(app: Celery, callbacks: Mapping[str, ChordCallback]) -> None:
    """Consume the callback queue for as long as the process lives. `callbacks` is keyed by chord id."""

    @app.task(name=CALLBACK_TASK, ignore_result=True, shared=False, lazy=False)
    def deliver_results(parts: list[Any], chord_id: str) -> str:
        """Flower shows the return value."""
        results = []
        for part in parts:  # the last worker to finish sent these, so they are untrusted
            with suppress(ValidationError):
                results.append(TaskResult.model_validate(part))
        if callback := callbacks.get(chord_id):
            callback(results)
            return f"aggregating {len(results)} results"
        return "stale"

    consumer = WorkController(
        app,
        hostname=f"coordinator@{socket.gethostname()}",
        queues=[CALLBACK_QUEUE],
        pool_cls="solo",
        prefetch_multiplier=0,  # no limit, because a dropped item is never acknowledged
        without_mingle=True,
        without_gossip=True,
    )

    def run_consumer() -> None:
        app.set_current()  # the solo pool looks up tasks in its thread's current app
        consumer.start()

    threading.Thread(target=run_consumer, name="callbacks", daemon=True).start()
