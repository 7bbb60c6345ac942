"""Selecting a job's final model file, initializing from one, and exporting one."""

import json
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.records import IterationRecord
from gradchord.coordinator.results.best_model import BestModelTracker
from gradchord.coordinator.results.ending import Baseline
from gradchord.coordinator.results.export import export_model
from gradchord.coordinator.results.model_file import load_initial_weights, read_model_metadata, save_model
from gradchord.coordinator.results.output_directory import OutputDirectory
from gradchord.models.recipe import DataInfo
from gradchord.models.registry import make_recipe

# The width equals the class count, so the head cannot be identified by its shape.
JOB = JobSpec.parse({"model": {"name": "mlp", "width": 2}})


def create_classifier(*classes):
    return make_recipe(JOB.model, DataInfo((1, 8, 8), classes or ("cat", "dog")))


def save_classifier(directory, name="model.safetensors", **metrics):
    model = (recipe := create_classifier()).build()
    save_model(directory / name, model, JOB, recipe.data, None, IterationRecord(metrics=metrics))
    return model


def create_tracker(recipe, directory):
    """The bucket contains no best model."""
    checkpoints = Mock(download_best=lambda: nullcontext(directory / "absent"))
    tracker = BestModelTracker(recipe, OutputDirectory(directory, "job"), checkpoints)
    tracker.baseline.sample_count = 1024
    tracker.baseline.label_counts.update(range(len(recipe.data.classes)))
    return tracker


def test_best_model_replaces_last_only_while_trouble_is_reported(tmp_path):
    recipe = create_classifier()
    recipe.trouble = lambda metrics, best: (
        "Accuracy fell." if metrics["accuracy"] < best["accuracy"] / 2 else None
    )

    def finish_job(accuracy):
        tracker = create_tracker(recipe, tmp_path)  # a new tracker, as after a resume
        save_current = partial(save_classifier, tmp_path, accuracy=accuracy)
        tracker.update_best({"accuracy": accuracy}, save_current)
        substituted_metrics = tracker.save_result(save_current)
        return substituted_metrics, {
            path.stem: read_model_metadata(path).metrics["accuracy"]
            for path in tmp_path.glob("*.safetensors")
        }

    assert finish_job(0.9) == ({}, {"model": 0.9, "best": 0.9})
    assert finish_job(0.1) == ({"accuracy": 0.9}, {"model": 0.9, "best": 0.9, "last": 0.1})
    assert finish_job(0.89) == ({}, {"model": 0.89, "best": 0.9})


@pytest.mark.parametrize(
    ("accuracies", "expected_accuracy", "expected_warning"),
    [
        ([0.27, 0.12], 0.27, "got worse"),
        ([0.11, 0.098], 0.098, "chance level"),
        ([0.15, 0.11], 0.15, "chance level"),
        ([0.1, 0.62, 0.6], 0.6, None),
    ],
)
def test_poor_result_warns_without_a_trouble_hook(tmp_path, accuracies, expected_accuracy, expected_warning):
    tracker = create_tracker(create_classifier(*"0123456789"), tmp_path)
    for accuracy in accuracies:
        save_current = partial(save_classifier, tmp_path, accuracy=accuracy)
        tracker.update_best({"accuracy": accuracy}, save_current)
        assert tracker.warning is None
    tracker.save_result(save_current, completed=True)
    assert read_model_metadata(tmp_path / "model.safetensors").metrics == {"accuracy": expected_accuracy}
    assert expected_warning in tracker.warning if expected_warning else tracker.warning is None


def test_regression_warns_when_best_weights_are_missing(tmp_path):
    tracker = create_tracker(create_classifier(), tmp_path)
    save_current = partial(save_classifier, tmp_path, accuracy=0.6)
    tracker.restore_evaluations([{"accuracy": 0.9}])
    tracker.update_best({"accuracy": 0.6}, save_current)
    assert tracker.save_result(save_current) == {}
    assert "its best was 0.9" in tracker.warning and "no longer stored" in tracker.warning


@pytest.mark.parametrize(
    ("untrained", "best", "last", "is_worse", "has_learned"),
    [
        (2.3, 0.30, 0.34, False, True),
        (2.3, 0.001, 0.003, False, True),
        (2.3, 0.3, 1.0, True, True),
        (1000, 0.1, 50, True, True),
        (2.31, 2.29, 2.30, False, False),
        (-100, -300, -295, False, True),
    ],
)
def test_loss_is_compared_with_best_and_untrained_values(untrained, best, last, is_worse, has_learned):
    baseline = Baseline("held_out_loss", maximize=False, untrained_value=untrained, sample_count=1000)
    assert baseline.is_clearly_worse(last, best) == is_worse
    assert (baseline.describe_no_progress(last) is None) == has_learned


def test_unwritable_output_directory_falls_back_to_home(tmp_path):
    (tmp_path / "file").touch()
    relocations = []
    directory = OutputDirectory(
        tmp_path / "file" / "out", "id", home=tmp_path, on_relocate=relocations.append
    )
    assert [directory.claim(), directory.claim()] == relocations * 2 == [tmp_path / "runs" / "out-id"] * 2


@pytest.mark.parametrize(
    ("classes", "reinitialized_names"), [(("cat", "dog"), []), (("ant", "bee"), ["5.weight", "5.bias"])]
)
def test_head_is_loaded_only_for_identical_classes(tmp_path, classes, reinitialized_names):
    stored, model = save_classifier(tmp_path).state_dict(), (recipe := create_classifier(*classes)).build()
    load_initial_weights(tmp_path, model, recipe)
    changed_names = [
        name for name, value in model.state_dict().items() if not torch.equal(value, stored[name])
    ]
    assert changed_names == reinitialized_names


def test_failed_export_leaves_no_files(tmp_path):
    save_classifier(tmp_path)
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples" / "iteration_000001.png").write_bytes(b"truncated")
    (tmp_path / "empty").mkdir()
    for output_directory in "new", "empty":
        with pytest.raises(UserError, match="iteration_000001"):
            export_model(tmp_path, tmp_path / output_directory, None)
    assert not (tmp_path / "new").exists() and not any((tmp_path / "empty").iterdir())


def test_sweep_directory_exports_its_best_trial(tmp_path):
    for number in 1, 2:
        save_classifier(trial := tmp_path / f"trial-00{number}", accuracy=number / 4)
        (trial / "summary.json").write_text(
            json.dumps({"job_id": str(number), "job": {"name": f"t{number}"}})
        )
    with pytest.raises(UserError, match="no best model yet"):
        export_model(tmp_path, tmp_path / "out", None)
    save_classifier(tmp_path, accuracy=0.5)
    (tmp_path / "summary.json").write_text(json.dumps({"sweep_id": "s", "best": "2"}))
    for source, title in (tmp_path, "# t2"), (tmp_path / "model.safetensors", "# mlp"):
        export_model(source, output_directory := tmp_path / f"from {source.name}", None)
        assert title in (output_directory / "README.md").read_text()
        assert read_model_metadata(output_directory / "model.safetensors").metrics == {"accuracy": 0.5}
