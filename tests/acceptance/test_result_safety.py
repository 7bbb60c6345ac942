"""Results survive a deleted or reused output directory, and a poor final model causes a warning."""

import json
import math
import shutil
import signal
from pathlib import Path

import pytest

from gradchord.config.errors import INTERRUPTED_EXIT_STATUS
from gradchord.coordinator.results.model_file import read_model_metadata
from gradchord.tasks.transfer import describe_blob
from tests.support.cluster import tensors_equal
from tests.support.processes import wait_until

JOB = {"model": {"name": "mlp", "width": 32}, "dataset": "synthetic", "hyperparameters": {"epochs": 1}}
LINEAR_RECIPE = """
from torch import nn
from gradchord import Recipe

class Linear(Recipe):
    def build(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(256, 10))

    def loss(self, model, inputs, targets):
        return nn.functional.cross_entropy(model(inputs), targets)
"""


def start_long_job(local_cluster):
    local_cluster.ensure_workers("cpu")
    run = local_cluster.start(JOB, "--epochs=10000")
    run.wait_for_iterations()
    wait_until(lambda: len(run.get_committed_positions()) > 10_000)  # enough for an accuracy far above chance
    return run


def pause_job(run):
    run.send_signal(signal.SIGINT)
    run.wait(INTERRUPTED_EXIT_STATUS)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_output_directory(local_cluster, job_id):
    [(output,)] = local_cluster.execute_sql("SELECT output FROM jobs WHERE id = :id", id=job_id)
    return Path(output)


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def test_cancel_does_not_overwrite_reused_output_directory(local_cluster):
    pause_job(old_run := start_long_job(local_cluster))
    old_id, old_weights = old_run.job_id, old_run.load_weights()
    shutil.rmtree(old_run.results)
    local_cluster.run_job(JOB, f"--output={old_run.results}")
    expected_files = read_files(old_run.results)

    cancellation = local_cluster.start_command("cancel", old_id).wait()

    assert read_files(old_run.results) == expected_files
    old_run.results = get_output_directory(local_cluster, old_id)
    assert str(old_run.results) in cancellation.output
    assert (old_run.summary["job_id"], old_run.summary["status"]) == (old_id, "CANCELLED")
    assert tensors_equal(old_run.load_weights(), old_weights)
    assert local_cluster.store.get(
        f"models/{old_id}.safetensors", describe_blob((old_run.results / "model.safetensors").read_bytes())
    )


def test_cancel_during_another_run_keeps_model_in_bucket(local_cluster):
    pause_job(old_run := start_long_job(local_cluster))
    old_id, old_weights = old_run.job_id, old_run.load_weights()
    shutil.rmtree(old_run.results)
    other_run = start_long_job(local_cluster)
    other_id = other_run.job_id

    assert "cancel again" in local_cluster.start_command("cancel", old_id).wait().output
    pause_job(other_run)
    for job_id in old_id, other_id:
        local_cluster.start_command("cancel", job_id).wait()
    assert tensors_equal(old_run.load_weights(), old_weights)


def test_running_job_relocates_on_output_directory_conflict(local_cluster):
    run = start_long_job(local_cluster)
    job_id = run.job_id
    wait_until((run.results / "best.safetensors").exists)
    (run.results / "other.json").write_text('{"job_id": "other"}')

    def try_taking_directory():
        """The job may overwrite summary.json before it notices the conflict."""
        shutil.copy(run.results / "other.json", run.results / "summary.json")
        return "instead" in run.output

    wait_until(try_taking_directory)
    expected_files = read_files(run.results)
    pause_job(run)

    assert read_files(run.results) == expected_files
    relocated_directory = get_output_directory(local_cluster, job_id)
    assert f"results go to {relocated_directory}" in run.output
    assert read_summary(relocated_directory)["job_id"] == job_id
    assert (relocated_directory / "model.safetensors").exists() and (
        relocated_directory / "best.safetensors"
    ).exists()
    local_cluster.start_command("cancel", job_id).wait()


@pytest.mark.parametrize("best_model_location", ["bucket", "output_directory"])
def test_best_model_survives_resume_into_another_directory(local_cluster, tmp_path, best_model_location):
    pause_job(paused := start_long_job(local_cluster))
    best_weights, summary = paused.load_weights("best"), paused.summary
    if best_model_location == "bucket":
        shutil.rmtree(paused.results)
    else:  # as version 0.1.0 leaves a paused job
        local_cluster.store.delete_objects([f"jobs/{summary['job_id']}/best.safetensors"])
    epochs = math.ceil(summary["samples_seen"] / summary["dataset_size"]) + 2

    resumed = local_cluster.resume(
        paused, f"--output={tmp_path}", f"--epochs={epochs}", "--set=hyperparameters.lr=2"
    )
    resumed.wait().results = tmp_path

    assert "model.safetensors is the best model" in resumed.summary["warning"]
    assert tensors_equal(resumed.load_weights(), best_weights)
    assert (
        read_model_metadata(tmp_path / "last.safetensors").metrics["accuracy"]
        < summary["metrics"]["accuracy"]
    )


def test_chance_level_accuracy_warns(local_cluster):
    local_cluster.ensure_workers("cpu")
    run = local_cluster.run_job(JOB | {"model": "mlp"}, "--set=hyperparameters.lr=1")
    assert "chance level" in run.summary["warning"] and "chance level" in run.output


def test_loss_no_better_than_untrained_model_warns(local_cluster, tmp_path):
    (recipe_path := tmp_path / "linear.py").write_text(LINEAR_RECIPE)
    local_cluster.ensure_workers()
    local_cluster.add_worker("allows_code", GRADCHORD_ALLOW_CODE="1")
    job = JOB | {"model": f"{recipe_path}:Linear"}
    untrained_run = local_cluster.run_job(job, "--set=hyperparameters.lr=1e-9")
    assert "no better than an untrained" in untrained_run.summary["warning"]
    assert local_cluster.run_job(job).summary["warning"] is None


def test_sweep_does_not_overwrite_reused_output_directory(local_cluster, tmp_path):
    local_cluster.ensure_workers()
    (tmp_path / "sweep.json").write_text(json.dumps({"job": JOB, "grid": {"model.width": [8]}}))
    output_directory = tmp_path / "output"
    sweep = local_cluster.start_command(
        "sweep", tmp_path / "sweep.json", f"--output={output_directory}", "--local-workers=0", "--no-flower"
    )
    try:
        sweep.wait_for_output("Starting sweep")
        wait_until((output_directory / "summary.json").exists)
        (output_directory / "model.safetensors").write_text("another job's model")
        (output_directory / "summary.json").write_text('{"job_id": "other"}')
        local_cluster.ensure_workers("cpu")
        sweep.wait()
    finally:
        sweep.kill()

    assert (output_directory / "model.safetensors").read_text() == "another job's model"
    assert read_summary(output_directory) == {"job_id": "other"}
    [relocated_directory] = tmp_path.glob("output-*")
    assert f"The best model is {relocated_directory / 'model.safetensors'}" in sweep.output


def test_converged_job_has_no_warning(local_cluster):
    local_cluster.ensure_workers("cpu")
    run = local_cluster.run_job(JOB | {"evaluations": 8}, "--epochs=4")
    assert run.summary["warning"] is None and not (run.results / "last.safetensors").exists()
