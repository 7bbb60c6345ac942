"""Evaluating the model and updating the output directory in a background thread."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from torch import Tensor

from gradchord.config.errors import GradchordError, UserError
from gradchord.config.files import write_atomically
from gradchord.config.terminal import escape_text
from gradchord.coordinator.bucket.assets import JobAssets
from gradchord.coordinator.bucket.checkpoints import CheckpointStore
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.domain.records import FINAL_STATUSES, IterationRecord, Job, Status
from gradchord.coordinator.postgres.commit_log import CommitLog
from gradchord.coordinator.postgres.log_store import current_job
from gradchord.coordinator.results import summary
from gradchord.coordinator.results.best_model import BestModelTracker
from gradchord.coordinator.results.images import render_plot, render_sample_grid
from gradchord.coordinator.results.model_file import save_model
from gradchord.coordinator.results.output_directory import OutputDirectory, sort_by_iteration
from gradchord.coordinator.results.publishing.publisher import PublisherGroup
from gradchord.models.evaluation import evaluate_model, generate_text
from gradchord.models.flat_model import RNG_LOCK, Buffers, FlatModel
from gradchord.models.recipe import Batch, Recipe

EVALUATION_CPU_FRACTION = 0.03
"""The fraction of one core that evaluation may use. The coordinator's machine often trains too."""
MIN_EVALUATION_INTERVAL_SECONDS = 5
SINGLE_WORKER_EVALUATION_DELAY_SECONDS = 60
MAX_LOCAL_CHECKPOINTS = 3
MAX_SNAPSHOT_BYTES = 512 * 10**6
"""The total size of a job's queued copies of its weights. One copy is allowed regardless of its size."""
MAX_SNAPSHOT_COUNT = 16
"""Bounds the backlog of a small model, which a job must process before it can stop."""

Weights = tuple[Tensor, Buffers]

log = logging.getLogger("gradchord")


class ReportActions(NamedTuple):
    """The actions for one iteration that need its weights."""

    evaluate: bool = False
    sample: bool = False
    checkpoint: bool = False
    publish_model: bool = False


