"""Partitioning the next samples into work units for the idle workers. Pure functions of plain values."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.planning import Candidate, OverlapPlan, Plan, PlannedUnit
from gradchord.coordinator.iteration.overlap import OverlapModel
from gradchord.coordinator.iteration.unit_duration import UnitDurationModel, count_effective_workers
from gradchord.models.data.order import Span, count_samples, split_spans
from gradchord.models.recipe import Recipe, Tuning
from gradchord.tasks.messages import Throughput, WireCodec

FIRST_UNIT_SECONDS = 1.0
MIN_ITERATIONS = 8
MIN_OVERLAPPED_ITERATIONS = 12
"""Sparse updates need this many iterations to deliver most of what the workers have learned."""
OVERLAP_TIME_LIMIT_FACTOR = 3
OVERLAP_MARGIN_FACTOR = 1.5
"""Waiting for a slow unit costs little while the other workers have samples left."""
MAX_FIRST_UPDATE_BYTES = 2**18
"""A larger int4 update is not risked on a link that has not been measured."""
OVERPROVISION_FACTOR = 1.25
"""A time-limited unit holds this many times the samples that its worker is expected to compute."""
MIN_THROUGHPUT_FRACTION = 0.9
"""More workers are preferred while they reach this fraction of the best throughput."""


@dataclass(frozen=True)
class PlanningContext:
    commit_seconds: float = 0.0
    iteration: int = 1
    can_overlap: bool = True
    must_overlap: bool = False
    """An overlapped round is in flight, so a blocking one has to wait for it."""
    cycle_seconds: float | None = None
    """The mean time between overlapped commits; None until the job has overlapped."""


@dataclass(frozen=True)
class Planner:
    job: JobSpec
    recipe: Recipe
    total_samples: int
    """In all of the job's epochs."""
    get_update_size: Callable[[WireCodec, bool], int]
    """In bytes, for a codec, with or without the buffers."""

    def plan_iteration(
        self, unassigned: list[Span], candidates: Sequence[Candidate], context: PlanningContext
    ) -> Plan | None:
        """Return None if nothing can be dispatched until the round in flight has completed."""
        if not unassigned:
            return None
        workers = self._select_fastest(candidates)
        if model := self._model_overlap(unassigned, workers, context):
            return self._plan_overlap(unassigned, model, context)
        if context.must_overlap:
            return None
        plan = self._plan_by_time if self.job.mode.is_time_limited else self._plan_by_size
        return plan(unassigned, workers, context.commit_seconds)

    def reassign_units(self, plan: Plan, units: list[PlannedUnit], candidates: Sequence[Candidate]) -> Plan:
        """Give some of the plan's units to the workers that are idle now."""
        unit_size = count_samples(units[0].spans)
        assignees = _assign_units(self._select_fastest(candidates), len(units), unit_size)
        units = [replace(unit, worker=worker.name) for unit, worker in zip(units, assignees, strict=True)]
        seconds = max(worker.estimate_seconds(unit_size) for worker in assignees)
        return replace(plan, units=units, expected_seconds=max(plan.expected_seconds, seconds))

    def _select_fastest(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return sorted(candidates, key=lambda worker: -worker.samples_per_second)[: self.job.resources.workers]

    def _model_overlap(
        self, unassigned: list[Span], workers: list[Candidate], context: PlanningContext
    ) -> OverlapModel | None:
        """Return None if blocking is required, or is expected to be faster."""
        mode = self.job.mode
        if mode.overlap == "never" or not (context.can_overlap and workers[0].throughput):
            return None
        model = OverlapModel(
            workers,
            self._get_tuning(_round_effective_workers(workers), is_overlapped=True).batch_size,
            context.commit_seconds,
            lambda codec: self.get_update_size(codec, False),
            mode.update_codec,
        )
        if mode.overlap == "always":
            return model
        if not (self.recipe.supports_overlap and model.is_feasible(self.recipe.drift_steps)):
            return None
        # Blocking discards what the workers have not sent, so a job that overlaps keeps doing so.
        if context.cycle_seconds is not None or context.must_overlap:
            return model
        worker_count = sum(bool(worker.throughput) for worker in model.select_workers())
        cycle_samples = model.target_seconds * sum(worker.samples_per_second for worker in workers)
        is_long_enough = count_samples(unassigned) >= MIN_OVERLAPPED_ITERATIONS * cycle_samples
        return model if worker_count > 1 and is_long_enough and model.is_transfer_bound() else None

    def _plan_overlap(self, unassigned: list[Span], model: OverlapModel, context: PlanningContext) -> Plan:
        workers = model.select_workers() or list(model.workers[:1])
        tuning = self._get_tuning(_round_effective_workers(workers), is_overlapped=True)
        tuning = replace(tuning, batch_size=model.batch_size)
        cycle_seconds = max(model.min_unit_seconds, context.cycle_seconds or model.expected_seconds)
        sizes = [model.get_unit_size(worker, cycle_seconds) for worker in workers]
        units = self._partition_samples(
            unassigned,
            workers,
            sizes,
            tuning.batch_size,
            lambda worker: model.select_codec(worker.throughput),
        )
        if sum(count_samples(unit.spans) for unit in units) == count_samples(unassigned):
            last_seconds = OVERLAP_TIME_LIMIT_FACTOR * cycle_seconds  # these units leave no remainder
            return Plan(units, tuning, None, last_seconds, None, OverlapPlan(model.delta_codec, 0, True))
        buffer_size = self.get_update_size("int4", True) - self.get_update_size("int4", False)
        sends_buffers = context.iteration % model.get_buffer_interval(buffer_size) == 0
        overlap = OverlapPlan(model.delta_codec, model.min_unit_seconds, sends_buffers)
        return Plan(
            units,
            tuning,
            OVERLAP_TIME_LIMIT_FACTOR * cycle_seconds,
            OVERLAP_MARGIN_FACTOR * cycle_seconds,
            None,
            overlap,
        )

    def _plan_by_size(self, pending: list[Span], workers: list[Candidate], commit_seconds: float) -> Plan:
        batch_count = self.job.distributed.batches_per_work_unit or 1
        quorum = self.job.distributed.num_workunits_per_update
        if quorum is None:
            unit_size = batch_count * self._get_tuning(len(workers)).batch_size
            workers = _drop_stragglers(workers, unit_size, commit_seconds)
        tuning = self._get_tuning(quorum or len(workers))
        unit_size = batch_count * tuning.batch_size
        assignees = _assign_units(workers, quorum, unit_size) if quorum else workers
        units = self._partition_samples(
            pending,
            assignees,
            [unit_size] * len(assignees),
            tuning.batch_size,
            lambda _: self.job.mode.update_codec or "int4",
        )
        expected_seconds = max(worker.estimate_seconds(count_samples(units[0].spans)) for worker in assignees)
        return Plan(units, tuning, None, expected_seconds, quorum and len(units))

    def _plan_by_time(self, pending: list[Span], workers: list[Candidate], commit_seconds: float) -> Plan:
        quorum, max_samples = (
            self.job.distributed.num_workunits_per_update,
            self.total_samples / MIN_ITERATIONS,
        )
        durations = self._model_durations(workers, quorum, commit_seconds)
        if durations and not quorum and durations.is_single_worker_faster:
            workers = [workers[0], *(worker for worker in workers if not worker.throughput)]
            durations = self._model_durations(workers, quorum, commit_seconds)
        seconds = durations.get_unit_seconds(max_samples) if durations else FIRST_UNIT_SECONDS
        if durations:
            workers = [
                worker
                for worker in workers
                if not worker.throughput or durations.fits_one_batch(worker.throughput, seconds)
            ] or workers[:1]
        tuning = self._get_tuning(quorum or _round_effective_workers(workers))
        assignees = [workers[index % len(workers)] for index in range(max(quorum or 0, len(workers)))]
        sizes = []
        for worker in assignees:
            if throughput := worker.throughput:
                compute_seconds = seconds - throughput.transfer_seconds
                sample_count = OVERPROVISION_FACTOR * throughput.samples_per_second * compute_seconds
            else:
                sample_count = min(
                    max_samples / len(assignees), self.recipe.drift_steps * tuning.batch_size / 3
                )
            sizes.append(tuning.batch_size * max(1, math.ceil(sample_count / tuning.batch_size)))
        units = self._partition_samples(
            pending, assignees, sizes, tuning.batch_size, partial(self._select_codec, durations)
        )
        quorum = quorum and min(quorum, len(units))
        if sum(count_samples(unit.spans) for unit in units) == count_samples(pending):
            return Plan(units, tuning, None, 2 * seconds, quorum)  # the last iteration leaves no remainder
        return Plan(units, tuning, seconds, seconds, quorum)

    def _model_durations(
        self, workers: list[Candidate], quorum: int | None, commit_seconds: float
    ) -> UnitDurationModel | None:
        if not (throughputs := _list_throughputs(workers)):
            return None
        batch_size = self._get_tuning(quorum or _round_effective_workers(workers)).batch_size
        return UnitDurationModel(
            throughputs, batch_size, self.recipe.drift_steps, commit_seconds, self.job.mode.is_single_worker
        )

    def _partition_samples(
        self,
        pending: list[Span],
        workers: Sequence[Candidate],
        sizes: list[int],
        batch_size: int,
        select_codec: Callable[[Candidate], WireCodec],
    ) -> list[PlannedUnit]:
        """Units of these sizes; or, if that leaves a short tail, all that remains in the same proportions."""
        remaining = count_samples(pending)
        if remaining < max(1.25 * sum(sizes), sum(sizes) + 2):
            while len(sizes) > 1 and remaining * min(sizes) // sum(sizes) < max(2, batch_size / 2):
                workers, sizes = workers[:-1], sizes[:-1]
            boundaries = [remaining * offset // sum(sizes) for offset in accumulate(sizes, initial=0)]
            sizes = [stop - start for start, stop in pairwise(boundaries)]
        units = []
        for position, (worker, size) in enumerate(zip(workers, sizes, strict=True)):
            spans, pending = split_spans(pending, size)
            units.append(PlannedUnit(position, worker.name, spans, select_codec(worker)))
        return units

    def _select_codec(self, durations: UnitDurationModel | None, worker: Candidate) -> WireCodec:
        int4_size = self.get_update_size("int4", False)
        if durations and worker.throughput:
            is_slow = durations.is_low_bandwidth(worker.throughput, int4_size)
        else:
            is_slow = int4_size > MAX_FIRST_UPDATE_BYTES and not self.job.mode.is_single_worker
        return self.job.mode.update_codec or ("1bit" if is_slow else "int4")

    def _get_tuning(self, worker_count: float, *, is_overlapped: bool = False) -> Tuning:
        """The job's explicit hyperparameters, and the recipe's choice for the rest."""
        recipe, explicit, mode = self.recipe, self.job.hyperparameters, self.job.mode
        if mode.exchanges_gradients:
            tuning = Tuning(recipe.batch_size, recipe.lr)
        else:
            tuning = recipe.tune_overlap(worker_count) if is_overlapped else recipe.tune(worker_count)
        momentum = tuning.outer_momentum if explicit.outer_momentum is None else explicit.outer_momentum
        # Momentum enlarges each step. `tune` lowers its rate for that, and an explicit rate needs the same.
        compensates = explicit.outer_momentum is None and not (mode.is_deterministic or is_overlapped)
        explicit_lr = explicit.lr and explicit.lr * ((1 - momentum) ** 0.5 if compensates else 1)
        return Tuning(
            explicit.batch_size or tuning.batch_size,
            explicit_lr or tuning.lr,
            explicit.outer_lr or tuning.outer_lr,
            momentum,
        )


def _list_throughputs(workers: Sequence[Candidate]) -> list[Throughput]:
    """An unmeasured worker is assumed to match the slowest measured one."""
    measured = [worker.throughput for worker in workers if worker.throughput]
    return measured + measured[-1:] * (len(workers) - len(measured))


def _round_effective_workers(workers: Sequence[Candidate]) -> float:
    """To halves, so that the tuning is stable."""
    throughputs = _list_throughputs(workers)
    return round(2 * count_effective_workers(throughputs)) / 2 if throughputs else len(workers)


def _drop_stragglers(workers: list[Candidate], unit_size: int, commit_seconds: float) -> list[Candidate]:
    """With units of one size, an iteration lasts as long as its slowest worker takes."""
    measured = sorted((w for w in workers if w.throughput), key=lambda w: w.estimate_seconds(unit_size))
    rates = [count / (w.estimate_seconds(unit_size) + commit_seconds) for count, w in enumerate(measured, 1)]
    min_rate = MIN_THROUGHPUT_FRACTION * max(rates, default=0)
    kept_count = max((count for count, rate in enumerate(rates, 1) if rate >= min_rate), default=0)
    return measured[:kept_count] + [worker for worker in workers if not worker.throughput]


def _assign_units(workers: list[Candidate], unit_count: int, unit_size: int) -> list[Candidate]:
    """Give each unit to the worker that would finish it first. An unmeasured one is assumed fastest."""
    seconds = {worker: worker.estimate_seconds(unit_size) for worker in workers}
    default_seconds = 0.99 * min(filter(None, seconds.values()), default=1)
    assigned: Counter[Candidate] = Counter()
    for _ in range(unit_count):
        assigned[min(workers, key=lambda w: (assigned[w] + 1) * (seconds[w] or default_seconds))] += 1
    return list(assigned.elements())
