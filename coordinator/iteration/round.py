"""One job's chords: sending each, and waiting until all of its units have a result or are abandoned."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.broker.relayed_units import ChordHandle
from gradchord.coordinator.domain.clock import Clock
from gradchord.coordinator.domain.planning import Plan
from gradchord.coordinator.domain.records import DispatchedUnit
from gradchord.coordinator.iteration.watchdog import AbandonReason, RoundMonitor
from gradchord.coordinator.workers.heartbeat_consumer import HeartbeatConsumer
from gradchord.coordinator.workers.job_pool import JobWorkerPool
from gradchord.tasks.messages import TaskFailure, TaskResult, WorkUnit

POLL_SECONDS = 0.05


@dataclass
class CallbackQueue:
    """The only state that the callback's thread shares with the job's thread."""

    results: deque[list[TaskResult]] = field(default_factory=deque)
    ready: threading.Event = field(default_factory=threading.Event)

    def put(self, results: list[TaskResult]) -> None:
        self.results.append(results)
        self.ready.set()

    def drain_results(self) -> list[list[TaskResult]]:
        self.ready.clear()
        return [self.results.popleft() for _ in range(len(self.results))]


@dataclass(frozen=True)
class Round:
    plan: Plan
    units: list[DispatchedUnit]
    chord: ChordHandle
    callbacks: CallbackQueue


class RoundExecutor:
    def __init__(
        self, dispatcher: Dispatcher, heartbeats: HeartbeatConsumer, pool: JobWorkerPool, clock: Clock
    ) -> None:
        self.death_count = 0
        """Trusted workers' deaths, until the caller resets it."""
        self._dispatcher = dispatcher
        self._heartbeats = heartbeats
        self._pool = pool
        self._registry = pool.registry
        self._clock = clock
        self._active_unit_ids: set[str] = set()
        self._open_chords: dict[str, ChordHandle] = {}
        self._ended_chords: list[ChordHandle] = []

    def poll_heartbeats(self) -> None:
        self._heartbeats.poll_heartbeats()

    def dispatch_round(self, plan: Plan, units: list[DispatchedUnit], messages: Sequence[WorkUnit]) -> Round:
        callbacks = CallbackQueue()
        self._active_unit_ids.update(unit.id for unit in units)
        self._registry.track_units(unit.id for unit in units)
        chord = self._dispatcher.send(units, messages, callbacks.put)
        self._open_chords[chord.id] = chord
        return Round(plan, units, chord, callbacks)

    def close_round(self, ended: Round) -> None:
        """Its units are revoked with the next round, off the critical path."""
        self._dispatcher.remove_callback(ended.chord)
        if chord := self._open_chords.pop(ended.chord.id, None):
            self._ended_chords.append(chord)

    def wait_for_results(self, current: Round, monitor: RoundMonitor, on_poll: Callable[[], None]) -> None:
        """Return after the chord's callback, which Celery may run twice, late or never."""
        self._revoke_previous_units()
        # A poll costs more with more units, and matters less to long ones.
        interval = POLL_SECONDS * min(10, max(1, len(monitor.units) / 8, 2 * monitor.plan.expected_seconds))
        while not self._poll_round(current, monitor, interval):
            on_poll()
        self.close_round(current)

    def revoke_all_units(self) -> None:
        for chord in self._open_chords.values():
            self._dispatcher.remove_callback(chord)
        self._ended_chords += self._open_chords.values()
        workers = self._registry.workers.values()
        busy_workers = [
            worker.name for worker in workers if self._active_unit_ids.intersection(worker.unit_ids)
        ]
        self._revoke_units(set(self._active_unit_ids), busy_workers)

    def _poll_round(self, current: Round, monitor: RoundMonitor, timeout: float) -> bool:
        """Return whether the round is complete."""
        self._clock.wait(current.callbacks.ready, timeout)
        for results in current.callbacks.drain_results():
            monitor.add_results(results, self._clock.get_time())
            if not monitor.pending_units:
                return True
        self._enforce_deadlines(current.chord, monitor)
        return monitor.is_callback_overdue(self._clock.get_time())

    def _enforce_deadlines(self, chord: ChordHandle, monitor: RoundMonitor) -> None:
        self._heartbeats.poll_heartbeats()
        stored_results = self._dispatcher.fetch_results([unit.id for unit in monitor.pending_units])
        monitor.add_results(stored_results, now := self._clock.get_time())
        reasons = monitor.find_units_to_abandon(self._registry, now)
        abandoned = [(unit, reasons[unit.id]) for unit in monitor.units if unit.id in reasons]
        self.death_count += any(
            reason is AbandonReason.DIED and monitor.policy.is_trusted(unit) for unit, reason in abandoned
        )
        for unit, reason in abandoned:
            failure = TaskFailure(kind="returned", reason=reason.value)
            result = TaskResult(unit_id=unit.id, worker=None, outcome=failure)
            monitor.add_results([result], now)
            self._dispatcher.complete_chord_part(chord, result)
            if reason not in (AbandonReason.LATE, AbandonReason.OVERDUE):
                worker = self._registry.worker_by_unit.get(unit.id)
                self._dispatcher.revoke_units([unit.id], [worker] if worker else [])
            if reason not in (AbandonReason.LATE, AbandonReason.SURPLUS) and not monitor.policy.is_trusted(
                unit
            ):
                failure = TaskFailure(kind="failed", reason=f"a unit was abandoned because {reason.value}")
                self._pool.start_backoff(unit.worker_name, failure)

    def _revoke_previous_units(self) -> None:
        # A late unit cannot be committed, but it may finish: that is how its worker gets measured.
        kept_ids = {unit_id for chord in self._open_chords.values() for unit_id in chord.unit_ids}
        kept_ids.update(unit_id for worker in self._registry.workers.values() for unit_id in worker.unit_ids)
        self._revoke_units(self._active_unit_ids - kept_ids)

    def _revoke_units(self, unit_ids: set[str], workers: Collection[str] = ()) -> None:
        self._registry.untrack_units(unit_ids)
        self._dispatcher.revoke_units(unit_ids, workers, self._ended_chords)
        self._ended_chords = []
        self._active_unit_ids -= unit_ids