class Reporter:
    def __init__(
        self,
        job: Job,
        assets: JobAssets,
        recipe: Recipe,
        output_directory: OutputDirectory,
        commit_log: CommitLog,
        store: ObjectStore,
        checkpoints: CheckpointStore,
    ) -> None:
        self.evaluation: dict[str, float] = {}
        self.output_directory = output_directory
        self._best_model = BestModelTracker(recipe, self.output_directory, checkpoints)
        self._job = job
        self._dataset = assets.data
        self._code = assets.code
        self._publishers = PublisherGroup(
            job, self.output_directory, partial(commit_log.iter_iterations, job)
        )
        self._commit_log = commit_log
        self._store = store
        self._recipe = recipe
        self._frozen_weights = assets.read("frozen")
        self._executor = ThreadPoolExecutor(1, "reporter", current_job.set, (job.id,))
        self._model_tasks = deque[Future[None]]()
        """Submitted tasks that use `_flat_model`, oldest first. Each holds at most one snapshot."""
        self._reported_iteration = self._last_interval_index = 0
        self._is_restored = False
        self._is_checkpoint_due = self._is_publish_due = False
        self._failed_hooks: set[str] = set()
        # Delay the first evaluation, which would be significant overhead for a sweep's many short jobs.
        self._evaluate_after = time.monotonic() + (
            SINGLE_WORKER_EVALUATION_DELAY_SECONDS if job.spec.mode.is_single_worker else 0
        )
        self._save_summary(IterationRecord(), "QUEUED")

    @property
    def warning(self) -> str | None:
        return " ".join(filter(None, (self._best_model.warning, self.output_directory.warning))) or None

    @cached_property
    def _flat_model(self) -> FlatModel:
        """Built on first use. Only the reporter's thread may access it."""
        flat_model = FlatModel(self._recipe, self._job.spec.hyperparameters.seed)
        flat_model.model.eval()
        if self._frozen_weights:
            flat_model.load_frozen(self._frozen_weights)
            self._frozen_weights = None
        return flat_model

    def rebuild_outputs(self, record: IterationRecord) -> None:
        """Rewrite the output files from the commit log, because a crash may have left them stale."""
        self._executor.submit(self._write_records, record, "RUNNING").result()
        self._reported_iteration = record.iteration
        if not self._is_restored:
            self._best_model.restore_evaluations(self._commit_log.get_evaluations(self._job))
            self._model_tasks.append(self._executor.submit(self._measure_untrained_model))
            self._is_restored = True
        if record.iteration:
            self._publishers.enqueue_iteration(record.iteration, with_model=False)

    def report_iteration(self, record: IterationRecord, weights: Weights, *, checkpoint: bool) -> None:
        """Queue the iteration, with a copy of `weights` if it needs them. Blocks only at a snapshot limit."""
        if record.iteration <= self._reported_iteration:
            return
        self._reported_iteration = record.iteration
        self._wait_for_tasks(max_pending=MAX_SNAPSHOT_COUNT)  # only removes finished tasks
        actions = self._select_actions(record, checkpoint=checkpoint)
        snapshot = self._take_snapshot(*weights) if any(actions) else None
        task = self._executor.submit(self._run_actions, record, actions, snapshot)
        if snapshot:
            self._model_tasks.append(task)

    def save_final_results(self, record: IterationRecord, weights: Weights | None, status: Status) -> None:
        """If `weights` is None, the output directory keeps its current model."""
        self._executor.submit(self._write_final_results, record, weights, status).result()
        self._publishers.flush_and_stop(status)

    def close(self) -> None:
        self._publishers.stop_threads()

    def _select_actions(self, record: IterationRecord, *, checkpoint: bool) -> ReportActions:
        spec, is_idle = self._job.spec, not self._model_tasks
        self._is_checkpoint_due |= (
            checkpoint and spec.checkpointing.enabled and spec.checkpointing.store == "local"
        )
        self._is_publish_due |= (
            self._publishers.publishes_models and not record.iteration % spec.publish.every_n_iterations
        )
        if spec.evaluations:
            total_samples = self._dataset.size * spec.hyperparameters.epochs
            interval_index = record.samples_seen * spec.evaluations // total_samples
            # `save_final_results` runs the last evaluation.
            evaluate = self._last_interval_index < interval_index < spec.evaluations
            self._last_interval_index = interval_index
        else:
            evaluate = is_idle and time.monotonic() > self._evaluate_after
        sample = record.iteration % spec.sample_interval == 0 if spec.sample_interval else evaluate
        # Checkpoints and publishing need no exact iteration, so they never add a snapshot to a backlog.
        if not (is_idle or evaluate or sample):
            return ReportActions()
        actions = ReportActions(evaluate, sample, self._is_checkpoint_due, self._is_publish_due)
        self._is_checkpoint_due = self._is_publish_due = False
        return actions

    def _take_snapshot(self, parameters: Tensor, buffers: Buffers) -> Weights:
        snapshot_bytes = parameters.nbytes + sum(buffer.nbytes for buffer in buffers)
        capacity = max(1, min(MAX_SNAPSHOT_COUNT, MAX_SNAPSHOT_BYTES // snapshot_bytes))
        self._wait_for_tasks(max_pending=capacity - 1)
        return parameters.clone(), Buffers(*(buffer.clone() for buffer in buffers))

    def _wait_for_tasks(self, max_pending: int) -> None:
        """Remove finished tasks, raising their errors, and wait until at most `max_pending` remain."""
        while (tasks := self._model_tasks) and (tasks[0].done() or len(tasks) > max_pending):
            tasks.popleft().result()

    def _write_final_results(self, record: IterationRecord, weights: Weights | None, status: Status) -> None:
        summary_record = record
        if weights and record.iteration:
            self._best_model.synchronize_best()  # the output directory may have been lost
            self._flat_model.load(*weights)
            record = self._run_evaluation(record)
            self._save_samples(record)
            save_weights = partial(self._save_model, record=record)
            best_metrics = self._best_model.save_result(save_weights, completed=status == "COMPLETED")
            summary_record = replace(record, metrics=best_metrics or record.metrics)
            self.evaluation = summary_record.metrics
            if status not in FINAL_STATUSES:
                self._best_model.synchronize_best()
        self._write_records(summary_record, status)
        if plot := render_plot(self._commit_log.iter_iterations(self._job)):
            write_atomically(self.output_directory.claim() / "loss.png", plot)
        if record.iteration:
            self._publishers.enqueue_iteration(record.iteration, with_model=weights is not None)

    def _run_actions(self, record: IterationRecord, actions: ReportActions, snapshot: Weights | None) -> None:
        try:
            if snapshot:
                self._flat_model.load(*snapshot)
            if actions.checkpoint:
                self._save_model(f"checkpoints/iteration_{record.iteration:06}.safetensors", record)
                checkpoint_paths = sort_by_iteration(
                    self.output_directory.claim().glob("checkpoints/iteration_*")
                )
                for path in checkpoint_paths[:-MAX_LOCAL_CHECKPOINTS]:
                    path.unlink()
            if actions.sample:
                self._save_samples(record)
            if actions.evaluate:
                record = self._run_evaluation(record)
                self._save_summary(record, "RUNNING")
            summary.append_metrics(self.output_directory, self._dataset, record)
            if actions.evaluate or actions.publish_model:
                self._best_model.synchronize_best()
            if actions.publish_model:
                self._best_model.save_result(partial(self._save_model, record=record))
            self._publishers.enqueue_iteration(record.iteration, with_model=actions.publish_model)
        except (GradchordError, OSError) as error:
            # `save_final_results` rewrites the outputs.
            log.debug("Could not report iteration %d: %s", record.iteration, error)

    def _measure_untrained_model(self) -> None:
        """Runs before any trained weights are loaded. On an error, the job has no such baseline."""
        if (baseline := self._best_model.baseline) and not baseline.is_accuracy:
            with suppress(GradchordError), RNG_LOCK:
                metrics = evaluate_model(self._recipe, self._flat_model.model, self._iter_batches())
                baseline.untrained_value = metrics.get(baseline.metric)

    def _run_evaluation(self, record: IterationRecord) -> IterationRecord:
        started_at = time.thread_time()
        metrics, batches = {}, self._iter_batches()
        if self._best_model.baseline:
            batches = self._best_model.baseline.count_samples(batches)
        with self._log_hook_errors("evaluate"):
            metrics = evaluate_model(self._recipe, self._flat_model.model, batches)
        self.evaluation = metrics
        interval_seconds = max(
            MIN_EVALUATION_INTERVAL_SECONDS, (time.thread_time() - started_at) / EVALUATION_CPU_FRACTION
        )
        self._evaluate_after = time.monotonic() + interval_seconds
        record = replace(record, metrics=record.metrics | self.evaluation)
        with self._log_hook_errors("trouble"):
            self._best_model.update_best(self.evaluation, partial(self._save_model, record=record))
        self._commit_log.save_metrics(self._job, record)
        return record

    def _iter_batches(self) -> Iterator[Batch]:
        batch_size = self._job.spec.hyperparameters.batch_size or self._recipe.batch_size
        shards = self._dataset.iter_evaluation_shards(self._store)

        def fetch_shard() -> Batch | None:
            RNG_LOCK.release()  # let other jobs run recipe code while a shard downloads
            try:
                return next(shards, None)
            finally:
                RNG_LOCK.acquire()

        for shard_inputs, targets in iter(fetch_shard, None):
            batches = zip(shard_inputs.split(batch_size), targets.split(batch_size), strict=True)
            for inputs, batch_targets in batches:
                yield self._dataset.info.to_inputs(inputs), batch_targets

    @contextmanager
    def _log_hook_errors(self, hook: str) -> Iterator[None]:
        """Log an error in a recipe's hook once and continue, so that the model is still saved."""
        try:
            with RNG_LOCK:
                yield
        except UserError as error:
            if hook not in self._failed_hooks:
                self._failed_hooks.add(hook)
                log.warning("%s", error)

    def _save_samples(self, record: IterationRecord) -> None:
        stem = f"samples/iteration_{record.iteration:06}"
        with self._log_hook_errors("sample"):
            if grid := render_sample_grid(self._recipe, self._flat_model.model):
                write_atomically(self.output_directory.claim() / f"{stem}.png", grid)
        with self._log_hook_errors("sample_text"):
            if text := generate_text(self._recipe, self._flat_model.model):
                write_atomically(self.output_directory.claim() / f"{stem}.txt", escape_text(text).encode())

    def _save_model(self, name: str, record: IterationRecord) -> None:
        save_model(
            self.output_directory.claim() / name,
            self._flat_model.model,
            self._job.spec,
            self._dataset.info,
            self._code,
            record,
        )

    def _write_records(self, record: IterationRecord, status: Status) -> None:
        summary.save_metrics(
            self.output_directory, self._dataset, self._commit_log.iter_iterations(self._job)
        )
        self._save_summary(record, status)

    def _save_summary(self, record: IterationRecord, status: Status) -> None:
        summary.save_summary(self.output_directory, self._job, self._dataset, record, status, self.warning)
