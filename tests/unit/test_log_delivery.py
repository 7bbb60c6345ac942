"""Each log line is stored with its own job, or counted where it is dropped."""

import logging
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from gradchord.config.errors import ServiceUnavailableError
from gradchord.coordinator.broker.connection import BrokerConnection
from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.postgres.log_store import MAX_BUFFERED_LINES, LogStore, count_lines
from gradchord.coordinator.workers.heartbeat_consumer import HeartbeatConsumer
from gradchord.coordinator.workers.log_receiver import BURST_LINES, TAIL_LINES, LogReceiver
from gradchord.tasks.messages import Heartbeat, LogBatch, LogLine, MachineInfo
from gradchord.tasks.worker.log_buffer import BufferedLogHandler
from tests.support.in_memory import InMemoryCommitLog


class FakeLogStore:
    def __init__(self):
        self.lines = []

    def add_entry(self, job_id, source, level, message):
        self.lines.append((job_id, message))


def create_batch(first_index, line_count, job_id="a"):
    lines = [LogLine(level="INFO", message=str(first_index + offset)) for offset in range(line_count)]
    return LogBatch(job_id=job_id, first_index=first_index, dropped_count=0, lines=lines)


def assert_all_accounted_for(messages, expected_count):
    """Each message is its own index, or a marker that counts the lines dropped at that index."""
    index = 0
    for message in messages:
        assert message == str(index) or "dropped" in message
        index += count_lines(message)
    assert (index, messages[-1]) == (expected_count, str(expected_count - 1))


def test_full_buffer_counts_dropped_lines_per_job():
    handler, receiver = BufferedLogHandler(), LogReceiver(log_store := FakeLogStore())
    for handler.job_id in "a", "b":
        for index in range(20_000):
            handler.emit(logging.makeLogRecord({"msg": str(index), "levelname": "INFO"}))
    while batch := handler.peek_batch():
        receiver.receive_batch(f"worker-{batch.job_id}", batch.job_id, batch, now=0)
        handler.remove_batch(batch)
    for expected_job_id in "a", "b":
        receiver.flush_job(expected_job_id)
        messages = [message for job_id, message in log_store.lines if job_id == expected_job_id]
        assert "the worker's buffer was full" in messages[0]
        assert_all_accounted_for(messages, 20_000)


def test_lines_of_a_lost_heartbeat_are_counted():
    receiver = LogReceiver(log_store := FakeLogStore())
    for first_index in 0, 20:
        receiver.receive_batch("worker", "a", create_batch(first_index, 10), now=0)
    assert ("a", "[10 lines dropped: heartbeats were lost]") in log_store.lines


def test_rate_limit_is_per_member_and_keeps_the_tail():
    receiver = LogReceiver(log_store := FakeLogStore())
    for first_index in range(0, 20_000, 100):
        receiver.receive_batch(f"eve+{first_index}", "a", create_batch(first_index, 100), now=0)
    assert len(log_store.lines) == BURST_LINES
    receiver.release_tails(now=60)
    assert len(log_store.lines) == BURST_LINES + 1 + TAIL_LINES
    assert_all_accounted_for([message for _, message in log_store.lines], 20_000)


def test_member_cannot_log_to_a_job_it_never_served():
    dispatcher = Dispatcher(BrokerConnection("redis://127.0.0.1:1/0"))
    dispatcher.relayed_units.record_served_job("eve", "served")
    dispatcher.relayed_units.record_served_job("bo", "other")
    machine = MachineInfo(host="h", device="cpu", gpus=0, cores=1, memory_bytes=1)
    heartbeats = [
        Heartbeat(name="eve+w", queues=("cpu",), machine=machine, log=create_batch(0, 1, job_id))
        for job_id in ("served", "other")
    ]
    subscriber = SimpleNamespace(read_heartbeats=lambda: heartbeats, find_disconnected=lambda _: [])
    receiver = LogReceiver(log_store := FakeLogStore())
    consumer = HeartbeatConsumer(subscriber, dispatcher, InMemoryCommitLog(), receiver)
    consumer.registry.update_members([SimpleNamespace(handle="eve", own=False)])
    consumer.poll_heartbeats()
    assert log_store.lines == [("served", "0"), (None, "0")]


def test_lines_dropped_during_postgres_outage_are_counted():
    saved_messages = []

    def execute_statement(_statement, rows=()):
        saved_messages.extend(row["message"] for row in rows)
        return SimpleNamespace(all=list)

    @contextmanager
    def open_transaction():
        if is_down:
            raise ServiceUnavailableError("Postgres is down")
        yield SimpleNamespace(execute=execute_statement)

    log_store, is_down = LogStore(SimpleNamespace(transaction=open_transaction)), True
    for index in range(2 * MAX_BUFFERED_LINES):
        log_store.add_entry("a", "worker", "INFO", str(index))
        if index % 5000 == 0:
            with pytest.raises(ServiceUnavailableError):
                log_store.save()
    is_down = False
    log_store.save()
    assert len(saved_messages) == 1 + MAX_BUFFERED_LINES
    assert_all_accounted_for(saved_messages, 2 * MAX_BUFFERED_LINES)
