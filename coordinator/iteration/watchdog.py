"""Every deadline of a round: when to stop waiting for a work unit. Nothing here performs I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from gradchord.coordinator.domain.planning import Plan
from gradchord.coordinator.domain.records import DispatchedUnit
from gradchord.coordinator.iteration.policy import UpdatePolicy
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.tasks.messages import TaskResult, UpdateResult

PICKUP_TIMEOUT_SECONDS = 2.0
LATE_FACTOR = 1.3
LATE_MARGIN_SECONDS = 0.25
CALLBACK_TIMEOUT_SECONDS = 1.0
"""Once every result is stored, the round completes after this long even without the chord's callback."""


class AbandonReason(Enum):
    DIED = "its worker disconnected"
    LOST = "no worker has it"
    LATE = "it was late"
    OVERDUE = "it exceeded its timeout"
    SURPLUS = "the quorum was reached without it"


@dataclass
class RoundMonitor:
    """The results and deadlines of one chord."""

    plan: Plan
    units: list[DispatchedUnit]
    policy: UpdatePolicy
    dispatched_at: float
    earlier_result_count: int = 0
    """Units of this iteration that completed in earlier rounds."""
    results: dict[str, TaskResult] = field(default_factory=dict)
    first_result_at: float | None = None
    last_result_at: float | None = None

    @property
    def pending_units(self) -> list[DispatchedUnit]:
        return [unit for unit in self.units if unit.id not in self.results]

    def add_results(self, results: Iterable[TaskResult], now: float) -> None:
        """Only a unit's first result is kept."""
        pending_ids = {unit.id for unit in self.pending_units}
        for result in results:
            if result.unit_id in pending_ids:
                self.results.setdefault(result.unit_id, result)
        pending = self.pending_units
        if self.first_result_at is None and self.policy.can_start_deadline(self._list_completed(), pending):
            self.first_result_at = now
        if self.last_result_at is None and not pending:
            self.last_result_at = now

    def is_callback_overdue(self, now: float) -> bool:
        return self.last_result_at is not None and now - self.last_result_at > CALLBACK_TIMEOUT_SECONDS

    def find_units_to_abandon(self, registry: WorkerRegistry, now: float) -> dict[str, AbandonReason]:
        if self.plan.quorum and self.earlier_result_count + len(self._list_completed()) >= self.plan.quorum:
            return {unit.id: AbandonReason.SURPLUS for unit in self.pending_units}
        stalled_queues = self._find_stalled_queues(registry, now)
        return {
            unit.id: reason
            for unit in self.pending_units
            if (reason := self._check_unit(unit, registry, stalled_queues, now))
        }

    def _list_completed(self) -> list[DispatchedUnit]:
        return [
            unit
            for unit in self.units
            if unit.id in self.results and isinstance(self.results[unit.id].outcome, UpdateResult)
        ]

    def _check_unit(
        self, unit: DispatchedUnit, registry: WorkerRegistry, stalled_queues: set[str], now: float
    ) -> AbandonReason | None:
        name, elapsed = registry.worker_by_unit.get(unit.id), now - self.dispatched_at
        worker = registry.workers.get(name) if name else None
        if name and (worker is None or worker.is_silent(now)):
            return AbandonReason.DIED
        queue_length = sum(other.queue == unit.queue for other in self.units)
        has_results = bool(self.first_result_at or self.earlier_result_count)
        timeout = self.policy.get_unit_timeout(
            unit, queue_length * self._expected_seconds, has_results=has_results
        )
        if elapsed > timeout:
            return AbandonReason.OVERDUE
        if worker and unit.id in worker.unit_ids:
            if worker.is_uploading and worker.unit_id == unit.id:
                return None
        elif unit.queue in stalled_queues:
            return AbandonReason.LOST
        if self.plan.quorum or self.first_result_at is None:
            return None
        return (
            AbandonReason.LATE
            if elapsed > LATE_FACTOR * self._expected_seconds + LATE_MARGIN_SECONDS
            else None
        )

    @property
    def _expected_seconds(self) -> float:
        return max(self.plan.expected_seconds, (self.first_result_at or 0) - self.dispatched_at)

    def _find_stalled_queues(self, registry: WorkerRegistry, now: float) -> set[str]:
        """Those with no live worker, or with one idle for so long that they must be empty."""
        consumed, empty = set(), set()
        for worker in registry.list_available(now):
            consumed.update(worker.queues)
            idle_seconds = 0 if worker.unit_id else now - max(worker.idle_since, self.dispatched_at)
            if idle_seconds > PICKUP_TIMEOUT_SECONDS + 2 * worker.transfer_seconds:
                empty.update(worker.queues)
        return empty | ({unit.queue for unit in self.units} - consumed)
