import json

import pytest

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.config.loading import PRESETS, load_job
from gradchord.coordinator.commands.job_options import JobOptions

JOB_YAML = "name: été\nmodel: cnn\ndataset: photos\nhyperparameters:\n  lr: 0.0002\n"


@pytest.fixture
def load_content(tmp_path):
    def load_content(content, *assignments):
        (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(str(tmp_path / "job.yaml"), assignments)

    return load_content


@pytest.mark.parametrize(
    "content",
    [
        JOB_YAML.replace("0.0002", "2e-4"),
        JOB_YAML.replace("\n", "\r\n"),
        JOB_YAML.encode("utf-8-sig"),
        JOB_YAML.encode("utf-16"),
        JOB_YAML + "resources:\n  # workers: 2\n",
        '{\n\t"name": "été", "model": "cnn", "dataset": "./photos/", "hyperparameters": {"lr": 2e-4}}',
    ],
)
def test_encodings_and_syntax_variants_parse_identically(load_content, content):
    assert load_content(content) == load_content(JOB_YAML)


def test_paths_resolve_against_the_file_or_the_working_directory(load_content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert load_content(JOB_YAML).dataset.source == str(tmp_path / "photos")
    assert load_content(JOB_YAML, "dataset=photos").dataset.source == str(tmp_path.parent / "photos")
    assert load_content("dataset: ~/photos").dataset.source == str(tmp_path / "home" / "photos")


def test_assignment_overrides_only_its_key(load_content):
    job = load_content(JOB_YAML, "hyperparameters.epochs=2", "model.width=8", "resources.queues=gpu,pi")
    assert (job.hyperparameters.lr, job.hyperparameters.epochs) == (0.0002, 2)
    assert (job.model.name, job.model.model_extra) == ("cnn", {"width": 8})
    assert job.resources.queues == ("gpu", "pi")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("modle: cnn", "Did you mean 'model'"),
        ("model: cnn\nmodel: mlp", "line 2: found duplicate key"),
        ("hyperparameters: {lr: -1}", "hyperparameters.lr: should be greater than 0"),
        ("hyperparameters: {epochs: true}", "should be a number"),
        ("hyperparameters: 5", "expected keys with values"),
        ("- model", "should contain keys"),
        ("a: &a [*a]", "nested"),
        ("[" * 5000, "nested"),
        ("#" * 70_000, "too large"),
        (JOB_YAML.encode("cp1252"), "not UTF-8"),
    ],
    ids=range(10),
)
def test_invalid_job_file_is_rejected(load_content, content, message):
    with pytest.raises(UserError, match=message):
        load_content(content)


@pytest.mark.parametrize("preset", PRESETS)
def test_spec_round_trips_through_json(preset):
    job = load_job(preset)
    assert JobSpec.parse(job.model_dump(mode="json")) == job


def test_output_directory_of_another_job_is_rejected(tmp_path):
    (tmp_path / "summary.json").write_text('{"job_id": "earlier"}')
    with pytest.raises(UserError, match=r"already holds summary\.json"):
        JobOptions("smoke", [], tmp_path).create_job()


def test_json_file_is_parsed_as_json(tmp_path):
    (path := tmp_path / "job.json").write_text(json.dumps({"name": "Zoë 🎨"}, indent="\t"), "utf-8-sig")
    assert load_job(str(path)).name == "Zoë 🎨"
    path.write_text('{"model": "mlp", "model": "cnn"}')
    with pytest.raises(UserError, match='duplicate key "model"'):
        load_job(str(path))


def test_no_break_space_is_rejected(tmp_path):
    (path := tmp_path / "job.yaml").write_text("name:\xa0faces\nmodel: cnn", "utf-8")
    with pytest.raises(UserError, match="no-break space"):
        load_job(str(path))


def test_custom_model_does_not_inherit_the_default_preset():
    def get_name_and_epochs(*assignments):
        spec = JobOptions(None, list(assignments), None).create_job().spec
        return spec.name, spec.hyperparameters.epochs

    assert get_name_and_epochs() == ("fashion-gan", 16)
    assert get_name_and_epochs("model=custom.py:Net") == ("Net", 5)
