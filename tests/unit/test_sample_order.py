import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradchord.models.data import samplers
from gradchord.models.data.order import (
    WINDOW_SHARDS,
    SampleOrder,
    count_samples,
    find_gaps,
    get_batch_sizes,
    merge_spans,
    split_spans,
)


def get_sample_indices(order, spans):
    indices = []
    for window, window_slice in order.iter_windows(spans):
        assert len(window.shards) <= WINDOW_SHARDS
        starts = [shard * order.shard_size for shard in window.shards]
        window_indices = [
            sample for start in starts for sample in range(start, min(start + order.shard_size, order.size))
        ]
        indices += [window_indices[index] for index in window.get_permutation()[window_slice]]
    return indices


@given(st.integers(2, 300), st.integers(1, 40), st.integers(0, 600), st.integers(0, 9))
def test_each_epoch_is_a_permutation_at_any_split_index(size, shard_size, split_index, seed):
    order = SampleOrder(seed, size, shard_size)
    prefix, suffix = split_spans([(0, 2 * size)], split_index)
    samples = get_sample_indices(order, prefix) + get_sample_indices(order, suffix)
    assert samples == get_sample_indices(order, [(0, 2 * size)])
    assert sorted(samples[:size]) == sorted(samples[size:]) == list(range(size))
    assert size < 20 or samples[:size] != samples[size:]


@given(seen=st.sets(st.integers(0, 60)), total=st.integers(0, 70))
def test_gaps_are_the_complement_of_seen_spans(seen, total):
    merged = merge_spans((position, position + 1) for position in seen)
    assert count_samples(merged) == len(seen)
    gap_positions = {position for span in find_gaps(merged, total) for position in range(*span)}
    assert gap_positions == set(range(total)) - seen


@given(count=st.integers(2, 500), size=st.integers(2, 64))
def test_batch_sizes_are_at_least_two(count, size):
    sizes = get_batch_sizes(count, size)
    assert sum(sizes) == count
    assert min(sizes) >= 2 and max(sizes) <= 1.5 * size


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.integers(1, 50))
def test_every_stratified_prefix_keeps_class_proportions(counts, split_index):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    order = samplers.stratify_indices(labels)
    assert sorted(order.tolist()) == list(range(sum(counts)))
    prefix = labels[order][:split_index]
    for label, count in enumerate(counts):
        assert abs((prefix == label).sum() - len(prefix) * count / sum(counts)) <= len(counts) / 2


@pytest.mark.parametrize(
    ("sampler", "progress", "expected_indices"),
    [("hard_examples", 0.9, {4, 5, 6, 7}), ("easy_to_hard", 0, {0, 1}), ("easy_to_hard", 0.5, set(range(8)))],
)
def test_loss_samplers_select_expected_indices(sampler, progress, expected_indices):
    fraction = samplers.get_training_fraction(sampler, progress)
    assert set(samplers.select_by_loss(sampler, torch.arange(8.0), fraction).tolist()) == expected_indices
