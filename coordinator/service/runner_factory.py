"""Assembling a job's runner from the services that all jobs share."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.bucket.assets import JobAssets
from gradchord.coordinator.bucket.checkpoints import CheckpointStore
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.domain.clock import SYSTEM_CLOCK
from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.iteration.commit import TrainingState
from gradchord.coordinator.iteration.global_model import GlobalModel
from gradchord.coordinator.iteration.plan import Planner
from gradchord.coordinator.iteration.round import RoundExecutor
from gradchord.coordinator.iteration.runner import IterationRunner
from gradchord.coordinator.iteration.unit_builder import WorkUnitBuilder
from gradchord.coordinator.jobs.runner import JobRunner, StopRequest
from gradchord.coordinator.jobs.script_results import ScriptResults
from gradchord.coordinator.jobs.script_runner import ScriptJobRunner
from gradchord.coordinator.jobs.training_runner import TrainingJobRunner
from gradchord.coordinator.postgres.commit_log import CommitLog
from gradchord.coordinator.postgres.job_queue import REQUEST_REASONS
from gradchord.coordinator.postgres.members import MemberRepository
from gradchord.coordinator.results.output_directory import OutputDirectory
from gradchord.coordinator.results.reporter import Reporter
from gradchord.coordinator.verification.spot_check import SpotCheckExecutor
from gradchord.coordinator.verification.verifier import UpdateVerifier
from gradchord.coordinator.workers.heartbeat_consumer import HeartbeatConsumer
from gradchord.coordinator.workers.job_pool import JobWorkerPool
from gradchord.models.flat_model import FlatModel
from gradchord.models.registry import make_recipe

log = logging.getLogger("gradchord")


@dataclass(frozen=True)
class RunnerFactory:
    home: Path
    commit_log: CommitLog
    members: MemberRepository
    store: ObjectStore
    dispatcher: Dispatcher
    heartbeats: HeartbeatConsumer
    spot_checks: SpotCheckExecutor

    def create_runner(self, job: Job) -> JobRunner:
        """Claim the job, so that no other coordinator can commit to it."""
        self.commit_log.claim_job(job)
        assets, on_relocate = JobAssets(job, self.store), partial(self.commit_log.set_output_directory, job)
        output_directory = OutputDirectory(job.output, job.id, home=self.home, on_relocate=on_relocate)
        if job.spec.script:
            results = ScriptResults(job.id, output_directory, self.store, self.heartbeats.registry)
            return ScriptJobRunner(job, self.commit_log, assets, results, self.dispatcher, self.heartbeats)
        return self._create_training_runner(job, assets, output_directory)

    def cancel_job(self, job: Job) -> None:
        """End a job that is not running. It is loaded once more if it has results to save."""
        request = StopRequest("CANCELLED", REQUEST_REASONS["CANCELLED"])
        if job.dataset and (job.spec.script or next(self.commit_log.iter_iterations(job), None)):
            (runner := self.create_runner(job)).stop(request)
            self.commit_log.save_progress(job, runner.run())
        else:
            self.commit_log.claim_job(job)
            CheckpointStore(job.id, self.store, self.home).delete_job_objects()
            self.commit_log.set_status(job, *request)

    def _create_training_runner(
        self, job: Job, assets: JobAssets, output_directory: OutputDirectory
    ) -> JobRunner:
        if assets.code and (edited_files := assets.code.find_edited_files()):
            log.warning(
                "A job keeps the code that it started with, so the changes to %s do not apply. "
                "To use them, start a new job with --set init_from=%s",
                ", ".join(edited_files),
                job.output,
            )
        spec, registry = job.spec, self.heartbeats.registry
        recipe = make_recipe(spec.model, assets.data.info, assets.code)
        model = GlobalModel(spec.mode, FlatModel(recipe, spec.hyperparameters.seed))
        checkpoints = CheckpointStore(job.id, self.store, self.home)
        state = TrainingState(job, model, self.commit_log, self.store, checkpoints)
        total_samples = assets.data.size * spec.hyperparameters.epochs
        planner = Planner(spec, recipe, total_samples, model.get_update_size)
        policy = UpdateVerifier(job, state, registry, self.members, self.spot_checks)
        pool = JobWorkerPool(job, registry)
        builder = WorkUnitBuilder(job, assets, planner, state, self.store, policy)
        rounds = RoundExecutor(self.dispatcher, self.heartbeats, pool, SYSTEM_CLOCK)
        iterations = IterationRunner(planner, pool, builder, rounds, state, policy, SYSTEM_CLOCK)
        reporter = Reporter(job, assets, recipe, output_directory, self.commit_log, self.store, checkpoints)
        return TrainingJobRunner(job, self.commit_log, iterations, reporter)
