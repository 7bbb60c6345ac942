"""Computing overlapped units: the worker continues training while it downloads, encodes and uploads.

The worker keeps its own weights θ from unit to unit. An update is the largest part of θ - V, where V is the
replica, less the updates in flight. What it omits stays in θ, and so is part of a later update. When a delta
d arrives, θ gains d and loses the worker's own committed update, which d includes.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradchord.tasks.codecs.codec import Codec, Parts
from gradchord.tasks.messages import UpdateResult, WorkUnit
from gradchord.tasks.payloads import NO_BUFFERS, Payload
from gradchord.tasks.worker.compute import JobRuntime
from gradchord.tasks.worker.synchronizer import FetchedWeights, UnitAbortedError
from gradchord.tasks.worker.training_loop import LocalUpdate

MAX_LAG_ITERATIONS = 3
"""After missing more, a worker discards its unsent progress, which is stale."""


@dataclass
class PendingUpdate:
    unit_id: str
    iteration: int
    codec: Codec
    parts: Parts | None = None
    """Set by the upload thread."""


class FetchedUnit(NamedTuple):
    unit: WorkUnit
    weights: FetchedWeights
    download_seconds: float


class TrainedUnit(NamedTuple):
    fetched: FetchedUnit
    local_update: LocalUpdate
    update: PendingUpdate
    earlier_updates: list[PendingUpdate]
    idle_seconds: float


class OverlappedTrainer:
    """`fetch_unit`, `train_unit` and `upload_update` each run on a thread of their own, in unit order."""

    def __init__(self, runtime: JobRuntime) -> None:
        self.runtime = runtime
        self._replica = runtime.synchronizer.replica
        self._flat_model = runtime.device_group.local_trainer.flat_model
        self._pending_updates: list[PendingUpdate] = []
        self._trained_until: float | None = None
        """None until the model holds θ."""

    def fetch_unit(self, unit: WorkUnit) -> FetchedUnit:
        self.runtime.batch_loader.prefetch_unit(unit)
        started_at = time.perf_counter()
        weights = self.runtime.synchronizer.fetch_weights(unit.weights)
        return FetchedUnit(unit, weights, time.perf_counter() - started_at)

    def train_unit(
        self, fetched: FetchedUnit, is_unit_active: Callable[[], bool], is_next_unit_ready: Callable[[], bool]
    ) -> TrainedUnit:
        """Train until the next unit's delta has arrived, so that units last as long as the link needs."""
        unit, idle_since = fetched.unit, self._trained_until or time.perf_counter()
        assert unit.overlap
        min_seconds, max_seconds = (
            (unit.overlap.min_seconds, unit.seconds) if unit.seconds else (math.inf, math.inf)
        )
        self._merge_weights(fetched, unit.overlap.committed_unit_ids)
        started_at = time.perf_counter()

        def should_stop(step_seconds: float) -> bool:
            elapsed = time.perf_counter() - started_at
            return elapsed + step_seconds > max_seconds or (
                elapsed + step_seconds / 2 >= min_seconds and is_next_unit_ready()
            )

        try:
            local_update = self.runtime.run_training(unit, is_unit_active, should_stop, keep_weights=True)
            unsent = local_update.vector.clone()
            local_update.vector.add_(self._replica.parameters)  # it is the model's own memory
        except Exception as error:
            if not isinstance(error, UnitAbortedError):  # the model may hold θ - V, or diverged weights
                self._trained_until = None
            raise
        update = PendingUpdate(unit.id, unit.iteration, self._replica.codecs[unit.codec])
        earlier_updates, self._pending_updates = self._pending_updates, [*self._pending_updates, update]
        self._trained_until = time.perf_counter()
        idle_seconds = max(0, self._trained_until - idle_since - local_update.compute_seconds)
        return TrainedUnit(
            fetched, local_update._replace(vector=unsent), update, earlier_updates, idle_seconds
        )

    def upload_update(self, trained: TrainedUnit) -> UpdateResult:
        (unit, _, download_seconds), local_update, update = (
            trained.fetched,
            trained.local_update,
            trained.update,
        )
        started_at = time.perf_counter()
        _subtract_updates(local_update.vector, trained.earlier_updates)
        update.parts = update.codec.encode(local_update.vector)
        buffers = local_update.stats.buffers if unit.sends_buffers else NO_BUFFERS
        blob = self.runtime.upload_payload(unit, Payload(update.parts, buffers))
        self.runtime.estimator.record_unit(unit.codec, download_seconds, time.perf_counter() - started_at)
        # The timings report where the worker did not train, and it trained throughout the upload.
        return self.runtime.build_result(unit, local_update, blob, trained.idle_seconds, upload_seconds=0)

    def _merge_weights(self, fetched: FetchedUnit, committed_unit_ids: list[str]) -> None:
        replica, weights = self._replica, self._flat_model.parameters
        had_weights, self._trained_until = self._trained_until is not None, None
        previous_buffers = replica.buffers
        weights.sub_(replica.parameters)
        took_deltas = self.runtime.synchronizer.apply_weights(fetched.weights)
        if had_weights and took_deltas and len(fetched.weights.deltas) <= MAX_LAG_ITERATIONS:
            _subtract_updates(
                weights, [each for each in self._pending_updates if each.unit_id in committed_unit_ids]
            )
            weights.add_(replica.parameters)
            # An update that was not committed stays in θ. One numbered from this unit on was discarded.
            self._pending_updates = [
                each
                for each in self._pending_updates
                if replica.iteration < each.iteration < fetched.unit.iteration
            ]
            if replica.buffers is not previous_buffers:
                self._flat_model.load_buffers(replica.buffers)
        else:
            self._flat_model.load(replica.parameters, replica.buffers)
            self._pending_updates = []
        self._trained_until = time.perf_counter()


def _subtract_updates(vector: Tensor, updates: list[PendingUpdate]) -> None:
    for update in updates:
        if update.parts:
            update.codec.decode_into(update.parts, vector, -1)
