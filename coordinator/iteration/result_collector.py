"""From a round's task results to the aggregate of its valid updates."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from gradchord.coordinator.domain.planning import Plan
from gradchord.coordinator.domain.records import CompletedUnit, DispatchedUnit
from gradchord.coordinator.iteration.aggregate import MeanAggregator
from gradchord.coordinator.iteration.commit import TrainingState
from gradchord.coordinator.iteration.policy import UpdatePolicy
from gradchord.coordinator.iteration.update_log import UpdateError, UpdateSpool
from gradchord.coordinator.workers.job_pool import JobWorkerPool
from gradchord.tasks.messages import TaskFailure, TaskResult, UpdateResult, WorkUnit
from gradchord.tasks.payloads import InvalidPayloadError


@dataclass
class PendingIteration:
    """The uncommitted iteration. It takes several rounds if it needs a unit that was lost."""

    plan: Plan
    completed: dict[int, CompletedUnit] = field(default_factory=dict)
    """By position."""
    messages: dict[str, WorkUnit] = field(default_factory=dict)

    @property
    def has_quorum(self) -> bool:
        return len(self.completed) >= (self.plan.quorum or 1)

    def list_completed(self) -> list[CompletedUnit]:
        return [self.completed[position] for position in sorted(self.completed)]


class ResultCollector:
    def __init__(self, state: TrainingState, pool: JobWorkerPool, policy: UpdatePolicy) -> None:
        self._state = state
        self._pool = pool
        self._policy = policy

    def add_results(
        self, iteration: PendingIteration, units: list[DispatchedUnit], results: Mapping[str, TaskResult]
    ) -> None:
        for unit in units:
            worker, outcome, message = (
                results[unit.id].worker,
                results[unit.id].outcome,
                iteration.messages[unit.id],
            )
            if worker is None or not self._policy.accepts_results(unit):
                continue
            if isinstance(outcome, UpdateResult):
                completed = CompletedUnit(unit, worker, outcome)
                expected_size = self._state.model.get_update_size(message.codec, message.sends_buffers)
                if reason := self._policy.validate_result(completed, message, expected_size):
                    self._reject_update(completed, InvalidPayloadError(reason))
                else:
                    iteration.completed[unit.position] = completed
                continue
            no_update = TaskFailure(kind="failed", reason="the result has no update")
            self._pool.record_failure(worker, outcome if isinstance(outcome, TaskFailure) else no_update)
            if self._pool.has_failed_repeatedly(worker):
                self._policy.review_repeated_failure(unit, message)

    def aggregate_updates(
        self, iteration: PendingIteration, lr: float
    ) -> tuple[MeanAggregator, list[CompletedUnit]] | None:
        """Drop the invalid updates. Return the aggregate of the others, or None if they are too few."""
        state, units = self._state, iteration.list_completed()
        with ExitStack() as stack:
            spool = None
            if any(completed.unit.needs_inspection for completed in units):
                spool = stack.enter_context(UpdateSpool(state.model.replica, state.temporary_directory))
            aggregator = self._import_updates(iteration, units, spool)
            if not iteration.has_quorum:
                return None
            weighted = self._policy.weight_updates(iteration.list_completed(), iteration.messages, lr)
            if len(weighted) == len(units) and all(completed.weight == 1 for completed in weighted):
                return aggregator, weighted
            del aggregator  # frees its memory first
            updates = map(spool.read_update, weighted) if spool else state.update_log.read_updates(weighted)
            return state.aggregate_updates(weighted, updates), weighted

    def _import_updates(
        self, iteration: PendingIteration, units: list[CompletedUnit], spool: UpdateSpool | None
    ) -> MeanAggregator:
        """Aggregate in one pass. The result is usable only if no update is rejected or clipped."""
        aggregator = self._state.create_aggregator(units)
        errors: list[tuple[CompletedUnit, UpdateError]] = []
        for completed, upload in zip(units, self._state.update_log.import_uploads(units), strict=True):
            if isinstance(upload, Exception):
                errors.append((completed, upload))
                continue
            (content, update), result = upload, completed.result
            aggregator.add_update(update, result.codec, result.samples, result.steps)
            if spool:
                spool.append_update(completed, content)
            decoded = aggregator.last_decoded
            if decoded is not None and (
                reason := self._policy.inspect_update(completed, decoded, update.buffers)
            ):
                errors.append((completed, InvalidPayloadError(reason)))
        for completed, error in errors:
            del iteration.completed[completed.unit.position]
            self._reject_update(completed, error)
        return aggregator

    def _reject_update(self, completed: CompletedUnit, error: UpdateError) -> None:
        self._pool.registry.record_timing(completed.worker, None)
        if isinstance(error, InvalidPayloadError):  # a missing or corrupt object may be the store's fault
            self._policy.record_rejection(completed.unit, str(error))
        reason = f"its update was rejected: {error}"[:2000]
        self._pool.record_failure(completed.worker, TaskFailure(kind="failed", reason=reason))
