"""Tuning the baselines with real trials on an unshaped link, to predict each link's best hyperparameters.

A trial records samples, CPU time and bytes, none of which depends on the machine's load.
"""

import math
from pathlib import Path
from typing import NamedTuple

from benchmarks.comparison.baselines.registry import BASELINES, run_baseline
from benchmarks.comparison.cluster import Cluster, build_cluster
from benchmarks.comparison.results import Hyperparameters, Result, Results
from benchmarks.comparison.runner import TrialRunner
from benchmarks.comparison.scenarios import SCENARIOS, UNIFORM_CORES, Scenario
from benchmarks.comparison.trial import Limits
from benchmarks.workloads import DecodedDataset, Workload

TUNING_FILE = Path(__file__).with_name("tuning.jsonl")
TUNING_SEED = 100
"""Distinct from the seeds of the comparison."""
MAX_SEARCH_STEPS = 3
MIN_BATCH_SIZE = 4
TIMEOUT_SECONDS = 300
MAX_SCHEDULE_FRACTION = 0.85
"""The fraction of the learning rate schedule after which a trial is stopped."""


class TunedConfig(NamedTuple):
    """A baseline's hyperparameters for one link, with the predicted seconds and samples to the target."""

    hyperparameters: Hyperparameters
    seconds: float = math.inf
    samples: int = 0


def predict_seconds(result: Result, scenario: Scenario) -> float:
    """The seconds that the trial would take to reach its target in this scenario."""
    if not result.reached:
        return math.inf
    baseline, (cpu, sent, received) = BASELINES[result.system], result.usage
    if baseline.is_single_worker:
        return result.samples / 1000 * cpu / scenario.worker_cores[0]
    up, down = scenario.mbits or (math.inf, math.inf)
    transfer = (sent / up + received / down) * 8e-6
    if baseline.is_overlapped:
        return result.samples / 1000 * max(cpu * len(UNIFORM_CORES) / sum(scenario.worker_cores), transfer)
    return result.samples / 1000 * (cpu / min(scenario.worker_cores) + transfer)


def select_config(
    workload: Workload, data: DecodedDataset, system: str, scenario: Scenario, tuning_results: Results
) -> TunedConfig:
    candidates = tuning_results.find_results(workload=workload.name, target=workload.target, system=system)
    if candidates:
        best = min(candidates, key=lambda result: _get_rank_key(workload, result, scenario))
        assert best.hyperparameters
        return TunedConfig(
            best.hyperparameters, predict_seconds(best, scenario), best.samples if best.reached else 0
        )
    baseline = BASELINES[system]
    if baseline.starts_from:
        hyperparameters = select_config(
            workload, data, baseline.starts_from, SCENARIOS["lan"], tuning_results
        ).hyperparameters
    else:
        tuning = data.build_recipe(workload).tune(1 if baseline.is_single_worker else len(UNIFORM_CORES))
        hyperparameters = Hyperparameters(lr=tuning.lr, batch_size=tuning.batch_size)
    defaults = {name: values[0] for name, values in baseline.choices.items()}
    return TunedConfig(
        Hyperparameters(lr=hyperparameters.lr, batch_size=hyperparameters.batch_size, **defaults)
    )


def tune_baseline(runner: TrialRunner, workload: Workload, system: str, tuning_results: Results) -> None:
    """Start from gradchord's defaults, and double or halve each hyperparameter while the result improves."""
    baseline = BASELINES[system]
    with build_cluster(Scenario("tuning", (1,) if baseline.is_single_worker else UNIFORM_CORES)) as cluster:
        search = _Search(runner, workload, system, cluster, tuning_results)
        if "rank" in baseline.choices:  # at too low a rank, no learning rate reaches the target
            search.search_choices("rank")
        search.search_scale("lr", (2, 0.5), sample_factor=1)
        if not baseline.starts_from:
            search.search_scale("batch_size", (0.5, 2), sample_factor=1.5)
        for name in filter("rank".__ne__, baseline.choices):
            search.search_choices(name)


class _Search:
    def __init__(
        self, runner: TrialRunner, workload: Workload, system: str, cluster: Cluster, tuning_results: Results
    ):
        self._runner, self._workload, self._system = runner, workload, system
        self._cluster, self._tuning_results = cluster, tuning_results
        initial = select_config(workload, runner.get_data(workload), system, SCENARIOS["lan"], tuning_results)
        self._max_samples = (
            MAX_SCHEDULE_FRACTION * workload.epochs * len(runner.get_data(workload).read("train")[1])
        )
        self.best = self._get_result(initial.hyperparameters, self._max_samples)

    def search_scale(self, name: str, factors: tuple[float, float], sample_factor: float) -> None:
        for factor in factors:
            step_count = 0
            while step_count < MAX_SEARCH_STEPS and self._try_scaled(name, factor, sample_factor):
                step_count += 1
            if step_count:
                return

    def search_choices(self, name: str) -> None:
        hyperparameters = self.best.hyperparameters
        assert hyperparameters
        for value in BASELINES[self._system].choices[name]:
            self.try_candidate(hyperparameters.model_copy(update={name: value}), sample_factor=2.5)

    def try_candidate(self, hyperparameters: Hyperparameters, sample_factor: float) -> bool:
        """Run with `sample_factor` times the best trial's samples. Return whether this is the new best."""
        result = self._get_result(
            hyperparameters, self.best.samples * sample_factor if self.best.reached else self._max_samples
        )
        self.best, previous_best = min(self.best, result, key=self._get_rank_key), self.best
        return self.best is not previous_best

    def _try_scaled(self, name: str, factor: float, sample_factor: float) -> bool:
        assert self.best.hyperparameters
        value = getattr(self.best.hyperparameters, name)
        hyperparameters = self.best.hyperparameters.model_copy(update={name: type(value)(value * factor)})
        return hyperparameters.batch_size >= MIN_BATCH_SIZE and self.try_candidate(
            hyperparameters, sample_factor
        )

    def _get_rank_key(self, result: Result) -> tuple[float, float]:
        return _get_rank_key(self._workload, result, SCENARIOS["lan"])

    def _get_result(self, hyperparameters: Hyperparameters, samples: float) -> Result:
        workload = self._workload
        filters = {
            "workload": workload.name,
            "target": workload.target,
            "system": self._system,
            "hyperparameters": hyperparameters,
        }
        if not self._tuning_results.find_results(**filters):
            trial = self._runner.create_trial(
                workload, self._cluster, self._system, hyperparameters, TUNING_SEED
            )
            self._tuning_results.add_result(
                self._runner.run_trial(trial, run_baseline, Limits(TIMEOUT_SECONDS, samples))
            )
        return self._tuning_results.find_results(**filters)[0]


def _get_rank_key(workload: Workload, result: Result, scenario: Scenario) -> tuple[float, float]:
    """Lower is better. Trials that miss the target are ranked by their best quality."""
    sign = -1 if workload.is_classifier else 1
    return predict_seconds(result, scenario), min(
        (sign * point.quality for point in result.curve), default=math.inf
    )
