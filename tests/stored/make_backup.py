"""Builds a release fixture: a backup of a paused job and an interrupted sweep, and their output files."""

import json
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from gradchord.config.embedded_servers import EmbeddedServerConfig
from gradchord.coordinator.iteration.commit import TrainingState
from gradchord.coordinator.servers.binaries import install_binaries
from gradchord.coordinator.servers.embedded import run_embedded_servers
from gradchord.coordinator.service.job_launcher import JobLauncher
from tests.stored.fixtures import COORDINATOR_FLAGS, record_weights
from tests.support.faults import interrupt_job
from tests.support.processes import ManagedProcess, build_environment, wait_until
from tests.support.service import ServiceProcess

PROJECT_DIRECTORY = Path("/tmp/gradchord-fixture")
"""Fixed, because the backup is stored as the release wrote it, absolute paths included."""
LAST_COMMIT = 6
"""The iteration, of 12, at which the job is paused and the third trial is killed."""
COMPLETED_TRIAL_COUNT = 2

NETWORK_SOURCE = """\
import torch
from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        # Zeros, so the loss stays at chance level in a process that lacks the stored frozen weights.
        self.backbone = nn.Linear(64, 8, bias=False).requires_grad_(False)
        nn.init.zeros_(self.backbone.weight)
        self.head = nn.Linear(8, 2)
        self.register_buffer("step_count", torch.tensor(0))

    def forward(self, images):
        if self.training:
            self.step_count += 1
        return self.head(self.backbone(images.flatten(1)))
"""
RECIPE_SOURCE = """\
import torch
from network import Network

from gradchord import Classifier


class Probe(Classifier):
    lr = 0.05

    def build(self):
        return Network()

    def initialize(self, model):
        model.backbone.weight.copy_(torch.arange(8 * 64).reshape(8, 64) / 4096)


class EarlyBest(Probe):
    # The best model precedes the pause, so a resumed job cannot produce it again.
    goal = "min", "steps_from_eight"

    def evaluate(self, model, batches):
        return super().evaluate(model, batches) | {"steps_from_eight": abs(model.step_count.item() - 8)}
"""
JOB = {
    "dataset": "squares.npz",
    "hyperparameters": {"epochs": 3, "batch_size": 8},
    "distributed": {"batches_per_work_unit": 2, "num_workunits_per_update": 2},
    "checkpointing": {"every_n_steps": 8},
    "evaluations": 6,
}
SWEEP = {
    "job": JOB
    | {
        "model": "recipe.py:Probe",
        "distributed": {"batches_per_work_unit": 4, "num_workunits_per_update": 1},
    },
    "grid": {"hyperparameters.lr": [0.003, 0.00001, 0.01, 0.0003, 0.05, 0.001]},
    "minimize": "held_out_loss",
}


def write_dataset(path):
    """Dark and light squares: 128 to train on, and 32 held out."""
    labels = np.arange(160) % 2
    noise = np.random.RandomState(0).randint(128, size=(160, 8, 8))
    pixels = (noise + 127 * labels[:, None, None]).astype("u1")
    np.savez(path, x_train=pixels[:128], y_train=labels[:128], x_test=pixels[128:], y_test=labels[128:])
    return str(path)


def hide_hostname():
    socket.gethostname = lambda: "example"


def pause_job_after_commit(weights_path):
    """Send SIGINT after LAST_COMMIT. `weights_path` holds the digest of the newest committed weights."""
    commit = TrainingState.commit_iteration

    def commit_and_pause(state, *arguments, **options):
        commit(state, *arguments, **options)
        record_weights(state, weights_path)
        if state.last_commit.iteration == LAST_COMMIT:
            interrupt_job()

    TrainingState.commit_iteration = commit_and_pause
    hide_hostname()


def block_trial_after_commit(marker_path):
    """Block the trial that follows the completed ones after LAST_COMMIT, and create `marker_path`."""
    commit, can_import, states = TrainingState.commit_iteration, JobLauncher._can_import, set()

    def commit_and_block(state, *arguments, **options):
        commit(state, *arguments, **options)
        states.add(state)
        if len(states) > COMPLETED_TRIAL_COUNT and state.last_commit.iteration == LAST_COMMIT:
            state.checkpoints.wait()
            marker_path.touch()
            threading.Event().wait()

    TrainingState.commit_iteration = commit_and_block
    # As in a long sweep, the last trials have nothing in the bucket yet.
    JobLauncher._can_import = lambda launcher, job: (
        job.output.name < "trial-005" and can_import(launcher, job)
    )
    hide_hostname()


