"""Training that diverges or collapses."""

import json
import signal

from gradchord.coordinator.results.model_file import read_model_metadata
from tests.acceptance.job_specs import FIXED_JOB
from tests.support.cluster import tensors_equal


def test_diverged_job_fails_with_worker_error_and_resumes(local_cluster):
    local_cluster.ensure_workers("cpu", "pi")
    run = local_cluster.start(FIXED_JOB | {"model": "mlp"}, "--set=hyperparameters.lr=1e30").wait(1)
    assert "diverged" in run.output.splitlines()[-1]
    assert run.summary["status"] == run.get_events()[-1].status == "FAILED"

    resumed = local_cluster.resume(run, "--set=hyperparameters.lr=0.001", "--epochs=1").wait()
    assert resumed.summary["metrics"]["accuracy"] > 0.85
    assert "NaN" not in json.dumps(resumed.summary)


def test_gan_collapse_warns_and_keeps_best_model(local_cluster):
    local_cluster.ensure_workers("cpu", "pi")
    job = {
        "model": {"name": "dcgan", "width": 8},
        "distributed": {"batches_per_work_unit": 10, "num_workunits_per_update": 2},
    }
    run = local_cluster.start(job, "--epochs=100")
    run.wait_for_iterations(25)
    run.send_signal(signal.SIGINT)
    assert run.wait(130).summary["warning"] is None
    best_weights = run.load_weights("best")

    epochs = run.summary["samples_seen"] // 5000 + 2
    collapsed = local_cluster.resume(run, "--set=hyperparameters.lr=20", f"--epochs={epochs}").wait()
    assert "collapsed" in collapsed.summary["warning"]
    assert "collapsed" in collapsed.output
    assert tensors_equal(run.load_weights("best"), best_weights)
    assert tensors_equal(run.load_weights(), best_weights)
    assert not tensors_equal(run.load_weights("last"), best_weights)
    assert collapsed.summary["metrics"] == read_model_metadata(run.results / "model.safetensors").metrics
