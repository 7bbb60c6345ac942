"""What a member's credentials permit in Redis and the bucket, and how members connect securely."""

import base64
import json
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import redis

from gradchord.config.errors import UserError
from gradchord.config.invite import Invite
from gradchord.config.settings import Settings
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.members.gateway import build_routes
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.tasks import broker
from gradchord.tasks.gateway import STORE_PATH, TUNNEL_HOST, GatewayClient
from gradchord.tasks.messages import Heartbeat, MachineInfo, TaskFailure, TaskResult
from tests.acceptance.job_specs import ENDLESS_JOB
from tests.acceptance.member_credit import get_credit, wait_for_more_credit
from tests.support.processes import wait_until

SCRIPTED_WORKER = "eve+script"
FORBIDDEN_COMMANDS = (
    "FLUSHALL",
    "FLUSHDB",
    "SHUTDOWN",
    "KEYS *",
    "SCAN 0",
    "MONITOR",
    "INFO",
    "ACL LIST",
    "CONFIG GET *",
    "CLIENT LIST",
    "CLIENT KILL TYPE normal",
    "EVAL return 0",
    "PUBSUB CHANNELS",
    "PSUBSCRIBE *",
    "SELECT 1",
    "BRPOP coordinator 1",
    "LRANGE coordinator 0 1",
    "LPUSH coordinator x",
    "BRPOP cpu 1",
    "LPUSH cpu x",
    "PUBLISH /0.celery.pidbox x",
    "PUBLISH /0.celeryev/task x",
    "SET celery-task-meta-x x",
    "LPUSH cpu.eve+a x",
    "DEL gradchord:open:x",
    "BRPOP gradchord:open:x 1",
    "ZADD celery-taskset-meta-x.j 0 x",
)


@pytest.fixture
def service(gateway_service):
    return gateway_service


def build_heartbeat(name):
    machine = MachineInfo(host="script", device="cpu", gpus=0, cores=1, memory_bytes=1)
    return Heartbeat(name=name, queues=("cpu",), machine=machine).model_dump_json()


def assert_commands_forbidden(member_redis, broker_url, other_worker_names):
    commands = list(FORBIDDEN_COMMANDS)
    channel_getters = broker.get_heartbeat_channel, broker.get_result_channel, broker.get_control_channel
    for name in other_worker_names:
        commands += [f"BRPOP cpu.{name} 1", f"SUBSCRIBE {broker.get_heartbeat_channel(broker_url, name)}"]
        commands += [f"PUBLISH {get_channel(broker_url, name)} x" for get_channel in channel_getters]
    for command in commands:
        with pytest.raises(redis.exceptions.NoPermissionError):
            member_redis.execute_command(*command.split())


def assert_upload_url_is_restricted(service, gateway, unit, update_size):
    upload_url, shard_url = urlsplit(unit["upload_url"]), urlsplit(next(iter(unit["shards"].values()))["url"])

    def put_object(path, query=upload_url.query, size=update_size, **headers):
        target = f"{STORE_PATH}{path}?{query}"
        return gateway.pool.request("PUT", target, body=bytes(size), headers=headers, retries=False).status

    assert put_object(upload_url.path.replace("uploads", "log")) == 403
    assert put_object(upload_url.path + "x") == 403
    assert put_object(upload_url.path, size=update_size + 1) == 403
    assert put_object(shard_url.path, shard_url.query) == 403
    assert put_object("/gradchord/anything", "") == 403
    assert put_object(upload_url.path, **{"x-amz-copy-source": shard_url.path}) == 200
    key = upload_url.path.split("/", 2)[2]
    assert ObjectStore(service.settings).get_manifest(key) == bytes(update_size), "the shard was copied"
    assert 429 in [put_object(upload_url.path) for _ in range(4)]


def test_member_can_access_only_own_units(service):
    service.add_member(service.create_invite("Di"))
    service.add_worker("-Q", "cpu")
    service.wait_for_workers(2)
    other_worker_names = [worker["name"] for worker in service.call_api("/api/cluster/workers")["items"]]
    job_id, broker_url = service.submit(ENDLESS_JOB), service.settings.get_broker_url()
    heartbeat_channel = broker.get_heartbeat_channel(broker_url, SCRIPTED_WORKER)
    result_channel = broker.get_result_channel(broker_url, SCRIPTED_WORKER)
    gateway = GatewayClient(Invite.parse(service.create_invite("Eve")))
    with (
        broker.connect_redis(gateway.fetch_session().broker_url, gateway) as member_redis,
        member_redis.pubsub() as control_subscription,
    ):
        assert_commands_forbidden(member_redis, broker_url, other_worker_names)
        control_subscription.subscribe(broker.get_control_channel(broker_url, SCRIPTED_WORKER))

        def poll_queue():
            member_redis.publish(heartbeat_channel, build_heartbeat(SCRIPTED_WORKER))
            return member_redis.brpop([f"cpu.{SCRIPTED_WORKER}"], 0.5)

        _, task_message = wait_until(poll_queue)
        unit = json.loads(base64.b64decode(json.loads(task_message)["body"]))[0][0]
        query = "SELECT result->'update'->'size' FROM work_units WHERE job_id = :id AND worker IS NOT NULL"
        update_size = wait_until(lambda: service.execute_sql(query, id=job_id))[0][0]
        assert_upload_url_is_restricted(service, gateway, unit, update_size)

        # Results for other workers' units, and messages under other names, must be ignored.
        query = "SELECT id FROM work_units WHERE job_id = :id AND member IS DISTINCT FROM 'eve'"
        for (unit_id,) in service.execute_sql(query, id=job_id):
            failure = TaskFailure(kind="failed", reason="forged")
            forged_result = TaskResult(unit_id=unit_id, worker=other_worker_names[0], outcome=failure)
            member_redis.publish(result_channel, forged_result.model_dump_json())
        for message in build_heartbeat("spoofed"), b"\xff", "[]":
            member_redis.publish(heartbeat_channel, message)
            member_redis.publish(result_channel, message)
        wait_for_more_credit(service, "di")
        assert "forged" not in service.up_process.output and "spoofed" not in service.up_process.output
        assert get_credit(service, "eve").units == 0

        with pytest.raises(redis.RedisError):
            for _ in range(400):
                member_redis.publish(heartbeat_channel, bytes(100_000))
    assert "flooded" in get_credit(service, "eve").reason
    wait_for_more_credit(service, "di")


def test_certificate_mismatch_aborts_connection(service):
    invite = replace(Invite.parse(service.create_invite("Cy")), fingerprint="0" * 64)
    doctor_output = service.start_command("doctor", invite.text, home=service.directory / "cy").wait(1).output
    assert "another certificate" in doctor_output
    member_redis = broker.connect_redis(f"redis://{TUNNEL_HOST}/0", GatewayClient(invite))
    with member_redis, pytest.raises(redis.ConnectionError, match="another certificate"):
        member_redis.ping()


def test_loopback_tls_broker_is_rejected_for_remote_members(tmp_path):
    settings = Settings.model_construct(home=tmp_path, broker_url="rediss://:hunter2@localhost:6380")
    assert (
        build_routes(settings, GatewayConfig("127.0.0.1", 7443, lan=False, shared_login=False)).redis is None
    )
    with pytest.raises(UserError, match="Members cannot use Redis at localhost:6380"):
        build_routes(settings, GatewayConfig("lab.example.org", 7443, lan=False, shared_login=False))
