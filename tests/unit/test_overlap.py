"""A worker's bookkeeping in overlapped units: no local progress is lost, and none is sent twice."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from gradchord.config.errors import DivergedError
from gradchord.config.job import ModelSpec
from gradchord.models.flat_model import FlatModel
from gradchord.models.recipe import DataInfo
from gradchord.models.registry import make_recipe
from gradchord.tasks.messages import SPARSE_CODECS, Overlap
from gradchord.tasks.payloads import Payload
from gradchord.tasks.replica import Replica
from gradchord.tasks.worker.overlap import FetchedUnit, OverlappedTrainer
from gradchord.tasks.worker.synchronizer import FetchedWeights, ReplicaSynchronizer
from gradchord.tasks.worker.throughput import ThroughputEstimator
from gradchord.tasks.worker.training_loop import LocalUpdate


class Simulation:
    """One worker, whose training adds a given vector, and a coordinator that sums what it commits."""

    def __init__(self):
        recipe = make_recipe(ModelSpec.parse({"name": "mlp", "width": 16}), DataInfo((1, 8, 8), ("a", "b")))
        self.flat_model = FlatModel(recipe, seed=0)
        self.published = Replica(self.flat_model, "none")
        self.estimator = ThroughputEstimator(1)
        self.synchronizer = ReplicaSynchronizer(Replica(self.flat_model, "none"), self.estimator)
        self.device_group = SimpleNamespace(local_trainer=SimpleNamespace(flat_model=self.flat_model))
        self._trainer = OverlappedTrainer(self)
        self._pending, self._committed_ids, self._deltas = [], [], []

    def run_training(self, unit, _is_unit_active, _should_stop, *, keep_weights):
        assert keep_weights
        vector = self.flat_model.parameters.add_(unit.progress).sub_(self.synchronizer.replica.parameters)
        if unit.progress.isnan().any():
            vector.nan_to_num_()
            raise DivergedError
        return LocalUpdate(vector, SimpleNamespace(buffers=self.published.buffers), 1, 1.0)

    def upload_payload(self, unit, payload):
        self._pending.append((unit, payload))

    def build_result(self, *_arguments, **_options):
        pass

    def run_unit(self, codec, progress):
        iteration = self.published.iteration + 1 + len(self._pending)
        overlap = Overlap(
            iteration=iteration, committed_unit_ids=self._committed_ids, min_seconds=0, sends_buffers=True
        )
        unit = SimpleNamespace(id=f"unit-{iteration}", iteration=iteration, overlap=overlap, seconds=None)
        unit.codec, unit.progress, unit.sends_buffers = codec, progress, True
        manifest = SimpleNamespace(iteration=self.published.iteration, digest=self.published.compute_digest())
        weights, self._deltas = FetchedWeights(manifest, self._deltas), []
        self._trainer.upload_update(self._trainer.train_unit(FetchedUnit(unit, weights, 0), None, None))

    def commit_iteration(self, is_update_included, other_workers_change):
        unit, payload = self._pending.pop(0)
        change = other_workers_change.clone()
        if is_update_included:
            self.published.codecs[unit.codec].decode_into(payload.parts, change)
            self._committed_ids = [*self._committed_ids, unit.id]
        delta = Payload(self.published.codecs["none"].encode(change), self.published.buffers)
        self.published.apply_delta(delta, "none")
        self._deltas.append((delta.to_bytes(), "none"))


@hypothesis_settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from([*SPARSE_CODECS, "int4"]), st.booleans()), min_size=1, max_size=8))
def test_published_weights_converge_to_the_sum_of_all_progress(iterations):
    simulation, generator = Simulation(), torch.Generator().manual_seed(0)
    expected = simulation.flat_model.parameters.clone()
    zeros = torch.zeros_like(expected)
    simulation.run_unit("sparse32", zeros)
    for codec, is_update_included in iterations:
        progress, other_workers_change = torch.randn(2, len(expected), generator=generator)
        simulation.run_unit(codec, progress)
        simulation.commit_iteration(is_update_included, other_workers_change)
        expected += progress + other_workers_change
    for _ in range(2):  # a lossless update delivers all that is unsent
        simulation.run_unit("none", zeros)
        simulation.commit_iteration(True, zeros)
    torch.testing.assert_close(simulation.published.parameters, expected, atol=1e-4, rtol=0)


def test_unit_after_a_failed_one_restarts_from_the_published_weights():
    simulation = Simulation()
    expected = simulation.flat_model.parameters.clone()
    zeros = torch.zeros_like(expected)
    with pytest.raises(DivergedError):
        simulation.run_unit("none", zeros + torch.nan)
    simulation.run_unit("none", zeros)
    simulation.commit_iteration(True, zeros)
    assert torch.equal(simulation.published.parameters, expected)
