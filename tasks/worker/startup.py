"""The start-up and shutdown of `celery -A tasks worker`, with defaults that make flags unnecessary."""

import logging
import re
import secrets
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning

from gradchord.config.errors import UserError, suggest_name
from gradchord.config.job import QUEUES, Queue
from gradchord.config.terminal import escape_root_handlers
from gradchord.tasks.broker import MEMBER_SEPARATOR, get_worker_queue
from gradchord.tasks.celery_internals import BaseWorkerController, expand_node_name, is_in_process_pool
from gradchord.tasks.gateway import get_gateway
from gradchord.tasks.hardware import detect_queues
from gradchord.tasks.worker.membership import CreditReporter, monitor_connection
from gradchord.tasks.worker.reconnection import wait_for_redis
from gradchord.tasks.worker.worker import Worker

MAX_NAME_LENGTH = 200

log = logging.getLogger("gradchord")


class WorkerController(BaseWorkerController):
    def __init__(self, hostname: str | None = None, queues: list[str] | None = None, **options: Any) -> None:
        with _exit_on_user_error():
            hardware_queues = _select_hardware_queues(queues)
            _check_pool(options["pool"], options["concurrency"])
            name = _build_worker_name(hostname, hardware_queues[0])
            if session := self.app.member_session:
                name = f"{session.handle}{MEMBER_SEPARATOR}{name}"[:MAX_NAME_LENGTH]
            worker = Worker(name, hardware_queues, self.app.conf.broker_url, self.app.settings)
        self.app.worker = worker
        # Celery's warning about running as root concerns pickle, which these workers never accept.
        warnings.filterwarnings("ignore", category=SecurityWarning)
        signals.worker_shutting_down.connect(self._request_shutdown)
        gateway = get_gateway()
        self._credit_reporter = CreditReporter(gateway) if gateway else None
        if gateway:
            monitor_connection(gateway, worker.heartbeat_sender)
        shared_queues = () if gateway else hardware_queues  # a member may consume only from its own queue
        worker_queue = get_worker_queue(hardware_queues[0], name)
        super().__init__(name, [*shared_queues, worker_queue], is_member=bool(gateway), **options)
        escape_root_handlers()
        if "gpu" in hardware_queues and not worker.machine.gpus:
            log.warning("No GPU found (neither CUDA nor MPS), so this worker computes on the CPU.")
        log.info("Worker %s serves %s, on %s.", name, " and ".join(hardware_queues), worker.machine.device)

    def wait_for_broker(self) -> None:
        with _exit_on_user_error():
            wait_for_redis(self.app.conf.broker_url, self.app.settings)

    def on_ready(self) -> None:
        self.app.worker.heartbeat_sender.start()
        if self._credit_reporter:
            self._credit_reporter.start()

    def on_exit(self) -> None:
        if self._credit_reporter:
            self._credit_reporter.log_credit()

    def _request_shutdown(self, **_: object) -> None:
        self.app.worker.request_shutdown()


def _select_hardware_queues(requested_queues: list[str] | None) -> tuple[Queue, ...]:
    for queue in requested_queues or ():
        if queue not in QUEUES:
            raise UserError(f"-Q: unknown queue '{queue}'. {suggest_name(queue, QUEUES)}")
    selected_queues = requested_queues or detect_queues()[:1]
    return tuple(queue for queue in QUEUES if queue in selected_queues)


def _build_worker_name(hostname: str | None, queue: Queue) -> str:
    # Celery's default names collide: every new Pi is `celery@raspberrypi`.
    if hostname in (None, expand_node_name(None)):
        hostname = f"{queue}-{secrets.token_hex(3)}@{socket.gethostname()}"
    return re.sub(r"[^A-Za-z0-9_.@-]", "-", expand_node_name(hostname))[:MAX_NAME_LENGTH]


def _check_pool(pool: object, concurrency: int | None) -> None:
    if concurrency not in (None, 1):
        raise UserError(
            "A worker computes one unit at a time. Leave out --concurrency, and start more workers."
        )
    if not is_in_process_pool(pool):
        raise UserError("A worker keeps its model in one process. Leave out --pool.")


@contextmanager
def _exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"Error: {error}", file=sys.__stderr__)  # Celery redirects sys.stderr to its log
        raise SystemExit(error.exit_status) from None
