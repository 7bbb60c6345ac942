"""The baselines by name, and the launching of their processes."""

import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from benchmarks.comparison.baselines import ddp, fedavg, hivemind_baseline, single_process
from benchmarks.comparison.baselines.trainer import RankContext, SharedProgress
from benchmarks.comparison.cluster import Host
from benchmarks.comparison.trial import State, Trial

Role = Callable[[RankContext], None]


@dataclass(frozen=True)
class Baseline:
    title: str
    run_worker: Role
    run_server: Role | None = None
    choices: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """Its additional hyperparameters, with the values that tuning tries. The first is the initial value."""
    starts_from: str | None = None
    """A similar baseline, which supplies the batch size and the initial learning rate."""
    is_single_worker: bool = False
    """Whether it uses only the first worker."""
    is_overlapped: bool = False
    """Whether its workers overlap computation with communication."""

    @property
    def is_link_independent(self) -> bool:
        return self.run_worker in (single_process.run_worker, single_process.run_fp32_worker)


BASELINES = {
    "alone": Baseline("One machine", single_process.run_worker, is_single_worker=True),
    "alone-fp32": Baseline(
        "One machine, fp32", single_process.run_fp32_worker, starts_from="alone", is_single_worker=True
    ),
    "apart": Baseline("Unconnected workers", single_process.run_worker),
    "ddp": Baseline("DDP, Gloo", ddp.run_worker),
    "powersgd": Baseline("DDP, PowerSGD", ddp.run_worker, choices={"rank": (4, 32)}, starts_from="ddp"),
    "flwr": Baseline(
        "flwr, FedAvg",
        fedavg.run_worker,
        fedavg.run_server,
        {"momentum": (0, 0.5), "local_steps": (20, 7, 60)},
    ),
    "hivemind": Baseline(
        "hivemind",
        hivemind_baseline.run_worker,
        hivemind_baseline.run_server,
        {"local_steps": (15, 45)},
        starts_from="flwr",
        is_overlapped=True,
    ),
}


@contextmanager
def run_baseline(trial: Trial) -> Iterator[Callable[[], State]]:
    assert trial.hyperparameters
    baseline, cluster = BASELINES[trial.system], trial.cluster
    workers = cluster.workers[:1] if baseline.is_single_worker else cluster.workers
    shared = SharedProgress(len(workers))
    roles: list[tuple[Role, Host, int | None]] = [
        (baseline.run_worker, host, rank) for rank, host in enumerate(workers)
    ]
    if baseline.run_server:
        roles.append((baseline.run_server, cluster.hub, None))
    processes = [
        multiprocessing.Process(
            target=_run_role, args=(role, host, RankContext(trial, trial.hyperparameters, shared, rank))
        )
        for role, host, rank in roles
    ]

    def get_state() -> State:
        if shared.ended.value:
            return "ended"
        if not all(process.is_alive() for process in processes):
            return "failed"
        return "training" if shared.started.value else "starting"

    try:
        for process, (_, host, _) in zip(processes, roles, strict=True):
            process.start()
            host.cgroup.add_process(process.pid)
        yield get_state
    finally:
        cluster.kill_processes()


def _run_role(role: Role, host: Host, context: RankContext) -> None:
    host.cgroup.add_process(os.getpid())  # before it starts child processes
    host.namespace.enter()
    os.chdir(context.trial.directory)
    multiprocessing.set_start_method("fork", force=True)  # hivemind's processes rely on it
    logging.addLevelName(logging.WARNING, "WARNING")  # importing hivemind renames it, which breaks flwr's log
    with (context.trial.directory / f"{host.name}.log").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    role(context)
