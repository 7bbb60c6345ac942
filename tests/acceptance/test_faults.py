"""Faults in workers, servers and coordinators. A fixed job must end with the weights of a fault-free run."""

import signal
import time
from contextlib import closing
from functools import partial

import psutil
import pytest

from gradchord.coordinator.bucket.object_store import build_job_key
from gradchord.tasks.broker import CALLBACK_QUEUE
from tests.acceptance.job_specs import FIXED_JOB, SYNTHETIC_SAMPLE_COUNT
from tests.support.cluster import tensors_equal
from tests.support.faults import TcpProxy, kill_after_call, set_clock_offset
from tests.support.processes import wait_until

TOTAL_SAMPLES = FIXED_JOB["hyperparameters"]["epochs"] * SYNTHETIC_SAMPLE_COUNT


@pytest.fixture(scope="module")
def reference_weights(shared_local_cluster):
    shared_local_cluster.ensure_workers("cpu", "pi")
    initial_key_count = shared_local_cluster.redis.dbsize()
    run = shared_local_cluster.run_job(FIXED_JOB)
    assert shared_local_cluster.redis.dbsize() < initial_key_count + 10
    return run.load_weights()


def start_held_job(local_cluster, hold, job=FIXED_JOB):
    distributed = job["distributed"]
    batches_per_iteration = distributed["batches_per_work_unit"] * distributed["num_workunits_per_update"]
    hold.final_iteration = TOTAL_SAMPLES / (batches_per_iteration * job["hyperparameters"]["batch_size"])
    return local_cluster.start(job, inject_fault=hold.install)


def assert_completes_with_weights(run, expected_weights):
    assert run.wait().get_committed_positions() == list(range(TOTAL_SAMPLES))
    assert tensors_equal(run.load_weights(), expected_weights)


def count_abandoned_units(run):
    """Units without a result in committed iterations. Those of the current iteration may still complete."""
    query = "SELECT count(*) FROM work_units WHERE job_id = :id AND worker IS NULL AND iteration <= :last"
    [(unit_count,)] = run.local_cluster.execute_sql(query, id=run.job_id, last=run.iteration)
    return unit_count


def wait_for_new_output(run, offset, text):
    wait_until(lambda: text in run.output[offset:] or run.process.poll() is not None)


def test_worker_freeze_kill_and_corrupt_cache(local_cluster, hold, reference_weights):
    local_cluster.ensure_workers("cpu", "pi")
    run = start_held_job(local_cluster, hold)
    hold.wait_for_contribution(run, "pi")

    local_cluster.workers["pi"].send_signal(signal.SIGSTOP)
    hold.wait_for_iterations(run)
    assert count_abandoned_units(run) >= 1
    local_cluster.workers["pi"].send_signal(signal.SIGCONT)  # it now completes a unit that was reassigned
    hold.wait_for_contribution(run, "pi")

    hold.wait_for_iterations(run, 1)
    local_cluster.workers["cpu"].send_signal(signal.SIGTERM)
    local_cluster.workers["pi"].kill()
    run.wait_for_output(f"Worker {local_cluster.get_worker_name('pi')} left")
    local_cluster.workers["cpu"].wait()
    run.wait_for_output("waiting for a worker")
    hold.release()

    shard_paths = list((local_cluster.directory / "worker" / "cache").iterdir())
    assert shard_paths
    for path in shard_paths:
        path.write_bytes(path.read_bytes()[::-1])
    local_cluster.ensure_workers("cpu", "pi")
    assert_completes_with_weights(run, reference_weights)
    results = [unit.result for unit in run.get_units()]
    assert max(result["bytes_down"] for result in results) > 3 * results[0]["update"]["size"]


