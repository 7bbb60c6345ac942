"""Publishing destinations. Each uses the service's own client library and that library's credentials."""

import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import batched, takewhile
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory
from typing import ClassVar

lazy import wandb
lazy from huggingface_hub import HfApi, utils
lazy from mlflow import MlflowClient
lazy from mlflow.entities import Metric
lazy from tensorboard.backend.event_processing import event_accumulator  # type: ignore[import-untyped]
lazy from torch.utils.tensorboard import SummaryWriter

from gradchord.config.errors import GradchordError, UserError
from gradchord.config.job import PublishSpec
from gradchord.coordinator.domain.records import IterationRecord, Job, Status
from gradchord.coordinator.results.export import write_bundle
from gradchord.coordinator.results.output_directory import MODEL_FILE, OutputDirectory

GIT_TIMEOUT_SECONDS = 900
WANDB_FINISH_TIMEOUT_SECONDS = 100
ITERATIONS_PER_BATCH = 1000

ReadIterations = Callable[[int], Iterator[IterationRecord]]
"""Reads a job's committed iterations from Postgres, from the given one on."""


class Destination(ABC):
    """Created and used in one publisher thread. After an error, it is closed and recreated."""

    client_module: ClassVar[str | None]
    publishes_models: ClassVar[bool] = False
    push_interval_seconds: ClassVar[float] = 0
    """The minimum time between two sends to one address while jobs train."""

    @abstractmethod
    def __init__(self, address: str, job: Job, output_directory: OutputDirectory) -> None: ...

    @abstractmethod
    def send(self, iteration: int, read_iterations: ReadIterations) -> None: ...

    def close(self, final_status: Status | None) -> None:  # noqa: B027
        """A `final_status` of None means that the job may continue, possibly under another coordinator."""


class Tracker(Destination):
    """Sends each metric of each iteration once. A resumed job continues after the tracker's last step."""

    _first_iteration: int
    """The first iteration whose metrics may be incomplete in the tracker."""
    _last_steps: dict[str, int]
    """The last step that was sent, by metric name."""

    @abstractmethod
    def _log_metrics(self, rows: list[tuple[IterationRecord, dict[str, float]]]) -> None: ...

    def send(self, iteration: int, read_iterations: ReadIterations) -> None:
        records = takewhile(lambda row: row.iteration <= iteration, read_iterations(self._first_iteration))
        for batch in batched(records, ITERATIONS_PER_BATCH, strict=False):
            self._log_metrics([(record, self._take_unsent_metrics(record)) for record in batch])
            self._first_iteration = batch[-1].iteration  # its evaluation may follow

    def _resume_after(self, last_steps: dict[str, int]) -> None:
        self._last_steps, self._first_iteration = last_steps, last_steps.get("samples_seen", 1)

    def _normalize_name(self, name: str) -> str:
        return name

    def _take_unsent_metrics(self, record: IterationRecord) -> dict[str, float]:
        metrics = {self._normalize_name(name): value for name, value in _collect_metrics(record).items()}
        unsent = {
            name: value for name, value in metrics.items() if record.iteration > self._last_steps.get(name, 0)
        }
        self._last_steps |= dict.fromkeys(unsent, record.iteration)
        return unsent


class Hub(Destination):
    client_module, publishes_models = "huggingface_hub", True
    push_interval_seconds = 60  # of a repository's 128 commits an hour, this leaves 68 for final models

    def __init__(self, address: str, job: Job, output_directory: OutputDirectory) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        utils.disable_progress_bars()  # type: ignore[attr-defined]
        utils.logging.set_verbosity_error()  # its warnings contain presigned URLs
        self._api, self._output_directory = HfApi(), output_directory
        allows_public = job.spec.publish.hub_public
        self._repository = self._api.create_repo(address, private=not allows_public, exist_ok=True).repo_id
        model_info = self._api.model_info(self._repository)
        if not (model_info.private or allows_public):
            raise UserError(
                f"{self._repository} is public. Make it private, name a new repository, "
                "or set publish.hub_public to true."
            )
        files = {file.rfilename for file in model_info.siblings or ()} - {".gitattributes"}
        if files and "gradchord" not in (model_info.tags or ()):
            raise UserError(f"{self._repository} holds another model. Name a new repository.")

    def send(self, iteration: int, read_iterations: ReadIterations) -> None:
        with TemporaryDirectory(prefix="gradchord-") as directory:
            write_bundle(self._output_directory.claim() / MODEL_FILE, Path(directory))
            message = f"Iteration {iteration}"
            self._api.upload_folder(repo_id=self._repository, folder_path=directory, commit_message=message)


class Git(Destination):
    """Pushes to one branch per job, so the rest of the repository is not modified."""

    client_module, publishes_models = None, True

    def __init__(self, address: str, job: Job, output_directory: OutputDirectory) -> None:
        self._address, self._branch = address, f"refs/heads/gradchord/{job.id}"
        self._output_directory = output_directory

    def send(self, iteration: int, read_iterations: ReadIterations) -> None:
        with TemporaryDirectory(prefix="gradchord-") as directory:
            _run_git(directory, "init")
            if _run_git(directory, "ls-remote", "--", self._address, self._branch):
                _run_git(directory, "fetch", "--depth=1", "--", self._address, self._branch)
                _run_git(directory, "reset", "FETCH_HEAD")
            write_bundle(self._output_directory.claim() / MODEL_FILE, Path(directory))
            _run_git(directory, "add", "--all", "--force")
            author = ["-c", "user.name=gradchord", "-c", "user.email=gradchord@localhost"]
            message = f"--message=Iteration {iteration}"
            _run_git(directory, *author, "commit", "--allow-empty", "--no-gpg-sign", message)
            _run_git(directory, "push", "--", self._address, f"HEAD:{self._branch}")


