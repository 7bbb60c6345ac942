"""Each earlier format opens and resumes, and a newer format is rejected without modification."""

import json
from functools import partial

import pytest
import torch

from gradchord.coordinator.results.model_file import load_model, read_model_metadata
from tests.stored.fixtures import (
    FORMAT_FIXTURES,
    digest_tensors,
    record_restored_weights,
    restore_fixture,
    write_newer_model,
)


def resume_job(local_cluster, output_directory, inject_fault=None):
    return local_cluster.start_run(
        ["--resume", f"--output={output_directory}"], output_directory, {}, inject_fault
    )


@pytest.mark.parametrize("fixture_directory", FORMAT_FIXTURES, ids=lambda path: path.name)
def test_stored_job_resumes_and_stored_model_loads(local_cluster, fixture_directory, tmp_path):
    local_cluster.ensure_workers("cpu", "pi")
    with restore_fixture(local_cluster, fixture_directory) as (cluster, expected):
        checkpoint_iteration = max(
            int(key.split("/")[3])
            for key in cluster.store.list_job_keys(expected["interrupted"], "checkpoints")
        )
        assert 0 < checkpoint_iteration < expected["iteration"]  # so there is a log to replay
        run = resume_job(
            cluster, tmp_path / "results", partial(record_restored_weights, tmp_path / "weights")
        ).wait()

        assert (run.job_id, run.summary["status"]) == (expected["interrupted"], "COMPLETED")
        assert (tmp_path / "weights").read_text() == expected["weights"]
        assert run.get_committed_positions() == list(range(expected["samples"]))
        assert digest_tensors(run.load_first_epoch(seed=0)[1]) == expected["first_epoch"]
        assert expected["member"] in cluster.start_command("members", "--json").wait().output
        assert "COMPLETED" in cluster.start_command("status", expected["finished"], "--json").wait().output

        recipe, model, _ = load_model(fixture_directory / "model.safetensors")
        batches = [
            (recipe.data.to_inputs(x), y)
            for x, y in run.load_manifest().iter_evaluation_shards(cluster.store)
        ]
        with torch.no_grad():
            metrics = recipe.evaluate(model, batches)
        assert metrics["accuracy"] == expected["accuracy"]
        stored_loss = read_model_metadata(fixture_directory / "model.safetensors").metrics["held_out_loss"]
        assert metrics["held_out_loss"] == pytest.approx(stored_loss, rel=1e-3)


@pytest.mark.parametrize("artifact", ["database", "log of updates", "checkpoint", "dataset", "code", "model"])
def test_newer_format_is_rejected_without_writes(local_cluster, artifact, tmp_path):
    with restore_fixture(local_cluster, FORMAT_FIXTURES[-1]) as (cluster, expected):
        job_id, output_directory = expected["interrupted"], tmp_path / "results"
        [(dataset,)] = cluster.execute_sql("SELECT dataset FROM jobs WHERE id = :id", id=job_id)
        output_directory.mkdir()
        (output_directory / "summary.json").write_text(json.dumps({"job_id": job_id}))
        key_prefixes = {
            "checkpoint": f"jobs/{job_id}/checkpoints/",
            "dataset": f"datasets/{dataset}/",
            "code": f"assets/jobs/{job_id}/",
        }
        if artifact == "database":
            cluster.execute_sql("UPDATE alembic_version SET version_num = '999'")
        elif artifact == "log of updates":
            cluster.execute_sql("UPDATE work_units SET result = jsonb_set(result, '{format}', '999')")
        elif artifact == "model":
            write_newer_model(output_directory)
        else:
            for key in filter(
                lambda key: key.endswith(".json"), list(cluster.store.list_keys(key_prefixes[artifact]))
            ):
                cluster.store.put(key, b'{"format": 999, "unknown_field": 1}')

        def take_snapshot():
            objects = {
                key: cluster.store.get_manifest(key)
                for prefix in key_prefixes.values()
                for key in cluster.store.list_keys(prefix)
            }
            files = {path: path.read_bytes() for path in output_directory.iterdir()}
            units = cluster.execute_sql("SELECT * FROM work_units ORDER BY id")
            return objects, list(cluster.store.list_modified(f"jobs/{job_id}/")), files, units

        before = take_snapshot()
        error = resume_job(cluster, output_directory).wait(2).output.partition("Error: ")[2]
        assert artifact in error and "newer gradchord" in error and "999" in error
        assert take_snapshot() == before
