"""Building the task message of each planned unit."""

from collections.abc import Sequence
from typing import Literal

from gradchord.config.job import PublishSpec
from gradchord.coordinator.bucket.assets import JobAssets
from gradchord.coordinator.bucket.object_store import URL_LIFETIME_SECONDS, ObjectStore, build_job_key
from gradchord.coordinator.domain.planning import Plan
from gradchord.coordinator.domain.records import DispatchedUnit, Job
from gradchord.coordinator.iteration.commit import TrainingState
from gradchord.coordinator.iteration.plan import Planner
from gradchord.coordinator.iteration.policy import UpdatePolicy
from gradchord.models.data.order import SampleOrder, count_samples
from gradchord.tasks.messages import OptimizerStateUrls, Overlap, WeightsManifest, WorkUnit


class WorkUnitBuilder:
    def __init__(
        self,
        job: Job,
        assets: JobAssets,
        planner: Planner,
        state: TrainingState,
        store: ObjectStore,
        policy: UpdatePolicy,
    ) -> None:
        self._job = job
        self._mode = job.spec.mode
        # Workers must not learn where the results go, or where the initial weights came from.
        self._worker_spec = job.spec.model_copy(update={"publish": PublishSpec(), "init_from": None})
        self._assets = assets
        self._planner = planner
        self._state = state
        self._store = store
        self._policy = policy
        self._order = SampleOrder(job.spec.hyperparameters.seed, assets.data.size, assets.data.shard_size)

    def build_messages(
        self, plan: Plan, units: Sequence[DispatchedUnit], weights: WeightsManifest, iteration: int
    ) -> list[WorkUnit]:
        last_commit, sends_buffers = self._state.last_commit, not plan.overlap or plan.overlap.sends_buffers
        # The round in flight is assumed to commit as many samples as the last one.
        samples_before = last_commit.samples_seen + (
            iteration - last_commit.iteration - 1
        ) * last_commit.timing.get("samples", 0)
        dataset, total_samples = self._assets.data, self._planner.total_samples
        # The schedule advances by the whole iteration's samples while each worker computes its own.
        iteration_samples = sum(count_samples(unit.spans) for unit in plan.units)
        codecs = {unit.position: unit.codec for unit in plan.units}
        return [
            WorkUnit(
                id=unit.id,
                job_id=self._job.id,
                job=self._worker_spec,
                data=dataset.info,
                code=self._assets.get_url("code"),
                frozen=self._assets.get_url("frozen"),
                order=self._order,
                spans=unit.spans,
                shards={
                    shard: dataset.get_shard_url(self._store, shard)
                    for window, _ in self._order.iter_windows(unit.spans)
                    for shard in window.shards
                },
                weights=weights,
                overlap=self._build_overlap(plan, unit, iteration),
                batch_size=plan.tuning.batch_size,
                lr=plan.tuning.lr,
                progress=min(1.0, samples_before / total_samples),
                progress_per_sample=iteration_samples / count_samples(unit.spans) / total_samples,
                seconds=plan.time_limit_seconds,
                optimizer=self._select_optimizer_state(plan, unit),
                stateless=self._is_stateless(unit),
                codec=codecs[unit.position],
                upload_url=self._presign_upload(
                    iteration,
                    unit.id,
                    self._state.model.get_update_size(codecs[unit.position], sends_buffers),
                    int(min(self._policy.get_url_lifetime(unit, plan), URL_LIFETIME_SECONDS)),
                ),
            )
            for unit in units
        ]

    def _build_overlap(self, plan: Plan, unit: DispatchedUnit, iteration: int) -> Overlap | None:
        if not plan.overlap:
            return None
        return Overlap(
            iteration=iteration,
            committed_unit_ids=self._state.list_committed_unit_ids(unit.worker_name),
            min_seconds=plan.overlap.min_seconds,
            sends_buffers=plan.overlap.sends_buffers,
        )

    def _select_optimizer_state(
        self, plan: Plan, unit: DispatchedUnit
    ) -> Literal["reset", "keep"] | OptimizerStateUrls:
        if self._mode.exchanges_gradients:
            return "reset"
        is_only_unit = len(plan.units) == 1
        # Untrusted state could not be verified, and the next worker would continue from it.
        if is_only_unit and self._mode.stores_optimizer_state and self._policy.is_trusted(unit):
            return OptimizerStateUrls(
                previous=self._state.presign_optimizer_state(),
                upload_url=self._presign_upload(
                    self._state.last_commit.iteration + 1, f"{unit.id}.optimizer", None
                ),
            )
        keeps_state = is_only_unit or self._planner.recipe.keep_optimizer
        return "keep" if keeps_state and not self._is_stateless(unit) else "reset"

    def _is_stateless(self, unit: DispatchedUnit) -> bool:
        """Cached state would make a deterministic job depend on which worker ran each unit."""
        return self._mode.is_deterministic or self._policy.requires_stateless(unit)

    def _presign_upload(
        self, iteration: int, name: str, size: int | None, lifetime: int = URL_LIFETIME_SECONDS
    ) -> str:
        key = build_job_key(self._job.id, "uploads", iteration, name)
        return self._store.presign_upload(key, size, lifetime)
