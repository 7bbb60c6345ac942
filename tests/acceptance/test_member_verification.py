"""Members that send corrupt updates: rejection, clipping, quarantine, and replay after a restart."""

import signal
from functools import partial

import pytest

from gradchord.tasks.replica import Replica
from tests.acceptance.job_specs import ENDLESS_JOB
from tests.acceptance.member_credit import get_credit
from tests.support.byzantine import corrupt_updates
from tests.support.processes import wait_until

JOB = ENDLESS_JOB | {"model": {"name": "mlp", "width": 32}}


@pytest.fixture
def service(gateway_service):
    return gateway_service


@pytest.mark.parametrize("kinds", [("nan", "flipped", "zeros"), ("noise", "scaled", "replay")], ids="-".join)
def test_corrupt_updates_quarantine_only_their_senders(service, kinds):
    honest_handles = [f"{kinds[0]}-honest-{index}" for index in range(4)]
    for handle in honest_handles:
        service.add_member(service.create_invite(handle))
    corrupt_workers = {
        kind: service.add_member(service.create_invite(kind), inject_fault=partial(corrupt_updates, kind))
        for kind in kinds
    }
    service.wait_for_workers(7)
    job_id = service.submit(JOB | {"distributed": {"batches_per_work_unit": 8}})
    for handle, worker in corrupt_workers.items():
        worker.wait_for_output("its member is quarantined")
        credit = get_credit(service, handle)
        assert credit.units == 0 and credit.rejected_units >= 3
        members_output = service.start_command("members").wait().output
        assert f"{handle} ({handle}) is quarantined: 3 of its updates failed" in members_output
    for handle in honest_handles:
        query = "SELECT 1 FROM findings WHERE member = :handle AND kind = 'passed'"
        wait_until(partial(service.execute_sql, query, handle=handle))
        credit = get_credit(service, handle)
        assert (credit.status, credit.rejected_units) == ("active", 0)
    [(mean_honest_weight,)] = service.execute_sql(
        "SELECT avg(weight) FROM work_units WHERE member LIKE '%honest%'"
    )
    assert mean_honest_weight > 0.95
    query = "SELECT member, max(weight) FROM work_units WHERE job_id = :id GROUP BY member"
    max_weights = dict(service.execute_sql(query, id=job_id))
    if "nan" in kinds:
        assert max_weights["nan"] is None  # units were assigned, and none was aggregated
    else:
        assert max_weights["scaled"] < 0.01

    service.start_command("pardon", kinds[1], "--credit").wait()
    assert get_credit(service, kinds[1]).units > 0
    service.wait_for_iterations(job_id)


def record_replica_digests(path):
    """Append the replica's iteration and digest to `path` after each delta that this process applies."""
    apply_delta = Replica.apply_delta

    def apply_and_record(replica, delta, codec):
        apply_delta(replica, delta, codec)
        with path.open("a") as file:
            file.write(f"{replica.iteration} {replica.compute_digest()}\n")

    Replica.apply_delta = apply_and_record


def read_replica_digests(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {int(iteration): digest for iteration, digest in map(str.split, lines)}


@pytest.mark.parametrize("method", ["mean", "median"])
def test_replay_of_clipped_updates_matches_worker_replicas(service, method, tmp_path):
    worker_path, replay_path = tmp_path / "worker-digests", tmp_path / "replay-digests"
    for handle in f"{method}-a", f"{method}-b":
        service.add_member(
            service.create_invite(handle), inject_fault=partial(record_replica_digests, worker_path)
        )
    scaled_handle, trusted_handle = f"{method}-scaled", f"{method}-trusted"
    service.add_member(service.create_invite(scaled_handle), inject_fault=partial(corrupt_updates, "scaled"))
    trusted_worker = service.add_member(
        service.create_invite(trusted_handle, "--own"), inject_fault=partial(corrupt_updates, "zeros")
    )
    service.wait_for_workers(4)
    job = JOB | {
        "aggregation": {"method": method, "spot_checks": 0},
        "checkpointing": {"every_n_steps": 10**6},
        "distributed": {"batches_per_work_unit": 4},
    }
    job_id = service.submit(job)
    query = "SELECT min(iteration) FROM work_units WHERE job_id = :id AND weight < 0.01"
    first_clipped_iteration = wait_until(lambda: service.execute_sql(query, id=job_id)[0][0])
    wait_until(lambda: max(read_replica_digests(worker_path), default=0) >= first_clipped_iteration + 5)
    service.up_process.send_signal(signal.SIGKILL)
    service.up_process.wait(-signal.SIGKILL)
    worker_digests = read_replica_digests(worker_path)

    service.start(partial(record_replica_digests, replay_path))
    service.wait_for_iterations(job_id, 5)
    replay_digests = read_replica_digests(replay_path)
    assert {iteration: replay_digests[iteration] for iteration in worker_digests} == worker_digests
    query = "SELECT member, min(weight) FROM work_units WHERE job_id = :id GROUP BY member"
    min_weights = dict(service.execute_sql(query, id=job_id))
    assert min_weights[scaled_handle] < 0.01 and min_weights[trusted_handle] == 1
    assert trusted_worker.process.poll() is None