class MlFlow(Tracker):
    client_module = "mlflow"

    def __init__(self, address: str, job: Job, output_directory: OutputDirectory) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._api = api = MlflowClient(address)
        existing_experiment = api.get_experiment_by_name("gradchord")
        if existing_experiment and existing_experiment.lifecycle_stage == "deleted":
            raise UserError(
                "its experiment `gradchord` is deleted, but still reserves that name. Restore it with "
                f"`mlflow experiments restore -x {existing_experiment.experiment_id}`, "
                "or remove it with `mlflow gc`."
            )
        experiment_id = (
            existing_experiment.experiment_id if existing_experiment else api.create_experiment("gradchord")
        )
        runs = api.search_runs([experiment_id], f"tags.job_id = '{job.id}'")
        run = (
            runs[0]
            if runs
            else api.create_run(experiment_id, tags={"job_id": job.id}, run_name=job.spec.name)
        )
        self._run, self._started_ms = run.info.run_id, run.info.start_time
        api.update_run(self._run, "RUNNING")
        histories = {name: api.get_metric_history(self._run, name) for name in run.data.metrics}
        self._resume_after({name: max(point.step for point in points) for name, points in histories.items()})

    def _normalize_name(self, name: str) -> str:
        return re.sub(r"[^\w\- ]", "_", name)

    def _log_metrics(self, rows: list[tuple[IterationRecord, dict[str, float]]]) -> None:
        metrics = []
        for record, values in rows:
            # Use the job's training time, so that a delayed point keeps its timestamp.
            timestamp_ms = self._started_ms + round(1000 * record.train_seconds)
            metrics += [Metric(name, value, timestamp_ms, record.iteration) for name, value in values.items()]
        self._api.log_batch(self._run, metrics)

    def close(self, final_status: Status | None) -> None:
        if final_status:
            status = {"COMPLETED": "FINISHED", "FAILED": "FAILED"}.get(final_status, "KILLED")
            self._api.set_terminated(self._run, status)


class WeightsAndBiases(Tracker):
    client_module = "wandb"

    def __init__(self, address: str, job: Job, output_directory: OutputDirectory) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # By default it also uploads the console, the command line, the host's name, the installed packages
        # and the state of the user's git repository.
        settings = wandb.Settings(
            console="off",
            silent=True,
            disable_git=True,
            host="",
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            finish_timeout=WANDB_FINISH_TIMEOUT_SECONDS,
            reinit="create_new",  # otherwise a job would share the run of a concurrent job
        )
        wandb.setup(settings)  # otherwise it would prompt for an API key on the terminal
        entity, _, project = address.rpartition("/")
        config = job.spec.model_dump(mode="json", include={"hyperparameters", "distributed", "compression"})
        self._run = wandb.init(
            entity or None,
            project,
            output_directory.claim(),
            job.id,
            job.spec.name,
            config=config,
            resume="allow",
            settings=settings,
        )
        # W&B drops a step below that of its next row, which follows a resumed run's history.
        self._last_steps, self._first_iteration = {}, max(1, self._run.step)

    def _log_metrics(self, rows: list[tuple[IterationRecord, dict[str, float]]]) -> None:
        for record, values in rows:
            self._run.log(values, step=record.iteration)

    def close(self, final_status: Status | None) -> None:
        self._run.finish(int(final_status in ("FAILED", None)))


class TensorBoard(Tracker):
    client_module = "tensorboard"

    def __init__(self, address: str, job: Job, output_directory: OutputDirectory) -> None:
        self._writer = SummaryWriter(log_directory := str(Path(address, job.id)))
        # With a size of 1, the accumulator keeps each tag's newest event.
        events = event_accumulator.EventAccumulator(
            log_directory, {"scalars": 1}, purge_orphaned_data=False
        ).Reload()
        self._resume_after({tag: events.Scalars(tag)[-1].step for tag in events.Tags()["scalars"]})

    def _log_metrics(self, rows: list[tuple[IterationRecord, dict[str, float]]]) -> None:
        for record, values in rows:
            for name, value in values.items():
                self._writer.add_scalar(name, value, record.iteration)
        self._writer.flush()

    def close(self, final_status: Status | None) -> None:
        self._writer.close()


DESTINATIONS: dict[str, type[Destination]] = {
    "hub": Hub,
    "git": Git,
    "mlflow": MlFlow,
    "wandb": WeightsAndBiases,
    "tensorboard": TensorBoard,
}


def check_installed(publish: PublishSpec) -> None:
    for name, destination in DESTINATIONS.items():
        if getattr(publish, name) and destination.client_module and not find_spec(destination.client_module):
            raise UserError(f"publish.{name} needs its client: pip install 'gradchord[{name}]'")
    if publish.git and not which("git"):
        raise UserError("publish.git needs git, which is not on the PATH.")


def _collect_metrics(record: IterationRecord) -> dict[str, float]:
    assert record.tuning
    return record.metrics | {
        "lr": record.tuning.lr,
        "samples_seen": record.samples_seen,
        "workers": record.workers,
    }


def _run_git(directory: str, *arguments: str) -> str:
    # Use a new session, so that neither git nor ssh can prompt for a password on the terminal.
    process = subprocess.run(
        ["git", "-C", directory, *arguments],
        env={
            name: value
            for name, value in os.environ.items()
            if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        }
        | {"GIT_TERMINAL_PROMPT": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=GIT_TIMEOUT_SECONDS,
        start_new_session=True,
    )
    if process.returncode:
        raise GradchordError(process.stderr)
    return process.stdout
