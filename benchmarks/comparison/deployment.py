"""gradchord with its defaults: `gradchord up` on the hub, and an invited member on each worker host."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.comparison.cluster import Cluster
from benchmarks.comparison.environment import PYTHON_VARIABLE
from benchmarks.comparison.trial import State, Trial
from gradchord.config.errors import GradchordError
from gradchord.config.job import JobSpec
from gradchord.config.settings import Settings
from gradchord.coordinator.bucket.importer import import_dataset
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.servers import nginx
from gradchord.coordinator.servers.binaries import install_binaries
from gradchord.models.data.loading import open_dataset
from gradchord.models.registry import find_recipe
from gradchord.tasks.transfer import download_blob

JOIN_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 20


class DeploymentConfig(NamedTuple):
    log_directory: Path
    overrides: list[str]
    trusts_workers: bool


class Deployment:
    """A service and its members, which keep running between trials, as they would between jobs."""

    def __init__(self, cluster: Cluster, directory: Path, config: DeploymentConfig) -> None:
        self._cluster = cluster
        self._directory = directory
        self._log_directory = config.log_directory / cluster.scenario.name
        self._overrides = config.overrides
        self._invite_flags = ["--own"] if config.trusts_workers else []
        self._home = directory / cluster.hub.name
        self._cached_datasets: set[str] = set()
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        hub = self._cluster.hub
        self._log_directory.mkdir(parents=True, exist_ok=True)
        up = _build_command("up", f"--public={hub.address}", "--local-workers=0", "--no-flower")
        self._processes.append(
            hub.start(up, _build_environment(HOME=self._home), self._log_directory / "hub.log")
        )
        self._wait_for_log("Ready.", 1)
        for host in self._cluster.workers:
            output = self._run_command("invite", host.name, *self._invite_flags)
            invite = next(word for word in output.split() if "://" in word)
            env = _build_environment(HOME=self._directory / host.name, INVITE=invite, THREADS=1)
            self._processes.append(
                host.start(_build_command("join"), env, self._log_directory / f"{host.name}.log")
            )
        self._wait_for_log(" joined, on ", len(self._cluster.workers))
        self._wait_for_idle_hosts()

    def stop(self) -> None:
        for up in self._processes[:1]:
            up.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                up.wait(STOP_TIMEOUT_SECONDS)
        self._cluster.kill_processes()

    @contextmanager
    def run_trial(self, trial: Trial) -> Iterator[Callable[[], State]]:
        job = trial.workload.build_job(trial.seed)
        self._cache_shards(job)
        (job_file := trial.directory / "job-input.json").write_text(job.model_dump_json(exclude_unset=True))
        snapshots = ["checkpointing.store=local", "checkpointing.every_n_steps=1"]
        overrides = [*(snapshots if trial.workload.target is not None else []), *self._overrides]
        self._run_command("submit", job_file, "--output", trial.directory, *(f"--set={a}" for a in overrides))

        def get_state() -> State:
            summary = trial.directory / "summary.json"
            status = json.loads(summary.read_text())["status"] if summary.exists() else None
            if status == "FAILED" or not self._is_alive():
                return "failed"
            if status == "COMPLETED":
                return "ended"
            return "training" if trial.read_progress() else "starting"

        try:
            yield get_state
        finally:
            for host in self._cluster.workers:
                host.cgroup.set_cpu_limit(None)
            self._run_command("cancel", check=False)  # the job may already have ended
            self._wait_for_idle_hosts()

    def _run_command(self, *arguments: str | Path, check: bool = True) -> str:
        with self._cluster.hub.namespace.inside():
            completed = subprocess.run(
                _build_command(*arguments),
                env=_build_environment(HOME=self._home),
                capture_output=True,
                text=True,
            )
        if check and completed.returncode:
            raise GradchordError(f"`gradchord {arguments[0]}` failed: {completed.stderr}")
        return completed.stdout

    def _wait_for_log(self, message: str, count: int) -> None:
        deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        while (self._log_directory / "hub.log").read_text().count(message) < count:
            if time.monotonic() > deadline or not self._is_alive():
                raise GradchordError(
                    f"hub.log did not show {message!r}. The logs are in {self._log_directory}."
                )
            time.sleep(0.1)

    def _cache_shards(self, job: JobSpec) -> None:
        """Baselines read local files, so the workers' caches are also filled before the timing starts."""
        if (key := repr((job.model, job.dataset))) in self._cached_datasets:
            return
        self._cached_datasets.add(key)
        with self._cluster.hub.namespace.inside():
            store = ObjectStore(Settings.model_construct(home=self._home))  # ignores GRADCHORD_* variables
            manifest = import_dataset(
                open_dataset(job, find_recipe(job.model), self._directory), store, lambda *_: None
            )
            for index, shard in enumerate(manifest.train):
                content = download_blob(manifest.get_shard_url(store, index))
                for host in self._cluster.workers:
                    cache = self._directory / host.name / "cache"
                    cache.mkdir(parents=True, exist_ok=True)
                    (cache / shard.sha256).write_bytes(content)

    def _wait_for_idle_hosts(self) -> None:
        """Wait for the previous job's units and spot checks to end, so that they do not delay the next."""
        hosts, deadline = [self._cluster.hub, *self._cluster.workers], time.monotonic() + STOP_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            before = [host.get_usage() for host in hosts]
            time.sleep(0.3)
            pairs = zip(before, (host.get_usage() for host in hosts), strict=True)
            if all(
                b.cpu_seconds - a.cpu_seconds < 0.06 and b.bytes_sent - a.bytes_sent < 2e4 for a, b in pairs
            ):
                break
        self._cluster.apply_cpu_limits()

    def _is_alive(self) -> bool:
        return all(process.poll() is None for process in self._processes)


@contextmanager
def deploy_gradchord(cluster: Cluster, config: DeploymentConfig) -> Iterator[Deployment]:
    for packages in (), (nginx.PACKAGES,):
        install_binaries(print, *packages)  # the hub has no route to download them
    with TemporaryDirectory(prefix="comparison-") as temporary_directory:
        deployment = Deployment(cluster, Path(temporary_directory), config)
        try:
            deployment.start()
            yield deployment
        finally:
            deployment.stop()


def _build_command(*arguments: str | Path) -> list[str | Path]:
    return [os.environ[PYTHON_VARIABLE], "-m", "coordinator", *arguments]


def _build_environment(**settings: object) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GRADCHORD_")}
    return inherited | {f"GRADCHORD_{name}": str(value) for name, value in settings.items()}
