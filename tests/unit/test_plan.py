import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.planning import Candidate
from gradchord.coordinator.iteration.plan import Planner, PlanningContext
from gradchord.models.data.order import count_samples, find_gaps, merge_spans
from gradchord.models.dcgan import Dcgan
from gradchord.models.recipe import DataInfo, Recipe, Tuning
from gradchord.tasks.codecs import make_codecs
from gradchord.tasks.messages import Throughput
from gradchord.tasks.payloads import NO_BUFFERS, get_packed_size

RECIPE = Recipe(DataInfo((1, 8, 8)), None)
TOTAL_SAMPLES = 10**7
CODECS = make_codecs([torch.Size([2 * 10**6])])
BLOCKING = PlanningContext(commit_seconds=0.02, can_overlap=False)
TRUSTED = PlanningContext(commit_seconds=0.02)


def create_candidate(name, samples_per_second, transfer_seconds=0.01, upload_rate=None):
    return Candidate(
        name,
        Throughput(
            samples_per_second=samples_per_second,
            transfer_seconds=transfer_seconds,
            upload_bytes_per_second=upload_rate,
            download_bytes_per_second=upload_rate and 5 * upload_rate,
        ),
    )


class TunedRecipe(Recipe):
    def tune(self, workers):
        return Tuning(8, 0.1)


def get_update_size(codec, _with_buffers):
    return get_packed_size(CODECS[codec], NO_BUFFERS)


def create_plan(workers, context=BLOCKING, recipe=RECIPE, **job):
    planner = Planner(JobSpec.parse(job), recipe, TOTAL_SAMPLES, get_update_size)
    return planner.plan_iteration([(0, TOTAL_SAMPLES)], workers, context)


def get_unit_sizes(plan):
    return {unit.worker: count_samples(unit.spans) for unit in plan.units}


def test_unit_size_is_proportional_to_throughput():
    unit_sizes = get_unit_sizes(create_plan([create_candidate("fast", 4000), create_candidate("slow", 1000)]))
    assert 3.5 < unit_sizes["fast"] / unit_sizes["slow"] < 4.5


def test_longer_transfer_time_gives_longer_units():
    fast_link_seconds, slow_link_seconds = (
        create_plan([create_candidate(name, 100, transfer_seconds) for name in "ab"]).time_limit_seconds
        for transfer_seconds in (0.01, 1)
    )
    assert fast_link_seconds < 2 and 10 < slow_link_seconds < 20


def test_one_bit_codec_is_the_default_only_for_low_bandwidth():
    workers = [
        create_candidate("fast_link", 1000, upload_rate=1e7),
        create_candidate("slow_link", 1000, upload_rate=2e5),
    ]
    assert [unit.codec for unit in create_plan(workers).units] == ["int4", "1bit"]
    distributed_keys = {"strategy": "data_parallel"}, {"batches_per_work_unit": 4}
    for job in {"compression": {"method": "int4"}}, *({"distributed": keys} for keys in distributed_keys):
        assert {unit.codec for unit in create_plan(workers, **job).units} == {"int4"}


def test_transfer_bound_job_uses_only_the_fastest_worker():
    transfer_bound = [create_candidate("a", 50_000, 5), create_candidate("b", 40_000, 5)]
    compute_bound = [create_candidate("a", 500, 5), create_candidate("b", 400, 5)]
    assert get_unit_sizes(create_plan(transfer_bound)).keys() == {"a"}
    assert get_unit_sizes(create_plan(compute_bound)).keys() == {"a", "b"}


def test_straggler_is_excluded():
    workers = [create_candidate("a", 1000), create_candidate("b", 1000), create_candidate("straggler", 10)]
    assert get_unit_sizes(create_plan(workers)).keys() == {"a", "b"}
    data_parallel_plan = create_plan(workers, distributed={"strategy": "data_parallel"})
    assert get_unit_sizes(data_parallel_plan).keys() == {"a", "b"}


def test_worker_quota_keeps_the_fastest():
    workers = [create_candidate("slow", 900), create_candidate("fast", 1000)]
    assert get_unit_sizes(create_plan(workers, resources={"workers": 1})).keys() == {"fast"}


def test_overlap_is_chosen_on_slow_links_with_a_codec_for_each_link():
    workers = [create_candidate(f"{rate:.0e}", 500, 2, rate) for rate in (1e5, 4e5, 4e6)]
    plan = create_plan(workers, TRUSTED)
    slow, medium, fast = (get_update_size(unit.codec, False) for unit in plan.units)
    assert plan.overlap
    assert slow < medium < fast == get_update_size("int4", False)
    assert get_update_size(plan.overlap.delta_codec, False) > 2 * slow


