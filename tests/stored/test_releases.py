"""Each release's backup restores, and its paused job and interrupted sweep run to completion."""

import csv
import json
import shutil
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from gradchord.coordinator.servers.embedded import run_embedded_servers
from tests.stored.fixtures import COORDINATOR_FLAGS, RELEASE_FIXTURES, record_restored_weights
from tests.support.cluster import tensors_equal
from tests.support.database import read_committed_positions
from tests.support.service import ServiceProcess

pytestmark = pytest.mark.parametrize("release", RELEASE_FIXTURES, ids=lambda path: path.name)


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def cluster(release, expected, tmp_path):
    """A new home restored from the backup, beside a copy of the output files and without recipe sources."""
    shutil.copytree(release / "project", tmp_path, dirs_exist_ok=True)
    assert not list(tmp_path.rglob("*.py"))
    with closing(ServiceProcess(tmp_path)) as cluster:
        cluster.start_command("restore", release / "cluster.backup").wait()
        with run_embedded_servers(cluster.settings, print):
            replace_stored_paths(cluster, expected["project_directory"], str(tmp_path))
        yield cluster


def replace_stored_paths(cluster, old_directory, new_directory):
    """Every text and JSON column is rewritten, so a migration may move a path to another one."""
    columns = cluster.execute_sql("""
        SELECT table_name, column_name, data_type
        FROM information_schema.columns
        JOIN information_schema.tables USING (table_schema, table_name)
        WHERE table_schema = 'public' AND table_type = 'BASE TABLE' AND data_type IN ('text', 'jsonb')
    """)
    for table, column, data_type in columns:
        statement = f"""
            UPDATE "{table}" SET "{column}" = replace("{column}"::text, :old, :new)::{data_type}
            WHERE strpos("{column}"::text, :old) > 0
        """
        cluster.execute_sql(statement, old=old_directory, new=new_directory)


def run_with_worker(cluster, *arguments, inject_fault=None):
    """Run a coordinator command to its end, and return its output."""
    coordinator = cluster.start_command(*arguments, *COORDINATOR_FLAGS, inject_fault=inject_fault)
    cluster.workers.append(coordinator)
    cluster.add_worker("-Q", "cpu")
    return coordinator.wait().output


def get_commits(cluster):
    return set(cluster.execute_sql("SELECT job_id, iteration, committed_at FROM iterations"))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_paused_job_resumes_with_code_frozen_weights_and_best_model(cluster, release, expected, tmp_path):
    job, stored_directory, output_directory = expected["job"], release / "project" / "job", tmp_path / "job"
    assert cluster.run_json_command("status", job["id"])["status"] == "PAUSED"
    record_digest = partial(record_restored_weights, tmp_path / "weights")
    run_with_worker(cluster, "run", "--resume", inject_fault=record_digest)

    summary = json.loads((output_directory / "summary.json").read_text())
    assert (summary["job_id"], summary["status"]) == (job["id"], "COMPLETED")
    assert (tmp_path / "weights").read_text() == job["weights"]
    with run_embedded_servers(cluster.settings, print):
        assert read_committed_positions(cluster, job["id"]) == list(range(expected["sample_count"]))

    stored_best = load_file(stored_directory / "best.safetensors")
    assert tensors_equal(load_file(output_directory / "best.safetensors"), stored_best)
    backbone = load_file(output_directory / "model.safetensors")["backbone.weight"]
    assert backbone.any() and torch.equal(backbone, stored_best["backbone.weight"])

    # Without the frozen weights, the worker's loss and the coordinator's held_out_loss are about ln 2.
    stored_metrics = read_json_lines(stored_directory / "metrics.jsonl")
    metrics = read_json_lines(output_directory / "metrics.jsonl")
    assert [row["loss"] for row in metrics[: job["iteration"]]] == [row["loss"] for row in stored_metrics]
    assert metrics[-1]["loss"] < 0.3 and metrics[-1]["held_out_loss"] < 0.3

    # The backup also restores the home's trusted copy of the code, so `export` needs no --recipe.
    cluster.start_command("export", output_directory, "--output=exported").wait()
    assert "class EarlyBest" in (tmp_path / "exported" / "code" / "recipe.py").read_text()


def test_interrupted_sweep_completes_without_repeating_trials(cluster, release, expected, tmp_path):
    output_directory, trials = tmp_path / "sweep", expected["trials"]
    with run_embedded_servers(cluster.settings, print):
        stored_commits = get_commits(cluster)
    assert len(stored_commits) == expected["job"]["iteration"] + sum(trial["iteration"] for trial in trials)

    output = run_with_worker(cluster, "sweep", "sweep.json", "--output=sweep")

    with run_embedded_servers(cluster.settings, print):
        assert cluster.execute_sql("SELECT id, status FROM sweeps") == [(expected["sweep_id"], "COMPLETED")]
        assert stored_commits < get_commits(cluster)
        for trial in trials:
            assert read_committed_positions(cluster, trial["id"]) == list(range(expected["sample_count"]))
    for number, trial in enumerate(trials, 1):
        was_completed, model_path = trial["status"] == "COMPLETED", f"trial-{number:03}/model.safetensors"
        assert (f"Job {trial['id']}" in output) != was_completed
        if was_completed:
            stored_model = (release / "project" / "sweep" / model_path).read_bytes()
            assert (output_directory / model_path).read_bytes() == stored_model

    ranking = list(csv.DictReader((output_directory / "ranking.csv").read_text("utf-8-sig").splitlines()))
    assert {row["job_id"]: row["status"] for row in ranking} == {trial["id"]: "COMPLETED" for trial in trials}
    # In 48 steps, each higher learning rate of the grid reaches a lower held_out_loss.
    learning_rates = [float(row["hyperparameters.lr"]) for row in ranking]
    assert learning_rates == sorted(learning_rates, reverse=True)
    assert float(ranking[0]["held_out_loss"]) < 0.3
    best_model = output_directory / f"trial-{int(ranking[0]['trial']):03}" / "model.safetensors"
    assert (output_directory / "model.safetensors").read_bytes() == best_model.read_bytes()
