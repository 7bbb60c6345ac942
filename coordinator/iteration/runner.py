"""The sequence of an iteration, on the job's thread: plan, dispatch, wait, aggregate, commit.

A blocking job has one round in flight. An overlapped job has two, so that its workers train on the newer
round while the older one is uploaded and committed.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradchord.config.errors import GradchordError
from gradchord.coordinator.domain.clock import Clock
from gradchord.coordinator.domain.planning import Plan
from gradchord.coordinator.domain.records import DispatchedUnit
from gradchord.coordinator.iteration.commit import TrainingState
from gradchord.coordinator.iteration.plan import Planner, PlanningContext
from gradchord.coordinator.iteration.policy import UpdatePolicy
from gradchord.coordinator.iteration.result_collector import PendingIteration, ResultCollector
from gradchord.coordinator.iteration.round import Round, RoundExecutor
from gradchord.coordinator.iteration.unit_builder import WorkUnitBuilder
from gradchord.coordinator.iteration.watchdog import RoundMonitor
from gradchord.coordinator.workers.job_pool import MAX_WORKER_DEATHS, JobWorkerPool
from gradchord.models.data.order import Span, find_gaps, merge_spans

SMOOTHING = 0.25


@dataclass
class IterationRunner:
    planner: Planner
    pool: JobWorkerPool
    builder: WorkUnitBuilder
    rounds: RoundExecutor
    state: TrainingState
    policy: UpdatePolicy
    clock: Clock
    _open_rounds: deque[tuple[PendingIteration, Round]] = field(default_factory=deque, init=False)
    _partial_iteration: PendingIteration | None = field(default=None, init=False)
    _last_overlapped_units: list[DispatchedUnit] = field(default_factory=list, init=False)
    """A worker that was late with one still needs its next unit, whose arrival ends its current one."""
    _training_started_at: float | None = field(default=None, init=False)
    _dispatch_seconds: float = field(default=0.0, init=False)
    _commit_seconds: float = field(default=0.0, init=False)
    _cycle_seconds: float | None = field(default=None, init=False)
    """The mean time between commits, once the job has overlapped."""

    @property
    def pending_spans(self) -> list[Span]:
        """The samples that no committed unit has computed."""
        return find_gaps(self.state.last_commit.seen, self.planner.total_samples)

    def run_round(self, on_dispatched: Callable[[], None], on_poll: Callable[[], None]) -> bool:
        """Dispatch what the workers can take, and complete the oldest round. Return False if none."""
        try:
            self.rounds.poll_heartbeats()
            self.policy.apply_findings()
            while len(self._open_rounds) < 2 and self._dispatch_round():
                pass
            if not self._open_rounds:
                return False
            iteration, oldest = self._open_rounds[0]
            monitor = RoundMonitor(
                self._get_monitored_plan(),
                oldest.units,
                self.policy,
                self.clock.get_time(),
                len(iteration.completed),
            )
            on_dispatched()
            self.rounds.wait_for_results(oldest, monitor, on_poll)
            self._open_rounds.popleft()
            self._last_overlapped_units = oldest.units if oldest.plan.overlap and self._open_rounds else []
            self._complete_round(iteration, monitor)
        except BaseException:
            self._discard_rounds()
            raise
        return True

    def _dispatch_round(self) -> bool:
        started_at = self.clock.get_time()
        if not (planned := self._plan_round()):
            return False
        (iteration, plan), number = planned, self.state.last_commit.iteration + 1 + len(self._open_rounds)
        units = self.pool.route_units(plan.units, allow_shared=not plan.overlap)
        weights = self.state.weight_store.build_manifest(
            {self.pool.get_held_iteration(unit.worker) for unit in plan.units}
        )
        messages = self.builder.build_messages(iteration.plan, units, weights, number)
        iteration.messages.update((message.id, message) for message in messages)
        if self._training_started_at is None:
            self._training_started_at = self.clock.get_time() - self.state.last_commit.train_seconds
        self._open_rounds.append((iteration, self.rounds.dispatch_round(plan, units, messages)))
        self._dispatch_seconds = _update_moving_average(
            self._dispatch_seconds, self.clock.get_time() - started_at
        )
        self.state.record_dispatch(units, number)
        return plan.overlap is not None

    def _plan_round(self) -> tuple[PendingIteration, Plan] | None:
        open_units = [unit for _, each in self._open_rounds for unit in each.units]
        allowed_ids = {unit.id for unit in (*open_units, *self._last_overlapped_units)}
        if not (workers := self.pool.list_candidates(allowed_ids)):
            return None
        iteration, self._partial_iteration = self._partial_iteration, None
        if iteration:
            missing = [unit for unit in iteration.plan.units if unit.position not in iteration.completed]
            return iteration, self.planner.reassign_units(iteration.plan, missing, workers)
        assigned = merge_spans(
            [*self.state.last_commit.seen, *(span for unit in open_units for span in unit.spans)]
        )
        context = PlanningContext(
            commit_seconds=self._commit_seconds + self._dispatch_seconds,
            iteration=self.state.last_commit.iteration + 1 + len(self._open_rounds),
            can_overlap=self.pool.are_all_trusted(),
            must_overlap=bool(self._open_rounds),
            cycle_seconds=self._cycle_seconds,
        )
        plan = self.planner.plan_iteration(find_gaps(assigned, self.planner.total_samples), workers, context)
        return (PendingIteration(plan), plan) if plan else None

    def _get_monitored_plan(self) -> Plan:
        """An overlapped unit ends when the next one arrives. Without one, it runs to its time limit."""
        plan, newest = self._open_rounds[0][1].plan, self._open_rounds[-1][1].plan
        if plan.overlap and plan.time_limit_seconds and (newest is plan or not newest.time_limit_seconds):
            return replace(plan, expected_seconds=plan.time_limit_seconds)
        return plan

    def _complete_round(self, iteration: PendingIteration, monitor: RoundMonitor) -> None:
        """Commit if enough units completed. Otherwise the next round sends the rest."""
        if self._try_commit(iteration, monitor):
            self.rounds.death_count = 0
            if iteration.plan.overlap:
                cycle_seconds = self.clock.get_time() - monitor.dispatched_at + self._dispatch_seconds
                self._cycle_seconds = _update_moving_average(
                    self._cycle_seconds or cycle_seconds, cycle_seconds
                )
            return
        self._discard_rounds()  # a later round was numbered on the assumption that this one commits
        if self.rounds.death_count >= MAX_WORKER_DEATHS:
            raise GradchordError(
                f"workers died on this iteration {MAX_WORKER_DEATHS} times; is their memory too small?"
            )
        self._partial_iteration = iteration if iteration.completed else None

    def _try_commit(self, iteration: PendingIteration, monitor: RoundMonitor) -> bool:
        assert self._training_started_at is not None
        started_at, collector = self.clock.get_time(), ResultCollector(self.state, self.pool, self.policy)
        progress = self.state.last_commit.samples_seen / self.planner.total_samples
        plan = iteration.plan
        tuning = replace(plan.tuning, lr=plan.tuning.lr * self.planner.recipe.schedule(progress))
        collector.add_results(iteration, monitor.units, monitor.results)
        if not (iteration.has_quorum and (aggregate := collector.aggregate_updates(iteration, tuning.lr))):
            return False
        (aggregator, units), train_seconds = aggregate, self.clock.get_time() - self._training_started_at
        delta_codec = plan.overlap.delta_codec if plan.overlap else None
        self.state.commit_iteration(aggregator, units, tuning, train_seconds, delta_codec)
        self.pool.record_commit(completed.worker for completed in units)
        self._commit_seconds = _update_moving_average(
            self._commit_seconds, self.clock.get_time() - started_at
        )
        return True

    def _discard_rounds(self) -> None:
        while self._open_rounds:
            self.rounds.close_round(self._open_rounds.pop()[1])


def _update_moving_average(average: float, value: float) -> float:
    return average + SMOOTHING * (value - average)
