"""A worker and a coordinator with different protocol versions."""

import json
import uuid

from celery import Celery

from gradchord.tasks.broker import (
    COMPUTE_TASK,
    build_celery_settings,
    get_control_channel,
    get_heartbeat_channel,
)
from gradchord.tasks.version import PROTOCOL
from tests.acceptance.job_specs import ENDLESS_JOB
from tests.support.processes import wait_until


def test_coordinator_notifies_worker_of_protocol_mismatch(local_cluster):
    local_cluster.ensure_workers("cpu")
    broker_url = local_cluster.settings.get_broker_url()
    heartbeat = {"protocol": 0, "name": "old", "queues": ["cpu"]}
    with local_cluster.redis.pubsub(ignore_subscribe_messages=True) as subscription:
        subscription.subscribe(get_control_channel(broker_url, "old"))
        run = local_cluster.start(ENDLESS_JOB)
        run.wait_for_iterations()
        local_cluster.redis.publish(get_heartbeat_channel(broker_url, "old"), json.dumps(heartbeat))
        run.wait_for_output("Worker old gets no units: it uses protocol 0")
        wait_until(lambda: (message := subscription.get_message()) and b"uses protocol 0" in message["data"])


def test_worker_rejects_unit_of_newer_protocol(local_cluster):
    local_cluster.ensure_workers("cpu")
    unit_id = str(uuid.uuid4())
    with Celery(set_as_current=False) as app:
        app.conf.update(build_celery_settings(local_cluster.settings.get_broker_url()))
        app.send_task(COMPUTE_TASK, [{"protocol": PROTOCOL + 1}], task_id=unit_id, queue="cpu")
        stored_result = wait_until(lambda: local_cluster.redis.get(app.backend.get_key_for_task(unit_id)))
    reason = json.loads(stored_result)["result"]["outcome"]["reason"]
    assert f"protocol {PROTOCOL + 1}, but this worker uses protocol {PROTOCOL}" in reason
