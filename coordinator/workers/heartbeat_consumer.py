"""Applying heartbeats to the registry: workers that join, leave, and send log lines."""

import logging
import threading

from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.broker.heartbeats import HeartbeatSubscriber
from gradchord.coordinator.domain.clock import SYSTEM_CLOCK, Clock
from gradchord.coordinator.postgres.commit_log import CommitLog
from gradchord.coordinator.workers.log_receiver import LogReceiver
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.tasks.broker import get_member_handle
from gradchord.tasks.messages import Heartbeat, HeartbeatHeader, LogBatch

MAX_WORKERS_PER_MEMBER = 32
JOIN_COST_MESSAGES = 100
"""What a new worker counts toward its member's rate limit."""

log = logging.getLogger("gradchord")


class HeartbeatConsumer:
    """Any thread may poll. A job's thread does before it plans, so that it sees its workers as idle."""

    def __init__(
        self,
        subscriber: HeartbeatSubscriber,
        dispatcher: Dispatcher,
        commit_log: CommitLog,
        log_receiver: LogReceiver,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.registry = WorkerRegistry()
        self.last_poll_at = 0.0
        self._subscriber = subscriber
        self._dispatcher = dispatcher
        self._commit_log = commit_log
        self._log_receiver = log_receiver
        self._clock = clock
        self._lock = threading.Lock()

    def poll_heartbeats(self) -> None:
        with self._lock:
            registry, now, new_names = self.registry, self._clock.get_time(), []
            for header in filter(self._is_admitted, self._subscriber.read_heartbeats()):
                if registry.record_heartbeat(header, now):
                    new_names.append(header.name)
                if isinstance(header, Heartbeat) and header.log:
                    self._receive_log(header.name, header.log, now)
            self._log_receiver.release_tails(now)
            for name in self._subscriber.find_disconnected(registry.workers):
                self._dispatcher.delete_queue(registry.remove_worker(name).queues[0])
                self._log_receiver.forget_worker(name)
                if name not in new_names:
                    log.info("Worker %s left.", name)
            self.last_poll_at = now
            for worker in filter(None, map(registry.workers.get, new_names)):
                if worker.heartbeat:
                    log.info("Worker %s joined, on %s.", worker.name, worker.heartbeat.machine.device)
                    self._commit_log.register_worker(worker.heartbeat)

    def flush_log(self, job_id: str) -> None:
        """Store the job's lines that are waiting for the rate limit."""
        with self._lock:
            self._log_receiver.flush_job(job_id)

    def _is_admitted(self, header: HeartbeatHeader) -> bool:
        if header.name in self.registry.workers or not (member := get_member_handle(header.name)):
            return True
        if member not in self.registry.members:  # newly invited; it is loaded before its next heartbeat
            return False
        if (
            sum(worker.member == member for worker in self.registry.workers.values())
            >= MAX_WORKERS_PER_MEMBER
        ):
            return False
        return self._dispatcher.rate_limiter.consume_budget(member, JOIN_COST_MESSAGES)

    def _receive_log(self, worker: str, batch: LogBatch, now: float) -> None:
        """A member's lines about a job that it was never sent go to the cluster's log."""
        member = get_member_handle(worker)
        is_allowed = member is None or self._dispatcher.relayed_units.has_served_job(member, batch.job_id)
        self._log_receiver.receive_batch(worker, batch.job_id if is_allowed else None, batch, now)
