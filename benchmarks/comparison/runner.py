"""Running a trial: start the system, evaluate its snapshots, and stop it at the target or a limit."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.comparison.cluster import Cluster
from benchmarks.comparison.results import Hyperparameters, Outcome, Result, Usage
from benchmarks.comparison.scoring import SnapshotScorer
from benchmarks.comparison.trial import Limits, State, Trial, compute_throughput
from benchmarks.evaluator import Point, prepare_evaluator
from benchmarks.testbed.cgroups import Cgroup, create_cgroup
from benchmarks.workloads import DecodedDataset, Workload, decode_dataset

START_TIMEOUT_SECONDS = 90
POLL_SECONDS = 0.25

SystemLauncher = Callable[[Trial], AbstractContextManager[Callable[[], State]]]
"""Starts a system, yields a function that returns its state, and stops it."""


class TrialRunner:
    def __init__(self, directory: Path, executor: Executor, evaluator_group: Cgroup) -> None:
        self._directory = directory
        self._executor = executor
        self._evaluator_group = evaluator_group
        self._data: dict[str, DecodedDataset] = {}

    def get_data(self, workload: Workload) -> DecodedDataset:
        if workload.name not in self._data:
            self._data[workload.name] = data = decode_dataset(workload, self._directory / "data")
            if workload.target is not None:
                self._executor.submit(prepare_evaluator, workload.build_job().model, data).result()
        return self._data[workload.name]

    def create_trial(
        self,
        workload: Workload,
        cluster: Cluster,
        system: str,
        hyperparameters: Hyperparameters | None,
        seed: int,
    ) -> Trial:
        directory = self._directory / "trials" / f"{workload.name}-{cluster.scenario.name}-{system}-{seed}"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        return Trial(workload, self.get_data(workload), system, hyperparameters, seed, cluster, directory)

    def run_trial(self, trial: Trial, launch_system: SystemLauncher, limits: Limits) -> Result:
        scorer, worker = SnapshotScorer(trial, self._executor), trial.cluster.workers[0]
        self._evaluator_group.set_idle_priority(True)
        with launch_system(trial) as get_state:
            _wait_for_start(get_state)
            trial.cluster.apply_cpu_limits()
            before, samples_before = worker.get_usage(), _count_samples(trial)
            outcome, seconds = _monitor_trial(trial, get_state, scorer, limits)
            after, samples = worker.get_usage(), _count_samples(trial)
        self._evaluator_group.set_idle_priority(False)

        kilosamples = max(1, samples - samples_before) / 1000
        usage = Usage(*(round((new - old) / kilosamples, 3) for old, new in zip(before, after, strict=True)))
        curve = scorer.finish_curve()
        if curve and trial.workload.meets_target(curve[-1].quality):
            outcome, (seconds, samples, _) = "reached", curve[-1]
        shutil.rmtree(trial.directory / "checkpoints", ignore_errors=True)
        result = Result(
            workload=trial.workload.name,
            scenario=trial.cluster.scenario.name,
            system=trial.system,
            seed=trial.seed,
            target=trial.workload.target,
            hyperparameters=trial.hyperparameters,
            outcome=outcome,
            seconds=round(seconds, 2),
            samples=samples,
            samples_per_second=round(compute_throughput(trial.read_progress()), 2),
            usage=usage,
            curve=[Point(round(at, 2), count, round(quality, 4)) for at, count, quality in curve],
        )
        print(result, f"See the logs in {trial.directory}." if outcome == "failed" else "", flush=True)
        return result


@contextmanager
def open_runner(directory: Path) -> Iterator[TrialRunner]:
    """The evaluator runs in its own process, which gets only idle CPU time during a trial."""
    with create_cgroup("evaluator") as evaluator_group, ProcessPoolExecutor(1) as executor:
        evaluator_group.add_process(executor.submit(os.getpid).result())
        yield TrialRunner(directory, executor, evaluator_group)


def _wait_for_start(get_state: Callable[[], State]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while get_state() == "starting" and time.monotonic() < deadline:
        time.sleep(0.01)


def _monitor_trial(
    trial: Trial, get_state: Callable[[], State], scorer: SnapshotScorer, limits: Limits
) -> tuple[Outcome, float]:
    """Wait until the trial should stop. Return the outcome and the seconds of training."""
    started = time.monotonic()
    while True:
        time.sleep(POLL_SECONDS)
        current_state, progress = get_state(), trial.read_progress()
        committed_seconds = progress[-1][0] if progress else 0
        if current_state != "training":
            return "ended" if current_state == "ended" else "failed", committed_seconds
        started = min(
            started, time.monotonic() - committed_seconds
        )  # the system's clock may have started first
        elapsed = time.monotonic() - started
        if scorer.poll_evaluations():
            return "reached", elapsed
        if stop_reason := limits.get_stop_reason(elapsed, progress):
            return stop_reason, limits.seconds if stop_reason == "hopeless" else elapsed


def _count_samples(trial: Trial) -> int:
    return max((samples for _, samples in trial.read_progress()), default=0)
