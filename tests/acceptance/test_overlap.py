"""Jobs whose transfers overlap with training, on real servers and workers."""

import random
import signal
from functools import partial

from tests.acceptance.job_specs import SYNTHETIC_SAMPLE_COUNT
from tests.stored.fixtures import kill_after_commit, record_restored_weights
from tests.support.faults import force_sparse_codecs
from tests.support.processes import wait_until

EPOCHS = 12
JOB = {
    "model": {"name": "cnn", "width": 8},
    "dataset": "synthetic",
    "hyperparameters": {"epochs": EPOCHS},
    "distributed": {"overlap": True},
    "checkpointing": {"every_n_steps": 100},
}


def wait_for_contribution(run, key):
    name, unit_count = run.local_cluster.get_worker_name(key), len(run.get_units())
    wait_until(
        lambda: (
            sum(unit.worker == name for unit in run.get_units()[unit_count:]) > 2
            or run.process.poll() is not None
        )
    )
    assert run.process.poll() is None, run.output


def assert_trained_each_sample_once(run):
    assert run.wait().get_committed_positions() == list(range(EPOCHS * SYNTHETIC_SAMPLE_COUNT))
    assert run.summary["metrics"]["accuracy"] > 0.9
    assert "sparse64" in {unit.result["codec"] for unit in run.get_units()}


def test_frozen_and_killed_workers_lose_no_sample(local_cluster):
    local_cluster.ensure_workers("cpu", "pi")
    run = local_cluster.start(JOB, inject_fault=force_sparse_codecs)
    wait_for_contribution(run, "pi")
    local_cluster.workers["pi"].send_signal(signal.SIGSTOP)
    run.wait_for_iterations(4)
    local_cluster.workers["pi"].send_signal(signal.SIGCONT)
    wait_for_contribution(run, "pi")
    local_cluster.workers["cpu"].kill()
    assert_trained_each_sample_once(run)


def test_killed_coordinator_replays_to_the_same_weights(local_cluster, tmp_path):
    local_cluster.ensure_workers("cpu", "pi")
    committed, restored = tmp_path / "committed", tmp_path / "restored"
    kill, record = partial(kill_after_commit, 9, committed), partial(record_restored_weights, restored)
    run = local_cluster.start(JOB, inject_fault=partial(force_sparse_codecs, kill))
    run.wait(-signal.SIGKILL)
    assert_trained_each_sample_once(
        local_cluster.resume(run, inject_fault=partial(force_sparse_codecs, record))
    )
    assert restored.read_text() == committed.read_text()


def test_gpt_learns_a_text_file_and_writes_sample_text(local_cluster, tmp_path):
    words = random.Random(0).choices(["gradient ", "chord ", "worker\n", "bucket "], k=5000)
    (path := tmp_path / "words.txt").write_text("".join(words))
    local_cluster.ensure_workers("cpu", "pi")
    model = {"name": "gpt", "width": 32, "depth": 2, "context": 32}
    run = local_cluster.run_job({"model": model, "dataset": str(path), "distributed": {"overlap": True}})
    assert run.summary["metrics"]["bits_per_byte"] < 0.6
    assert "gradient " in max((run.results / "samples").glob("*.txt")).read_text()
