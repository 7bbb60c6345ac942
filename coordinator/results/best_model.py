"""Tracking the best model, and saving it as the result if training has degraded since."""

import json
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from gradchord.config.files import write_atomically
from gradchord.coordinator.bucket.checkpoints import CheckpointStore
from gradchord.coordinator.results.ending import Baseline
from gradchord.coordinator.results.model_file import read_metadata
from gradchord.coordinator.results.output_directory import (
    BEST_MODEL_FILE,
    LAST_MODEL_FILE,
    MODEL_FILE,
    OutputDirectory,
)
from gradchord.models.code_bundle import wrap_user_errors
from gradchord.models.recipe import Recipe

Metrics = dict[str, float]
SaveModel = Callable[[str], None]
"""Saves the current weights under the given file name."""

log = logging.getLogger("gradchord")


class BestModelTracker:
    def __init__(
        self, recipe: Recipe, output_directory: OutputDirectory, checkpoints: CheckpointStore
    ) -> None:
        self.warning: str | None = None
        self.baseline = recipe.goal and Baseline(
            recipe.goal[1], recipe.goal[0] == "max", len(recipe.data.classes)
        )
        self._recipe = recipe
        self._output_directory = output_directory
        self._checkpoints = checkpoints
        self._recipe_warning: str | None = None
        self._is_evaluated = False
        self._last_metrics: Metrics = {}
        self._best_metrics: Metrics = {}
        """The metrics of the best evaluation, even if its weights are lost."""
        self._bucket_metrics: Metrics | None = None
        # A resumed job may already have model files. A newer format raises here, so it is not overwritten.
        _read_metrics(output_directory.claim() / MODEL_FILE)
        self._saved_metrics = _read_metrics(output_directory.claim() / BEST_MODEL_FILE)

    def restore_evaluations(self, evaluations: Iterable[Metrics]) -> None:
        """Continue from the job's stored state."""
        self.synchronize_best()
        for metrics in evaluations:
            self._record_evaluation(metrics)

    def synchronize_best(self) -> None:
        """Copy the better of the local and the bucket's best model over the other."""
        if not self.baseline:
            return
        local_metrics = _read_metrics(self._output_directory.claim() / BEST_MODEL_FILE)
        if self._bucket_metrics is None or self._is_better(self._bucket_metrics, local_metrics):
            with self._checkpoints.download_best() as download_path:
                bucket_metrics = _read_metrics(download_path)
                if self._is_better(bucket_metrics, local_metrics):
                    write_atomically(
                        self._output_directory.claim() / BEST_MODEL_FILE, download_path.read_bytes()
                    )
                    local_metrics = bucket_metrics
            self._bucket_metrics = bucket_metrics
        if self._is_better(local_metrics, self._bucket_metrics):
            self._checkpoints.upload_best(self._output_directory.claim() / BEST_MODEL_FILE)
            self._bucket_metrics = local_metrics
        self._saved_metrics = local_metrics

    def update_best(self, metrics: Metrics, save_model: SaveModel) -> None:
        self._last_metrics, self._is_evaluated = metrics, True
        if self._is_better(metrics, self._saved_metrics):
            save_model(BEST_MODEL_FILE)
            self._saved_metrics = metrics
        self._record_evaluation(self._saved_metrics)
        with wrap_user_errors("model: trouble() failed"):
            recipe_warning = self._recipe.trouble(metrics, self._best_metrics) if self._best_metrics else None
        if recipe_warning and not self._recipe_warning:
            log.warning("%s", recipe_warning)
        self._recipe_warning = recipe_warning
        self.warning = recipe_warning and f"{recipe_warning} The best model so far is {BEST_MODEL_FILE}."

    def save_result(self, save_model: SaveModel, *, completed: bool = False) -> Metrics:
        """Write MODEL_FILE. Return its metrics if it is the best model instead of the last, or else {}."""
        best = _read_metrics(self._output_directory.claim() / BEST_MODEL_FILE)
        problem = self._recipe_warning or self._describe_regression()
        # A lack of progress is only a problem once the job has completed.
        if not problem and completed and (problem := self._describe_no_progress(self._last_metrics)):
            best = {} if self._describe_no_progress(best) else best
        if problem and best and (self._recipe_warning or self._is_better(best, self._last_metrics)):
            save_model(LAST_MODEL_FILE)
            content = (self._output_directory.claim() / BEST_MODEL_FILE).read_bytes()
            write_atomically(self._output_directory.claim() / MODEL_FILE, content)
            self.warning = (
                f"{problem} So {MODEL_FILE} is the best model so far, and {LAST_MODEL_FILE} is the last."
            )
        else:
            save_model(MODEL_FILE)
            # An earlier call may have written it for a problem that has since been resolved.
            (self._output_directory.claim() / LAST_MODEL_FILE).unlink(missing_ok=True)
            self.warning, best = problem and f"{problem} Try another hyperparameters.lr.", {}
        if problem and self._is_better(self._best_metrics, self._saved_metrics):
            self.warning = f"{self.warning} The weights of the best evaluation are no longer stored."
        return best

    def _describe_regression(self) -> str | None:
        if not (self.baseline and self._best_metrics and self._is_evaluated):
            return None
        name = self.baseline.metric
        value, best = self._last_metrics.get(name), self._best_metrics[name]
        if value is None:
            return f"The last evaluation gave no finite {name}; the best was {best:.4g}."
        if self.baseline.is_clearly_worse(value, best):
            return f"The model got worse: its last {name} is {value:.4g}, and its best was {best:.4g}."
        return None

    def _describe_no_progress(self, metrics: Metrics) -> str | None:
        if self.baseline and self.baseline.metric in metrics:
            return self.baseline.describe_no_progress(metrics[self.baseline.metric])
        return None

    def _record_evaluation(self, metrics: Metrics) -> None:
        if self._is_better(metrics, self._best_metrics):
            self._best_metrics = metrics

    def _is_better(self, metrics: Metrics, reference: Metrics) -> bool:
        if not self.baseline or (name := self.baseline.metric) not in metrics:
            return False
        return name not in reference or self.baseline.compute_gain(metrics[name], reference[name]) > 0


def _read_metrics(path: Path) -> Metrics:
    """Return {} if the model file is missing or corrupt."""
    with suppress(OSError, SafetensorError, KeyError):
        return dict(json.loads(read_metadata(path)["metrics"]))
    return {}
