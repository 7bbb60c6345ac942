"""A job's committed state: advancing it by one iteration, and restoring it after a crash."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from gradchord.config.errors import GradchordError
from gradchord.coordinator.bucket.checkpoints import CheckpointStore
from gradchord.coordinator.bucket.object_store import ObjectStore, build_job_key
from gradchord.coordinator.domain.records import CompletedUnit, DispatchedUnit, IterationRecord, Job
from gradchord.coordinator.iteration.aggregate import MeanAggregator, TrimmedMeanAggregator
from gradchord.coordinator.iteration.global_model import GlobalModel
from gradchord.coordinator.iteration.update_log import UpdateLog
from gradchord.coordinator.iteration.weight_store import WeightStore
from gradchord.coordinator.postgres.commit_log import CommitLog
from gradchord.models.data.order import count_samples, merge_spans, split_spans
from gradchord.models.recipe import Tuning
from gradchord.tasks.messages import BlobUrl, UpdateResult, WireCodec
from gradchord.tasks.payloads import Payload

RECENT_COMMITS = 4
"""An overlapped worker that misses its next units still learns which of its updates were committed."""


class TrainingState:
    """Used only by its job's thread."""

    def __init__(
        self,
        job: Job,
        model: GlobalModel,
        commit_log: CommitLog,
        store: ObjectStore,
        checkpoints: CheckpointStore,
    ) -> None:
        self.model = model
        self.checkpoints = checkpoints
        self.temporary_directory = checkpoints.temporary_directory
        self.weight_store = WeightStore(job.id, model.replica, store)
        self.update_log = UpdateLog(
            job.id, model.replica, store, model.get_update_size(job.spec.mode.delta_codec)
        )
        self.last_commit = IterationRecord()
        self.is_consistent = False
        """Whether the weights in memory are those of the last commit."""
        self._recent_units: deque[list[CompletedUnit]] = deque([[]], maxlen=RECENT_COMMITS)
        self._job = job
        self._commit_log = commit_log
        self._store = store

    def record_dispatch(self, units: Sequence[DispatchedUnit], iteration: int) -> None:
        self._commit_log.record_dispatch(self._job, iteration, units)

    def commit_iteration(
        self,
        aggregator: MeanAggregator,
        units: list[CompletedUnit],
        tuning: Tuning,
        train_seconds: float,
        delta_codec: WireCodec | None,
    ) -> None:
        record = replace(self._build_record(units, tuning, train_seconds), delta_codec=delta_codec)
        self.is_consistent = False
        delta = self.model.apply_update(aggregator, tuning, record.samples_seen, delta_codec)
        self.weight_store.publish_delta(delta, delta_codec or self.model.replica.delta_codec)
        self._store.flush()
        self._commit_log.commit_iteration(self._job, record, units)
        self._recent_units.append(units)
        self.last_commit, self.is_consistent = record, True

    def restore_weights(self) -> None:
        """Load the newest valid checkpoint, and replay the iterations that were committed after it."""
        checkpoint_iteration, state = self.checkpoints.load()
        self.model.load_state_dict(state, checkpoint_iteration)
        del state
        self.weight_store.reset()
        self.last_commit = IterationRecord()
        for record in self._commit_log.iter_iterations(self._job, checkpoint_iteration):
            units = self._commit_log.get_committed_units(self._job, record.iteration)
            self._recent_units.append(units)
            self.last_commit = record
            if record.iteration > checkpoint_iteration:
                assert record.tuning
                aggregator = self.aggregate_updates(units, self.update_log.read_updates(units))
                self.model.apply_update(aggregator, record.tuning, record.samples_seen, record.delta_codec)
        if self.last_commit.iteration != self.model.replica.iteration:
            raise GradchordError(
                f"The bucket has a newer checkpoint of job {self._job.id} than the database."
            )
        self.is_consistent = True

    def create_aggregator(self, units: Sequence[CompletedUnit]) -> MeanAggregator:
        replica, method = self.model.replica, self._job.spec.aggregation.method
        if method == "mean":
            return MeanAggregator(replica, keep_decoded=any(each.unit.needs_inspection for each in units))
        return TrimmedMeanAggregator(
            replica, median=method == "median", temporary_directory=self.temporary_directory
        )

    def aggregate_updates(self, units: Sequence[CompletedUnit], updates: Iterable[Payload]) -> MeanAggregator:
        aggregator = self.create_aggregator(units)
        for completed, update in zip(units, updates, strict=True):
            result = completed.result
            aggregator.add_update(update, result.codec, result.samples, result.steps, completed.weight)
        return aggregator

    def list_committed_unit_ids(self, worker: str) -> list[str]:
        return [each.unit.id for units in self._recent_units for each in units if each.worker == worker]

    def presign_optimizer_state(self) -> BlobUrl | None:
        """The state that was uploaded with the last committed update, if any."""
        for completed in reversed(self._recent_units[-1]):
            if blob := completed.result.optimizer:
                name = f"{completed.unit.id}.optimizer"
                key = build_job_key(self._job.id, "log", self.last_commit.iteration, name)
                return self._store.presign_download(key, blob)
        return None

    def _build_record(
        self, units: list[CompletedUnit], tuning: Tuning, train_seconds: float
    ) -> IterationRecord:
        previous, results = self.last_commit, [completed.result for completed in units]
        spans = [span for each in units for span in split_spans(each.unit.spans, each.result.samples)[0]]
        sample_count, losses = count_samples(spans), Counter[str]()
        for result in results:
            losses.update(
                {name: loss * result.samples / sample_count for name, loss in result.losses.items()}
            )
        step_count = 1 if self._job.spec.mode.exchanges_gradients else max(result.steps for result in results)
        uploads = [blob for result in results for blob in (result.update, result.optimizer) if blob]
        return IterationRecord(
            iteration=previous.iteration + 1,
            seen=merge_spans(previous.seen + spans),
            steps=previous.steps + step_count,
            train_seconds=train_seconds,
            bytes_up=previous.bytes_up + sum(blob.size for blob in uploads),
            bytes_down=previous.bytes_down + sum(result.bytes_down for result in results),
            workers=len({completed.worker for completed in units}),
            tuning=tuning,
            metrics=dict(losses),
            timing=_summarize_timing(results, train_seconds - previous.train_seconds)
            | {"samples": sample_count},
        )


def _summarize_timing(results: list[UpdateResult], seconds: float) -> dict[str, float]:
    phases = {
        "download": fmean(result.download_seconds for result in results),
        "compute": fmean(result.compute_seconds for result in results),
        "upload": fmean(result.upload_seconds for result in results),
    }
    timing = phases | {"waiting": max(0, seconds - sum(phases.values())), "seconds": seconds}
    return {name: round(value, 4) for name, value in timing.items()}
