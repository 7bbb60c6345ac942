"""The order and time limits of the trials. A trial that already has a result is skipped."""

import math
import statistics
import time
from dataclasses import dataclass
from itertools import product

from benchmarks.comparison.baselines.registry import BASELINES, run_baseline
from benchmarks.comparison.cluster import build_cluster
from benchmarks.comparison.deployment import DeploymentConfig, deploy_gradchord
from benchmarks.comparison.results import GRADCHORD, Result, Results
from benchmarks.comparison.runner import TrialRunner
from benchmarks.comparison.scenarios import SCENARIOS, Scenario
from benchmarks.comparison.trial import Limits
from benchmarks.comparison.tuning import TunedConfig, select_config
from benchmarks.workloads import Workload

GRADCHORD_TIME_FACTOR = 3.0
"""A baseline is stopped at this multiple of gradchord's time."""
BEST_BASELINE_TIME_FACTOR = 1.25
"""On the first seed, also at this multiple of the best baseline's. Only those within it run more seeds."""
MIN_SAMPLE_FRACTION = 0.7
"""The smallest fraction of its tuning trial's samples with which a baseline may reach the target."""


@dataclass(frozen=True)
class TrialSchedule:
    workloads: list[Workload]
    scenarios: list[Scenario]
    systems: list[str]
    seeds: list[int]
    timeout_seconds: float
    deadline: float = math.inf
    """No trial starts after this `time.monotonic` value."""

    def is_expired(self) -> bool:
        return time.monotonic() > self.deadline

    def get_seeds(self, workload: Workload) -> list[int]:
        return self.seeds[:1] if workload.target is None else self.seeds


def run_gradchord_trials(
    schedule: TrialSchedule, runner: TrialRunner, results: Results, config: DeploymentConfig
) -> None:
    for scenario in schedule.scenarios:
        missing = [
            (workload, seed)
            for workload in schedule.workloads
            for seed in schedule.get_seeds(workload)
            if not _find_results(results, workload, scenario, system=GRADCHORD, seed=seed)
        ]
        if not missing or schedule.is_expired():
            continue
        with (
            build_cluster(scenario) as cluster,
            deploy_gradchord(cluster, config) as deployment,
        ):
            for workload, seed in missing:
                if not schedule.is_expired():
                    trial = runner.create_trial(workload, cluster, GRADCHORD, None, seed)
                    results.add_result(
                        runner.run_trial(trial, deployment.run_trial, Limits(schedule.timeout_seconds))
                    )


def run_baseline_trials(
    schedule: TrialSchedule, runner: TrialRunner, results: Results, tuning_results: Results
) -> None:
    """Run seed by seed, so that an interrupted run fills every cell, and the predicted fastest first."""
    for seed, workload, scenario in product(schedule.seeds, schedule.workloads, schedule.scenarios):
        configs = {
            system: select_config(workload, runner.get_data(workload), system, scenario, tuning_results)
            for system in schedule.systems
            if system != GRADCHORD and seed in schedule.get_seeds(workload)
        }
        for system, config in sorted(configs.items(), key=lambda item: item[1].seconds):
            trial_scenario = SCENARIOS["lan"] if BASELINES[system].is_link_independent else scenario
            if schedule.is_expired() or _find_results(
                results, workload, trial_scenario, system=system, seed=seed
            ):
                continue
            if limits := _get_limits(schedule, results, workload, scenario, system, seed, config):
                with build_cluster(trial_scenario) as cluster:
                    trial = runner.create_trial(workload, cluster, system, config.hyperparameters, seed)
                    results.add_result(runner.run_trial(trial, run_baseline, limits))


def _get_limits(
    schedule: TrialSchedule,
    results: Results,
    workload: Workload,
    scenario: Scenario,
    system: str,
    seed: int,
    config: TunedConfig,
) -> Limits | None:
    """Return None if the baseline was too slow on the first seed to run with `seed`."""
    seconds = schedule.timeout_seconds
    if workload.target is None:
        return Limits(seconds)
    first_seed_seconds = {
        result.system: result.seconds
        for name, baseline in BASELINES.items()
        for result in _find_results(
            results, workload, SCENARIOS["lan"] if baseline.is_link_independent else scenario, system=name
        )
        if result.reached and result.seed == schedule.seeds[0]
    }
    max_seconds = BEST_BASELINE_TIME_FACTOR * min(first_seed_seconds.values(), default=math.inf)
    if seed != schedule.seeds[0] and (
        system not in first_seed_seconds or first_seed_seconds[system] > max_seconds
    ):
        return None
    if not BASELINES[system].is_link_independent:  # otherwise, one trial represents every link
        if gradchord_seconds := [
            r.seconds for r in _find_results(results, workload, scenario, system=GRADCHORD) if r.reached
        ]:
            seconds = min(seconds, GRADCHORD_TIME_FACTOR * statistics.median(gradchord_seconds))
        if seed == schedule.seeds[0]:
            seconds = min(seconds, max_seconds)
    return Limits(seconds, required_samples=MIN_SAMPLE_FRACTION * config.samples)


def _find_results(
    results: Results, workload: Workload, scenario: Scenario, **filters: object
) -> list[Result]:
    matches = results.find_results(
        workload=workload.name, target=workload.target, scenario=scenario.name, **filters
    )
    return [result for result in matches if result.outcome != "failed"]