@pytest.mark.parametrize(
    ("upload_rate", "worker_count", "options"),
    [
        (1e8, 2, {}),
        (1e2, 2, {}),
        (2e5, 1, {}),
        (2e5, 2, {"context": BLOCKING}),
        (2e5, 2, {"distributed": {"overlap": False}}),
        (2e5, 2, {"compression": {"method": "int8"}}),
        (2e5, 2, {"aggregation": {"method": "median"}}),
        (2e5, 2, {"recipe": Dcgan(DataInfo((1, 32, 32)), Dcgan.Options())}),
        (2e5, 2, {"recipe": TunedRecipe(RECIPE.data, None)}),
    ],
)
def test_blocking_is_chosen_where_overlap_is_slower_or_unsafe(upload_rate, worker_count, options):
    workers = [
        create_candidate(str(index), 500, 1e6 / upload_rate, upload_rate) for index in range(worker_count)
    ]
    assert create_plan(workers, **{"context": TRUSTED} | options).overlap is None


@pytest.mark.parametrize(("samples_per_second", "upload_rate"), [(25, 2e5), (500, 2e3)])
def test_overlap_excludes_a_worker_that_would_delay_each_commit(samples_per_second, upload_rate):
    workers = [create_candidate(name, 500, 2, 2e5) for name in "abcd"]
    plan = create_plan([*workers, create_candidate("straggler", samples_per_second, 2, upload_rate)], TRUSTED)
    assert plan.overlap
    assert get_unit_sizes(plan).keys() == set("abcd")


def test_job_that_has_overlapped_continues_with_one_worker():
    context = PlanningContext(commit_seconds=0.02, cycle_seconds=1)
    assert create_plan([create_candidate("a", 500, 2, 2e5)], context).overlap


def test_explicit_lr_is_compensated_for_the_automatic_momentum_only():
    workers = [create_candidate(name, 500) for name in "ab"]
    automatic = create_plan(workers, hyperparameters={"lr": 0.01}).tuning
    assert (automatic.lr, automatic.outer_momentum) == pytest.approx((0.01 * 0.5**0.5, 0.5))
    explicit = create_plan(
        workers, hyperparameters={"lr": 0.01, "outer_lr": 0.7, "outer_momentum": 0.9}
    ).tuning
    assert (explicit.lr, explicit.outer_lr, explicit.outer_momentum) == (0.01, 0.7, 0.9)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            {"distributed": {"overlap": True, "batches_per_work_unit": 2}},
            "with distributed.batches_per_work_unit",
        ),
        ({"distributed": {"overlap": True}, "resources": {"workers": 1}}, "with resources.workers: 1"),
        ({"distributed": {"strategy": "data_parallel"}, "hyperparameters": {"outer_lr": 1}}, "no outer step"),
    ],
)
def test_key_that_would_have_no_effect_is_rejected(job, message):
    with pytest.raises(UserError, match=message):
        JobSpec.parse(job)


THROUGHPUTS = st.builds(
    Throughput,
    samples_per_second=st.floats(1, 1e5),
    transfer_seconds=st.floats(0, 30),
    devices=st.integers(1, 4),
)
CANDIDATE_LISTS = st.lists(st.none() | THROUGHPUTS, min_size=1, max_size=5).map(
    lambda throughputs: [Candidate(str(index), throughput) for index, throughput in enumerate(throughputs)]
)


@given(
    CANDIDATE_LISTS,
    CANDIDATE_LISTS,
    st.integers(2, 600),
    st.integers(2, 16),
    st.integers(1, 4),
    st.integers(1, 5),
)
def test_fixed_size_partition_is_independent_of_workers(
    first_workers, second_workers, total_samples, batch_size, batch_count, unit_count
):
    distributed = {"batches_per_work_unit": batch_count, "num_workunits_per_update": unit_count}
    job = JobSpec.parse({"hyperparameters": {"batch_size": batch_size}, "distributed": distributed})
    planner, seen = Planner(job, RECIPE, total_samples, get_update_size), []
    while pending := find_gaps(seen, total_samples):
        first, second = (
            planner.plan_iteration(pending, workers, TRUSTED) for workers in (first_workers, second_workers)
        )
        assert [unit.spans for unit in first.units] == [unit.spans for unit in second.units]
        assert (first.tuning, first.quorum) == (second.tuning, len(first.units))
        assert min(count_samples(unit.spans) for unit in first.units) >= 2
        seen = merge_spans(seen + [span for unit in first.units for span in unit.spans])