def test_worker_partition_full_disk_and_clock_skew(local_cluster, hold, reference_weights, tmp_path):
    local_cluster.ensure_workers()
    with closing(TcpProxy(local_cluster.settings.get_broker_url())) as proxy:
        proxied_worker = local_cluster.add_worker(
            "proxied", "pi", GRADCHORD_BROKER_URL=proxy.url, inject_fault=partial(set_clock_offset, -3e8)
        )
        full_disk_worker = local_cluster.add_worker("full_disk", home=tmp_path)
        local_cluster.wait_for_worker("proxied")
        local_cluster.wait_for_worker("full_disk")
        psutil.Process(full_disk_worker.process.pid).rlimit(psutil.RLIMIT_FSIZE, (50_000, 50_000))
        logged_year = int(proxied_worker.output[:4])
        assert logged_year < time.gmtime().tm_year - 8
        run = start_held_job(local_cluster, hold)
        hold.wait_for_contribution(run, "full_disk")
        hold.wait_for_contribution(run, "proxied")
        assert {path.stat().st_size for path in (tmp_path / "cache").iterdir()} == {50_000}

        proxy.forwarding.clear()
        hold.wait_for_iterations(run)
        assert count_abandoned_units(run) >= 1
        proxy.forwarding.set()
        hold.wait_for_contribution(run, "proxied")
        hold.release()
        assert_completes_with_weights(run, reference_weights)
    local_cluster.ensure_workers()


def test_redis_flush_server_kills_and_bucket_quota(local_cluster, hold, reference_weights):
    local_cluster.ensure_workers("cpu", "pi")
    run = start_held_job(local_cluster, hold)
    hold.wait_for_iterations(run)

    def try_losing_units():
        hold.allow_iterations(run, 10)
        for _ in range(40):
            local_cluster.redis.flushall()
            time.sleep(0.01)
        hold.wait_for_iterations(run)
        return count_abandoned_units(run) >= 1

    wait_until(try_losing_units)

    server_labels = {"redis": "Redis", "postgres": "Postgres", "garage": "S3"}
    for server, label in server_labels.items():
        # The second limit leaves iterations that need the server, even if those of the first have committed.
        hold.set_limit(max_iteration := run.iteration + 3)
        output_offset = len(run.output)
        local_cluster.kill_server(server)
        hold.set_limit(max_iteration + 3)
        wait_for_new_output(run, output_offset, label)
        local_cluster.restart_server(server)
        wait_until(local_cluster.are_servers_ready)
        hold.wait_for_iterations(run)

    local_cluster.set_bucket_quota(1)
    try:
        hold.allow_iterations(run, 10)
        run.wait_for_output("quota")
    finally:
        local_cluster.set_bucket_quota(None)
    hold.release()
    assert_completes_with_weights(run, reference_weights)
    assert local_cluster.redis.llen(CALLBACK_QUEUE) <= 1, "the callback queue has no consumer"
    recovery_reasons = " ".join(event.reason for event in run.get_events() if event.status == "RECOVERING")
    assert all(label in recovery_reasons for label in server_labels.values())


def test_coordinator_kill_after_each_iteration_phase(local_cluster, reference_weights):
    local_cluster.ensure_workers("cpu", "pi")
    kill_points = [
        ("broker.dispatcher:Dispatcher.send", 8),
        ("iteration.result_collector:ResultCollector.aggregate_updates", 8),
        ("iteration.weight_store:WeightStore.publish_delta", 8),  # applied, but not committed
        ("postgres.commit_log:CommitLog.commit_iteration", 8),  # the next iteration is not dispatched
        ("bucket.object_store:ObjectStore.put_file", 2),  # a checkpoint has no manifest
        ("bucket.manifests:Manifest.save", 2),  # the objects that a checkpoint supersedes are not deleted
    ]
    first_fault, *later_faults = (
        partial(kill_after_call, f"gradchord.coordinator.{method}", call_count)
        for method, call_count in kill_points
    )
    run = local_cluster.start(FIXED_JOB, inject_fault=first_fault).wait(-signal.SIGKILL)
    for fault in later_faults:
        previous_iteration = run.iteration
        local_cluster.resume(run, inject_fault=fault).wait(-signal.SIGKILL)
        assert run.iteration > previous_iteration
    assert_completes_with_weights(local_cluster.resume(run), reference_weights)


