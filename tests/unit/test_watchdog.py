from gradchord.coordinator.domain.planning import Plan
from gradchord.coordinator.domain.records import DispatchedUnit
from gradchord.coordinator.iteration.watchdog import AbandonReason, RoundMonitor
from gradchord.coordinator.verification.member_policy import MemberPolicy
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.models.recipe import Tuning
from gradchord.tasks.messages import Heartbeat, MachineInfo, TaskResult, Throughput, UpdateResult
from gradchord.tasks.transfer import describe_blob

MACHINE = MachineInfo(host="host", device="cpu", gpus=0, cores=1, memory_bytes=1)


class RoundFixture:
    """Two units were dispatched at 0 s, and the other one completed at 1 s."""

    def __init__(self, quorum=None, member=None):
        self.registry = WorkerRegistry()
        self.registry.track_units(["unit"])
        units = [
            DispatchedUnit(
                name, 0, f"cpu.{name}" if member else "cpu", [], member if name == "unit" else None
            )
            for name in ("unit", "other")
        ]
        plan = Plan([], Tuning(8, 0.1), 1.0, 1.0, quorum)
        self.monitor = RoundMonitor(plan, units, MemberPolicy(self.registry), dispatched_at=0)
        costs = {"bytes_down": 0, "download_seconds": 0, "compute_seconds": 0, "upload_seconds": 0}
        result = UpdateResult(samples=8, steps=1, losses={}, codec="int4", update=describe_blob(b""), **costs)
        self.monitor.add_results([TaskResult(unit_id="other", worker="other", outcome=result)], now=1)

    def add_heartbeat(self, now, transfer_seconds=0.05, unit_id="unit", **fields):
        throughput = Throughput(samples_per_second=1, transfer_seconds=transfer_seconds)
        heartbeat = Heartbeat(
            name="a", queues=("cpu",), machine=MACHINE, unit_id=unit_id, throughput=throughput, **fields
        )
        self.registry.record_heartbeat(heartbeat, now)
        return self

    def get_reason(self, now):
        return self.monitor.find_units_to_abandon(self.registry, now).get("unit")


def test_silent_worker_on_a_fast_link_times_out_within_five_seconds():
    fixture = RoundFixture(quorum=2).add_heartbeat(0)
    assert (fixture.get_reason(3.9), fixture.get_reason(4.5)) == (None, AbandonReason.DIED)


def test_disconnected_workers_unit_is_abandoned_immediately():
    fixture = RoundFixture(quorum=2).add_heartbeat(0)
    fixture.registry.remove_worker("a")
    assert fixture.get_reason(0.1) is AbandonReason.DIED


def test_slow_unit_is_late_unless_the_quorum_needs_it():
    assert RoundFixture(quorum=2).add_heartbeat(3600).get_reason(3600.5) is None
    assert RoundFixture().add_heartbeat(2).get_reason(2) is AbandonReason.LATE


def test_uploading_worker_may_miss_heartbeats():
    assert RoundFixture().add_heartbeat(3600, uploading=True).get_reason(3600.5) is None
    assert RoundFixture().add_heartbeat(1, transfer_seconds=13, uploading=True).get_reason(25) is None
    assert RoundFixture().add_heartbeat(1, transfer_seconds=0, uploading=True).get_reason(50) is None


def test_unit_that_an_idle_worker_has_not_taken_is_lost():
    fixture = RoundFixture(quorum=2).add_heartbeat(0, unit_id=None).add_heartbeat(2, unit_id=None)
    assert (fixture.get_reason(2), fixture.get_reason(2.5)) == (None, AbandonReason.LOST)


def test_units_beyond_the_quorum_are_surplus():
    assert RoundFixture(quorum=1).add_heartbeat(1).get_reason(1) is AbandonReason.SURPLUS


def test_member_that_reports_being_busy_still_times_out():
    for quorum in None, 2:
        fixture = RoundFixture(quorum, member="ada")
        assert fixture.add_heartbeat(7, uploading=True).get_reason(7) is None
        assert fixture.add_heartbeat(9, uploading=True).get_reason(9) is AbandonReason.OVERDUE
