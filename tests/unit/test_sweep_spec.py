import pytest

from gradchord.config.errors import UserError
from gradchord.config.sweep import parse_sweep

LR_GRID = {"hyperparameters.lr": [0.1, 0.2]}


def build_trial_jobs(document, directory):
    return parse_sweep(document, directory).build_validation_jobs(directory)


def test_grid_gives_every_combination_with_one_worker_each(tmp_path):
    (tmp_path / "base.yaml").write_text("model: {name: mlp, depth: 3}\ndataset: photos\n")
    jobs = build_trial_jobs({"job": "base.yaml", "grid": LR_GRID | {"model": {"width": [4, 8]}}}, tmp_path)
    combinations = [(job.hyperparameters.lr, job.model.width) for job in jobs]
    assert combinations == [(0.1, 4), (0.1, 8), (0.2, 4), (0.2, 8)]
    assert {(job.model.depth, job.dataset.source, job.resources.workers) for job in jobs} == {
        (3, str(tmp_path / "photos"), 1)
    }


def test_listed_trial_overrides_model_and_quota(tmp_path):
    job = {"model": {"name": "mlp", "depth": 3}}
    [cnn] = build_trial_jobs({"job": job, "trials": [{"model": "cnn", "resources.workers": 2}]}, tmp_path)
    assert (cnn.model.name, cnn.model.model_extra, cnn.resources.workers) == ("cnn", {}, 2)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({}, "one of trials, grid and search"),
        ({"grid": LR_GRID, "trials": [{}]}, "one of trials, grid and search"),
        ({"grid": {"hyperparameters.lrr": [1]}}, "Did you mean 'lr'"),
        ({"grid": {"hyperparameters.lr": 0.1}}, "should be a valid list"),
        ({"grid": {key: list(range(11)) for key in "abc"}}, "1,331 trials"),
        ({"grid": {"model" + ".a" * 300: [1]}}, "nested"),
        ({"job": "~no-such-user/x" * 30, "grid": LR_GRID}, "neither a job file nor a preset"),
        ({"search": {"space": {"hyperparameters.lr": {"low": 0, "high": 1}}}}, "greater than 0"),
        ({"search": {"space": {"hyperparameters.lr": {"low": 2, "high": 1}}}}, "low should be below high"),
        ({"job": {"script": "a.py"}, "grid": {"script.options.x": [1]}}, "maximize or minimize"),
        ({"job": {"script": "a.py"}, "grid": LR_GRID, "minimize": "x"}, "would have no effect"),
        ({"job": {"publish": {"hub": "me/model"}}, "grid": LR_GRID}, "overwrite each other"),
        ({"search": {"space": {"publish.hub": ["me/a", "me/b"]}}}, "overwrite each other"),
        ({"search": {"space": {"script.options.x": {"low": 0, "high": 1}}}}, r"low: 0\.0 for a float range"),
    ],
)
def test_invalid_sweep_is_rejected(tmp_path, document, message):
    with pytest.raises(UserError, match=message):
        build_trial_jobs(document, tmp_path)


def test_trials_may_publish_to_distinct_repositories(tmp_path):
    jobs = build_trial_jobs({"grid": {"publish.hub": ["me/a", "me/b"]}}, tmp_path)
    assert [job.publish.hub for job in jobs] == ["me/a", "me/b"]
