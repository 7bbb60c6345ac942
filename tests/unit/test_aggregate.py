"""Aggregating updates, and applying the result to the global model."""

import pytest
import torch

from gradchord.config.job import JobSpec
from gradchord.coordinator.iteration import aggregate
from gradchord.coordinator.iteration.aggregate import MeanAggregator, TrimmedMeanAggregator
from gradchord.coordinator.iteration.global_model import GlobalModel
from gradchord.models.classifiers import Cnn
from gradchord.models.flat_model import FlatModel
from gradchord.models.recipe import DataInfo, Tuning
from gradchord.models.registry import make_recipe
from gradchord.tasks.payloads import Payload
from gradchord.tasks.replica import Replica

DATA_INFO = DataInfo((1, 8, 8), ("a", "b"))
TUNING = Tuning(batch_size=8, lr=0.1)


def create_global_model(codec):
    job = JobSpec.parse({"model": {"name": "mlp", "width": 8}, "compression": {"method": codec}})
    return GlobalModel(job.mode, FlatModel(make_recipe(job.model, DATA_INFO), seed=0))


def apply_updates(model, *updates):
    """Apply (weight change, sample count, step count) tuples, and return the model's weight change."""
    aggregator = MeanAggregator(model.replica)
    for change, sample_count, step_count in updates:
        payload = Payload({"values": torch.zeros_like(aggregator.vector) + change}, model.replica.buffers)
        aggregator.add_update(payload, "none", sample_count, step_count)
    initial_weights = model.get_model_weights()[0].clone()
    model.apply_update(aggregator, TUNING, samples_seen=1)
    return model.get_model_weights()[0] - initial_weights


@pytest.mark.parametrize(
    ("updates", "expected_change"),
    [
        ([(1, 80, 10), (3, 80, 10)], 2),
        ([(1, 80, 10), (0.1, 8, 1)], 1),  # the same change per step, and the second unit stopped early
        ([(1, 240, 10), (5, 80, 10)], 2),  # the first worker has three devices
    ],
)
def test_mean_is_weighted_by_samples_and_normalized_by_steps(updates, expected_change):
    change = apply_updates(create_global_model("none"), *updates)
    assert torch.allclose(change, torch.tensor(float(expected_change)))


def test_delta_quantization_error_does_not_accumulate():
    model, generator = create_global_model("int4"), torch.Generator().manual_seed(0)
    for _ in range(200):
        apply_updates(model, (torch.randn(len(model.replica.parameters), generator=generator), 8, 1))
    replica_error = model.get_model_weights()[0] - model.replica.parameters
    assert replica_error.abs().max() < 0.4  # half of one delta's quantization step


@pytest.mark.parametrize(("update_count", "trim_count"), [(1, 0), (2, 0), (3, 1), (8, 2)])
def test_median_and_trimmed_mean_across_chunks(tmp_path, monkeypatch, update_count, trim_count):
    monkeypatch.setattr(aggregate, "CHUNK_ELEMENTS", 41)
    replica = Replica(FlatModel(Cnn(DATA_INFO, Cnn.Options(width=2)), 0), "int4")
    generator = torch.Generator().manual_seed(update_count)
    rows = torch.randn(update_count, len(replica.parameters), generator=generator)
    for is_median, expected in [
        (True, rows.quantile(0.5, dim=0)),
        (False, rows.sort(0).values[trim_count : update_count - trim_count].mean(0)),
    ]:
        aggregator = TrimmedMeanAggregator(replica, median=is_median, temporary_directory=tmp_path)
        for step_count, row in enumerate(rows, 1):
            payload = Payload({"values": row * step_count}, replica.buffers)
            aggregator.add_update(payload, "none", 8 * step_count, step_count)
        assert torch.allclose(aggregator.get_change(1), expected * update_count, atol=1e-5)
