"""Redis errors, dropped connections and malformed messages under a running service."""

import json
import signal

import pytest

from gradchord.tasks import broker
from tests.acceptance.job_specs import ENDLESS_JOB
from tests.acceptance.member_credit import wait_for_more_credit
from tests.support.processes import wait_until


@pytest.fixture
def service(gateway_service):
    return gateway_service


@pytest.fixture
def owner_redis(service):
    with broker.connect_redis(service.settings.get_broker_url()) as client:
        yield client


def assert_exits_without_warnings(worker):
    worker.send_signal(signal.SIGTERM)
    assert "Warning" not in worker.wait().output


def test_workers_survive_rejected_writes(service, owner_redis):
    workers = service.add_worker("-Q", "cpu"), service.add_member(service.create_invite("Kim"))
    service.wait_for_workers(2)
    owner_redis.config_set("min-replicas-to-write", 1)
    try:
        for worker in workers:
            worker.wait_for_output("Not enough good replicas")
    finally:
        owner_redis.config_set("min-replicas-to-write", 0)
    service.submit(ENDLESS_JOB)
    wait_for_more_credit(service, "kim")
    wait_until(lambda: not owner_redis.llen(broker.CALLBACK_QUEUE))
    for worker in workers:
        assert_exits_without_warnings(worker)


def test_worker_reports_connection_loss_during_unit(service, owner_redis):
    worker = service.add_worker("-Q", "cpu")
    (service.directory / "slow.py").write_text("import time\nprint('sleeping')\ntime.sleep(600)")
    service.submit({"script": "slow.py"})
    worker.wait_for_output("sleeping")
    owner_redis.client_kill_filter(_type="pubsub")
    worker.wait_for_output("Connection to broker lost")
    assert_exits_without_warnings(worker)


def build_malformed_messages():
    properties = {"delivery_tag": "x", "delivery_info": {}}
    envelope = {"content-type": "application/json", "content-encoding": "utf-8", "properties": properties}
    valid_headers = {"task": broker.CALLBACK_TASK, "id": "x"}
    invalid_fields = {"eta": "never"}, {"task": "unknown"}, {"timelimit": 1}
    messages = [b"\xff", "", "{", "[]", "7", "null", "{}", "[" * 100_000]
    for headers in {}, 7, valid_headers, *(valid_headers | field for field in invalid_fields):
        for body in "{", "7", "[[7], {}, {}]", '[[[7]], {"chord_id": []}, {}]', "[[], {}, 7]":
            messages.append(json.dumps(envelope | {"headers": headers, "body": body}))
    pickle_fields = {"headers": valid_headers, "body": "x", "content-type": "application/x-python-serialize"}
    return [*messages, json.dumps(envelope | pickle_fields)]


def test_callback_consumer_survives_malformed_messages(service, owner_redis):
    service.ensure_workers(1)
    job_id = service.submit(ENDLESS_JOB)
    for message in build_malformed_messages():
        owner_redis.lpush(broker.CALLBACK_QUEUE, message)
    # The watchdog would complete iterations without a consumer, but their callbacks would stay in the queue.
    for _ in range(2):
        service.wait_for_iterations(job_id)
        wait_until(lambda: not owner_redis.llen(broker.CALLBACK_QUEUE))