def start_coordinator(cluster, *arguments, inject_fault):
    """Start the command `arguments` and one worker. `cluster.close` stops both."""
    coordinator = cluster.start_command(*arguments, *COORDINATOR_FLAGS, inject_fault=inject_fault)
    cluster.workers.append(coordinator)
    coordinator.wait_for_output("Starting ")
    environment = build_environment(cluster.settings.home, GRADCHORD_THREADS="1")
    command = ["celery", "-A", "tasks", "worker", "-Q", "cpu"]
    cluster.workers.append(worker := ManagedProcess(command, cluster.directory, environment, hide_hostname))
    return coordinator, worker


def create_interrupted_sweep(cluster):
    marker_path = cluster.directory / "blocked"
    block_trial = partial(block_trial_after_commit, marker_path)
    arguments = "sweep", "sweep.json", "--output=sweep"
    coordinator, worker = start_coordinator(cluster, *arguments, inject_fault=block_trial)
    wait_until(marker_path.exists)
    query = "SELECT count(*) FROM jobs WHERE status = 'COMPLETED'"
    wait_until(lambda: cluster.execute_sql(query) == [(COMPLETED_TRIAL_COUNT,)])
    coordinator.send_signal(signal.SIGKILL)
    coordinator.wait(-signal.SIGKILL)
    worker.kill()


def create_paused_job(cluster):
    """Return the digest of the weights at the pause."""
    weights_path = cluster.directory / "weights"
    pause_job = partial(pause_job_after_commit, weights_path)
    coordinator, worker = start_coordinator(
        cluster, "run", "job.json", "--output=job", inject_fault=pause_job
    )
    coordinator.wait(130)
    worker.kill()
    return weights_path.read_text()


def read_expected_values(cluster):
    [job] = cluster.execute_sql("SELECT * FROM jobs WHERE sweep_id IS NULL")
    trials = cluster.execute_sql(
        "SELECT * FROM jobs WHERE sweep_id IS NOT NULL ORDER BY (trial->'number')::int"
    )
    assert job.status == "PAUSED" and job.iteration == LAST_COMMIT, job
    assert [trial.iteration for trial in trials] == [12, 12, LAST_COMMIT, 0, 0, 0], trials
    assert [bool(trial.dataset) for trial in trials] == [True] * 4 + [False] * 2, trials
    return {
        "project_directory": str(PROJECT_DIRECTORY),
        "sample_count": 3 * 128,
        "job": {"id": job.id, "iteration": job.iteration},
        "sweep_id": trials[0].sweep_id,
        "trials": [{"id": row.id, "status": row.status, "iteration": row.iteration} for row in trials],
    }


def check_dump_is_anonymous(backup_path, private_strings):
    """The dump is compressed, so a search of the backup's bytes does not cover it."""
    with ZipFile(backup_path) as archive:
        command = [install_binaries(print) / "pg_restore", "--file=-"]
        dump = subprocess.check_output(command, input=archive.read("database.dump")).decode()
    assert not [string for string in private_strings if string in dump]


def build_release_fixture(private_strings):
    """Return the fixture's files by relative path, and `private_strings` plus the home's secrets."""
    with ExitStack() as stack:
        PROJECT_DIRECTORY.mkdir()
        stack.callback(shutil.rmtree, PROJECT_DIRECTORY)
        cluster = stack.enter_context(closing(ServiceProcess(PROJECT_DIRECTORY)))
        write_dataset(PROJECT_DIRECTORY / "squares.npz")
        for name, content in {
            "network.py": NETWORK_SOURCE,
            "recipe.py": RECIPE_SOURCE,
            "job.json": json.dumps(JOB | {"model": "recipe.py:EarlyBest"}),
            "sweep.json": json.dumps(SWEEP, indent=2) + "\n",
        }.items():
            (PROJECT_DIRECTORY / name).write_text(content)

        create_interrupted_sweep(cluster)
        weights_digest = create_paused_job(cluster)
        with run_embedded_servers(cluster.settings, print):
            expected = read_expected_values(cluster)
        expected["job"]["weights"] = weights_digest
        backup_path = PROJECT_DIRECTORY / "cluster.backup"
        cluster.start_command("backup", backup_path).wait()

        secrets = (
            cluster.settings.get_api_token(),
            cluster.settings.get_s3_config().secret_access_key,
            EmbeddedServerConfig.load(cluster.settings.home).postgres_password,
        )
        private_strings = (*private_strings, *secrets)
        check_dump_is_anonymous(backup_path, private_strings)
        patterns = "squares.npz", "sweep.json", "job/**", "sweep/**"
        project_files = {
            f"project/{path.relative_to(PROJECT_DIRECTORY)}": path.read_bytes()
            for pattern in patterns
            for path in PROJECT_DIRECTORY.glob(pattern)
            if path.is_file()
        }
        files = {
            "expected.json": json.dumps(expected, indent=2).encode() + b"\n",
            "cluster.backup": backup_path.read_bytes(),
        }
        return files | project_files, private_strings
