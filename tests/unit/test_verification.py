"""The validation rules for members' updates and throughput claims."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradchord.coordinator.verification.rules import NormBaseline, RecomputationComparison, UpdateNorms
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.models.classifiers import Cnn
from gradchord.models.flat_model import FlatModel
from gradchord.models.recipe import DataInfo
from gradchord.tasks.messages import Heartbeat, MachineInfo, Throughput
from gradchord.tasks.payloads import InvalidPayloadError, Payload
from gradchord.tasks.replica import Replica

NORMS = st.floats(0, 1e30)


def create_norms(norm, step_count=10, buffer_norms=(1.0, 10.0)):
    return UpdateNorms(norm, buffer_norms, step_count)


@given(st.lists(st.lists(NORMS, min_size=1, max_size=30), max_size=2), NORMS)
def test_minority_cannot_move_the_clip_bound_with_any_worker_count(byzantine_groups, norm):
    groups = [list(map(create_norms, norms)) for norms in ([1.0], [1.1], [1.2], *byzantine_groups)]
    baseline = NormBaseline(groups, are_gradients=False)
    assert norm * baseline.get_clip_weight(create_norms(norm)) <= 2.4001
    assert baseline.get_clip_weight(create_norms(1.5)) == 1


@given(st.integers(1, 1000), st.integers(1, 1000), st.floats(0.5, 1))
def test_correct_update_is_within_bounds_at_any_step_count(step_count, other_step_count, exponent):
    update, other = (
        create_norms(count**exponent, count, (1.0, count)) for count in (step_count, other_step_count)
    )
    baseline = NormBaseline([[other]], are_gradients=False)
    assert baseline.get_clip_weight(update) == 1
    assert not baseline.is_too_small(update)


def test_change_to_a_constant_buffer_is_clipped():
    baseline = NormBaseline([[create_norms(1.0, buffer_norms=(0.0, 10.0))]], are_gradients=False)
    assert baseline.get_clip_weight(create_norms(1.0, buffer_norms=(0.0, 10.0))) == 1
    assert baseline.get_clip_weight(create_norms(1.0, buffer_norms=(1e6, 10.0))) < 1e-9


@pytest.mark.parametrize(
    ("cosine", "norm_ratio", "buffer_error", "reference_cosines", "max_prior_cosine", "expected_reason"),
    [
        (0.9, 1.2, 0.1, [], 0.3, None),
        (0.12, 1.0, 1.0, [0.11, 0.5], 0.1, None),  # a GAN, on a device with a different RNG
        (0.99, 1.0, 0.1, [], 0.98, None),  # correct gradients that are similar across iterations
        (0.0, 1.0, 1.0, [0.11, 0.5], 0.1, "cosine"),
        (0.2, 1.0, 0.1, [0.9], 0.3, "cosine"),
        (0.6, 1.0, 0.1, [0.9], 0.98, "repeats"),
        (1.0, 1000.0, 0.1, [0.9], 0.3, "times that of its recomputation"),
        (0.0, 1e-30, 0.1, [0.9], 0.0, "times that of its recomputation"),
        (1.0, 1.0, 8.0, [0.9], 0.3, "buffers"),
    ],
)
def test_mismatch_is_relative_to_agreement_between_recomputations(
    cosine, norm_ratio, buffer_error, reference_cosines, max_prior_cosine, expected_reason
):
    comparison = RecomputationComparison([cosine], [norm_ratio], [buffer_error], reference_cosines)
    reason = comparison.find_mismatch(max_prior_cosine)
    assert expected_reason in reason if expected_reason else reason is None


def test_negative_variance_is_rejected_and_negative_mean_is_accepted():
    replica = Replica(FlatModel(Cnn(DataInfo((1, 8, 8), ("a", "b")), Cnn.Options(width=2)), 0), "int4")

    def round_trip_buffers(floats):
        parts = replica.codecs["int4"].encode(replica.parameters)
        content = Payload(parts, replica.buffers._replace(floats=floats)).to_bytes()
        return replica.unpack_payload(content, "int4").buffers

    assert round_trip_buffers(torch.tensor([-1.0, -1, 0, 1])).floats[0] == -1
    with pytest.raises(InvalidPayloadError, match="negative variance"):
        round_trip_buffers(torch.tensor([0.0, 0, 1, -1e-6]))


@given(st.floats(1e-8, 1e14), st.floats(0, 1e8))
def test_member_throughput_is_clamped_to_observed_timing(samples_per_second, transfer_seconds):
    machine = MachineInfo(host="host", device="cpu", gpus=0, cores=1, memory_bytes=1)
    claimed = Throughput(samples_per_second=samples_per_second, transfer_seconds=transfer_seconds)
    heartbeat = Heartbeat(name="a+b", queues=("cpu",), machine=machine, job_id="j", throughput=claimed)
    registry = WorkerRegistry()
    registry.record_heartbeat(heartbeat, 0)
    registry.assign_job("a+b", "j")
    assert registry.workers["a+b"].throughput is None

    registry.record_timing("a+b", (200, 2.0))
    clamped = registry.workers["a+b"].throughput
    assert 100 <= clamped.samples_per_second <= 1000 and clamped.transfer_seconds <= 2