def test_failover_from_frozen_leader_with_corrupt_checkpoint(local_cluster, hold, reference_weights):
    local_cluster.ensure_workers("cpu", "pi")
    leader = start_held_job(local_cluster, hold)

    def list_checkpoint_iterations():
        keys = local_cluster.store.list_job_keys(leader.job_id, "checkpoints")
        return [int(key.split("/")[-2]) for key in keys if key.endswith(".json")]

    hold.wait_for_iterations(leader, 18)
    wait_until(lambda: len(list_checkpoint_iterations()) >= 2)
    standby = local_cluster.resume(leader, inject_fault=hold.install)
    standby.wait_for_output("Standing by")
    hold.wait_for_iterations(leader, 1)
    leader.send_signal(signal.SIGSTOP)

    newest_iteration = max(list_checkpoint_iterations())
    state_key = build_job_key(leader.job_id, "checkpoints", newest_iteration, "state.safetensors")
    local_cluster.store.put(state_key, b"corrupt")
    standby.wait_for_output(f"checkpoint of iteration {newest_iteration} is corrupt")
    hold.wait_for_iterations(standby)

    leader.send_signal(signal.SIGCONT)
    assert "taken over" in leader.wait(1).output
    hold.wait_for_iterations(standby)
    standby.kill()
    assert_completes_with_weights(local_cluster.resume(leader), reference_weights)


@pytest.mark.parametrize("distributed", [{}, {"num_workunits_per_update": 2}], ids=["auto", "quorum"])
def test_abandoned_units_lose_no_samples_or_accuracy(local_cluster, hold, distributed):
    local_cluster.ensure_workers("gpu", "cpu", "pi")
    job = FIXED_JOB | {"distributed": distributed}
    run = local_cluster.start(job, "--epochs=8", inject_fault=hold.install)
    hold.wait_for_contribution(run, "pi")
    local_cluster.workers["pi"].send_signal(signal.SIGSTOP)
    hold.release()
    assert run.wait().get_committed_positions() == list(range(8 * SYNTHETIC_SAMPLE_COUNT))
    assert count_abandoned_units(run) >= 1
    assert run.summary["metrics"]["accuracy"] > 0.93


def test_standby_resumes_same_job_unless_cancelled(local_cluster):
    local_cluster.ensure_workers("cpu", "pi")
    job = FIXED_JOB | {"name": "failover", "hyperparameters": {"epochs": 1000}}
    leader = local_cluster.start(job)
    leader.wait_for_iterations()
    first_standby = local_cluster.start(job)
    first_standby.wait_for_output("Standing by")
    leader.kill()
    first_standby.wait_for_output(f"Resuming job {leader.job_id}")
    first_standby.wait_for_iterations()
    second_standby = local_cluster.resume(first_standby)
    second_standby.wait_for_output("Standing by")

    assert "will be cancelled" in local_cluster.start_command("cancel", leader.job_id).wait().output
    assert first_standby.wait(130).summary["status"] == first_standby.get_events()[-1].status == "CANCELLED"
    assert "nothing to take over" in second_standby.wait().output
    assert not list(local_cluster.store.list_job_keys(leader.job_id, "log"))
    assert "is cancelled already" in local_cluster.start_command("cancel", leader.job_id).wait(2).output


def test_single_worker_job_keeps_optimizer_state_across_workers(local_cluster, hold):
    job = FIXED_JOB | {
        "resources": {"workers": 1},
        "distributed": {"batches_per_work_unit": 16, "num_workunits_per_update": 1},
    }
    local_cluster.ensure_workers("cpu")
    expected_weights = local_cluster.run_job(job).load_weights()
    run = start_held_job(local_cluster, hold, job)
    hold.wait_for_iterations(run, 1)
    local_cluster.ensure_workers("pi")
    hold.release()
    assert_completes_with_weights(run, expected_weights)
    assert len({unit.worker for unit in run.get_units()}) == 2
    assert all(unit.result["optimizer"] for unit in run.get_units())
