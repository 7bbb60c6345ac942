"""The job's thread only copies tensors. Evaluation and checkpoint writes run in the background."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from gradchord.config.errors import ServiceUnavailableError
from gradchord.config.job import JobSpec
from gradchord.coordinator.bucket import checkpoints
from gradchord.coordinator.bucket.assets import JobAssets, save_assets
from gradchord.coordinator.bucket.checkpoints import CheckpointStore
from gradchord.coordinator.bucket.importer import import_dataset
from gradchord.coordinator.domain.records import IterationRecord, Job
from gradchord.coordinator.results import reporter as reporter_module
from gradchord.coordinator.results.output_directory import OutputDirectory
from gradchord.coordinator.results.reporter import Reporter
from gradchord.models.classifiers import Mlp
from gradchord.models.data.loading import open_dataset
from gradchord.models.flat_model import FlatModel
from gradchord.models.recipe import Tuning
from gradchord.models.registry import make_recipe
from tests.support.in_memory import InMemoryStore

TIMEOUT_SECONDS = 30
SPEC = JobSpec.parse({"model": {"name": "mlp", "width": 1}, "dataset": "synthetic", "sample_interval": 1})


@pytest.fixture
def blocked_job(tmp_path):
    """A reporter whose recipe blocks in `sample` until `release` is set, and records the weights it sees."""
    store = InMemoryStore()
    dataset = import_dataset(open_dataset(SPEC, Mlp, tmp_path), store, lambda *_: None)
    job = Job("job", SPEC, dataset.fingerprint, tmp_path / "output")
    save_assets(job, store, {})
    recipe = make_recipe(SPEC.model, dataset.info)
    model, build, release = FlatModel(recipe, 0), recipe.build, threading.Event()
    sampled_weights, build_threads = [], []

    def sample_when_released(network, *_):
        release.wait()
        sampled_weights.append(next(network.parameters()).flatten()[0].item())

    def record_build():
        build_threads.append(threading.current_thread().name)
        return build()

    recipe.sample, recipe.build = sample_when_released, record_build
    commit_log, checkpoint_store = (
        Mock(iter_iterations=lambda _: []),
        CheckpointStore(job.id, store, tmp_path),
    )
    output_directory = OutputDirectory(job.output, job.id)
    reporter = Reporter(
        job, JobAssets(job, store), recipe, output_directory, commit_log, store, checkpoint_store
    )

    def report_iteration(iteration):
        weights = model.parameters.fill_(iteration), model.get_buffers()
        reporter.report_iteration(
            IterationRecord(iteration=iteration, tuning=Tuning(8, 0.1)), weights, checkpoint=False
        )

    def drain_reporter():
        release.set()
        job_thread.submit(reporter.save_final_results, IterationRecord(), None, "PAUSED").result(
            TIMEOUT_SECONDS
        )

    with ThreadPoolExecutor(1, "job") as job_thread:
        yield SimpleNamespace(
            submit_report=lambda iteration: job_thread.submit(report_iteration, iteration),
            drain_reporter=drain_reporter,
            weight_bytes=model.parameters.nbytes,
            sampled_weights=sampled_weights,
            build_threads=build_threads,
        )
        release.set()


def test_exact_iterations_queue_as_snapshots_while_the_reporter_is_busy(blocked_job):
    for iteration in 1, 2, 3, 4:
        blocked_job.submit_report(iteration).result(TIMEOUT_SECONDS)
    assert not blocked_job.sampled_weights
    blocked_job.drain_reporter()
    assert blocked_job.sampled_weights == [1, 2, 3, 4]
    assert blocked_job.build_threads == ["reporter_0"]


@pytest.mark.parametrize("limit", ["MAX_SNAPSHOT_BYTES", "MAX_SNAPSHOT_COUNT"])
def test_the_job_thread_waits_at_the_snapshot_limit(blocked_job, monkeypatch, limit):
    monkeypatch.setattr(
        reporter_module, limit, 2 if limit.endswith("COUNT") else 2 * blocked_job.weight_bytes
    )
    for iteration in 1, 2:
        blocked_job.submit_report(iteration).result(TIMEOUT_SECONDS)
    with pytest.raises(TimeoutError):
        blocked_job.submit_report(3).result(0.5)
    blocked_job.drain_reporter()
    assert blocked_job.sampled_weights == [1, 2, 3]


def test_a_checkpoint_is_written_from_a_copy_after_save_returns(tmp_path, monkeypatch):
    save_file, has_returned = checkpoints.save_file, threading.Event()

    def save_after_return(*arguments):
        assert has_returned.wait(TIMEOUT_SECONDS)
        save_file(*arguments)

    monkeypatch.setattr(checkpoints, "save_file", save_after_return)
    checkpoint_store, weights = CheckpointStore("job", InMemoryStore(), tmp_path), torch.tensor([1.0])
    checkpoint_store.save(1, {"weights": weights})
    weights.fill_(2)
    has_returned.set()
    assert checkpoint_store.load() == (1, {"weights": torch.tensor([1.0])})


def test_a_checkpoint_write_error_is_raised_by_its_future(tmp_path):
    future = CheckpointStore("job", InMemoryStore(), tmp_path / "absent").save(1, {"weights": torch.ones(1)})
    with pytest.raises(ServiceUnavailableError, match="cannot write"):
        future.result()
