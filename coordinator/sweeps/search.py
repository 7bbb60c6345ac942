"""Suggesting and pruning trials with Optuna.

The study is rebuilt from the trials on every call, so the database is the only persistent state.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from gradchord.config.sweep import EVALUATION_COUNT, Range, TrialValues
from gradchord.coordinator.domain.records import ACTIVE_STATUSES
from gradchord.coordinator.postgres.queries import JobView
from gradchord.coordinator.postgres.sweeps import Sweep

RANDOM_TRIAL_COUNT = 8
MIN_TRIALS_BEFORE_PRUNING = 3

Curve = Sequence[tuple[float, float]]
"""Pairs of (fraction of the trial's samples seen, value of the goal metric)."""

optuna.logging.set_verbosity(optuna.logging.ERROR)


def suggest_trials(sweep: Sweep, trials: Sequence[JobView], count: int) -> list[TrialValues]:
    assert sweep.spec.search
    search = sweep.spec.search
    # `constant_liar` treats running trials as bad ones, so that parallel trials get different values.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=RANDOM_TRIAL_COUNT, seed=search.seed + len(trials), constant_liar=True
    )
    study = _create_study(sweep, sampler=sampler)
    study.add_trials(filter(None, (_convert_trial(sweep, job) for job in trials)))
    return [
        {
            path: dimension[params[path]] if isinstance(dimension, list) else params[path]
            for path, dimension in search.space.items()
        }
        for params in (study.ask(_build_search_space(sweep)).params for _ in range(count))
    ]


def select_trials_to_prune(
    sweep: Sweep, trials: Sequence[JobView], curves: Mapping[str, Curve]
) -> list[JobView]:
    """Return the running trials whose best value is worse than the completed trials' median at that step."""
    study = _create_study(sweep)
    completed = (job for job in trials if job.status == "COMPLETED" and sweep.get_score(job) is not None)
    study.add_trials(
        create_trial(value=sweep.get_score(job), intermediate_values=_interpolate_curve(curves[job.id]))
        for job in completed
    )
    pruner = optuna.pruners.MedianPruner(MIN_TRIALS_BEFORE_PRUNING, n_warmup_steps=EVALUATION_COUNT // 4)
    running = (job for job in trials if job.status == "RUNNING" and not job.wanted and curves[job.id])
    return [
        job
        for job in running
        if curves[job.id][-1][0] < 0.8  # after that, pruning saves little
        and pruner.prune(
            study,
            create_trial(state=TrialState.RUNNING, intermediate_values=_interpolate_curve(curves[job.id])),
        )
    ]


def _create_study(sweep: Sweep, sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    return optuna.create_study(direction="maximize" if sweep.maximizes else "minimize", sampler=sampler)


def _convert_trial(sweep: Sweep, job: JobView) -> FrozenTrial | None:
    """Give a failed trial the worst score. Optuna would ignore it, and suggest diverging values again."""
    assert job.trial
    if job.status in (*ACTIVE_STATUSES, "PAUSED"):
        return _build_frozen_trial(sweep, job, None)
    if job.outcome == "CANCELLED":  # a cancellation carries no information about the values
        return None
    score, worst_score = sweep.get_score(job), -math.inf if sweep.maximizes else math.inf
    return _build_frozen_trial(sweep, job, worst_score if job.status == "FAILED" or score is None else score)


def _build_frozen_trial(sweep: Sweep, job: JobView, score: float | None) -> FrozenTrial:
    """A `score` of None means that the trial is still running."""
    assert sweep.spec.search and job.trial
    values, space = job.trial.values, sweep.spec.search.space
    params = {
        path: dimension.index(values[path]) if isinstance(dimension, list) else values[path]
        for path, dimension in space.items()
    }
    return create_trial(
        state=TrialState.RUNNING if score is None else TrialState.COMPLETE,
        params=params,
        distributions=_build_search_space(sweep),
        value=score,
    )


def _interpolate_curve(curve: Curve) -> dict[int, float]:
    """Iterations differ in size, so trials are compared at fixed fractions of their samples."""
    if not curve:
        return {}
    fractions, values = zip(*curve, strict=True)
    reached_steps = (
        step for step in range(1, EVALUATION_COUNT + 1) if step / EVALUATION_COUNT <= fractions[-1]
    )
    return {step: float(np.interp(step / EVALUATION_COUNT, fractions, values)) for step in reached_steps}


def _build_search_space(sweep: Sweep) -> dict[str, BaseDistribution]:
    assert sweep.spec.search
    return {path: _build_distribution(dimension) for path, dimension in sweep.spec.search.space.items()}


def _build_distribution(dimension: Range | list[object]) -> BaseDistribution:
    if isinstance(dimension, list):  # by index, because a choice may be any JSON value
        return CategoricalDistribution(range(len(dimension)))
    if dimension.is_integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)
