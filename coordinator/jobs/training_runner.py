"""Running a training job: its iterations, and the checkpoints and reports between them."""

import time
from collections import deque
from typing import Any, override

from gradchord.coordinator.domain.records import FINAL_STATUSES, IterationRecord, Job, Status
from gradchord.coordinator.iteration.round import POLL_SECONDS
from gradchord.coordinator.iteration.runner import IterationRunner
from gradchord.coordinator.jobs.runner import JobRunner, describe_workers
from gradchord.coordinator.postgres.commit_log import CommitLog
from gradchord.coordinator.results.output_directory import MODEL_FILE
from gradchord.coordinator.results.reporter import Reporter
from gradchord.coordinator.workers.state import WorkerState

SPEED_WINDOW_SECONDS = 10
SLOW_ITERATION_SECONDS = 10


class TrainingJobRunner(JobRunner):
    def __init__(
        self, job: Job, commit_log: CommitLog, iterations: IterationRunner, reporter: Reporter
    ) -> None:
        self._iterations = iterations
        self._state = iterations.state
        self._pool = iterations.pool
        self._reporter = reporter
        self._recent_commits: deque[IterationRecord] = deque()
        self._checkpointed_steps = 0
        self._dispatched_at = 0.0
        super().__init__(job, commit_log)

    @property
    @override
    def needs_workers(self) -> bool:
        """The next job gets them while this one saves its results."""
        return super().needs_workers and bool(self._iterations.pending_spans)

    @override
    def _run_once(self) -> None:
        state = self._state
        if not state.is_consistent:
            self._update_progress("loading the weights")
            state.restore_weights()
            self._checkpointed_steps = state.last_commit.steps
            self._reporter.rebuild_outputs(state.last_commit)
        if not self._iterations.pending_spans:
            self._end_job("COMPLETED", "all epochs are done")
        elif self._stop_request:
            self._end_job(*self._stop_request)
        else:
            self._run_round()

    def _run_round(self) -> None:
        self._dispatched_at, previous_commit = time.monotonic(), self._state.last_commit
        if not self._iterations.run_round(self._on_dispatched, self._on_poll):
            self._report_last_commit()
            self._update_progress(self._explain_wait())
            time.sleep(POLL_SECONDS)
        elif self._state.last_commit is not previous_commit:
            self._set_status("RUNNING", "an iteration was committed")
            self._update_progress("")

    def _on_dispatched(self) -> None:
        if self._status == "QUEUED":
            self._set_status("RUNNING", "its first units were dispatched")
        self._report_last_commit()

    def _on_poll(self) -> None:
        self._check_aborted()
        busy_names = [worker.name for worker in self._list_workers() if worker.unit_id]
        if self._stop_request:
            self._update_progress("finishing this iteration; a second Ctrl-C drops it")
        elif time.monotonic() - self._dispatched_at > SLOW_ITERATION_SECONDS and 0 < len(busy_names) <= 3:
            self._update_progress(f"waiting for {', '.join(busy_names)}")
        else:
            self._update_progress("")

    def _report_last_commit(self) -> None:
        """Hand the weights to the background threads. It runs while the workers compute."""
        state, record, recent = self._state, self._state.last_commit, self._recent_commits
        if recent and recent[-1].iteration == record.iteration:
            return
        recent.append(record)
        while len(recent) > 2 and record.train_seconds - recent[1].train_seconds > SPEED_WINDOW_SECONDS:
            recent.popleft()
        is_due = record.steps - self._checkpointed_steps >= self.job.spec.checkpointing.every_n_steps
        is_due = is_due and not state.checkpoints.is_saving
        self._reporter.report_iteration(record, state.model.get_model_weights(), checkpoint=is_due)
        if is_due:
            self._checkpointed_steps = record.steps
            state.checkpoints.save(record.iteration, state.model.state_dict())

    def _explain_wait(self) -> str:
        workers = self._pool.list_workers()
        failure = next((worker.last_failure for worker in workers if worker.last_failure), "")
        if not workers and self._pool.has_suspended_workers():
            failure = self._pool.last_failure
        if failure:
            self._set_status("RECOVERING", failure)
            return f"waiting to try again: {failure.splitlines()[-1]}"
        return "waiting for the workers to finish their last units" if workers else self._pool.explain_wait()

    @override
    def _save_results(self, status: Status) -> None:
        state = self._state
        if state.is_consistent:
            self._iterations.policy.apply_findings(is_final=True)
            if status not in FINAL_STATUSES:
                state.checkpoints.save(state.last_commit.iteration, state.model.state_dict()).result()
        weights = state.model.get_model_weights() if state.is_consistent else None
        self._reporter.save_final_results(state.last_commit, weights, status)

    @override
    def _delete_objects(self, status: Status) -> None:
        if status in FINAL_STATUSES:
            model_path = self._reporter.output_directory.claim() / MODEL_FILE
            keeps_model = self.job.spec.checkpointing.enabled and model_path.exists()
            self._state.checkpoints.delete_job_objects(keep=model_path if keeps_model else None)

    @override
    def _release_resources(self) -> None:
        self._reporter.close()
        self._iterations.rounds.revoke_all_units()

    @override
    def _get_progress_fields(self) -> dict[str, Any]:
        record, recent = self._state.last_commit, self._recent_commits
        total_samples, epochs = self._iterations.planner.total_samples, self.job.spec.hyperparameters.epochs
        speed = None
        if recent and (seconds := record.train_seconds - recent[0].train_seconds):
            speed = (record.samples_seen - recent[0].samples_seen) / seconds
        return {
            "epochs": epochs,
            "epochs_done": record.samples_seen * epochs / total_samples,
            "samples": total_samples,
            "iteration": record.iteration,
            "metrics": record.metrics | self._reporter.evaluation,
            "lr": record.tuning.lr if record.tuning else None,
            "batch_size": record.tuning.batch_size if record.tuning else None,
            "samples_per_second": speed,
            "seconds_left": max(0, total_samples - record.samples_seen) / speed if speed else None,
            "workers": describe_workers(self._list_workers()),
            "warning": self._reporter.warning,
        }

    def _list_workers(self) -> list[WorkerState]:
        """The job's workers, and those without a job."""
        return [
            worker for worker in self._pool.registry.workers.values() if worker.job_id in (self.job.id, None)
        ]
