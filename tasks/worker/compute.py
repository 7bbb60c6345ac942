"""Computing a work unit: synchronize the weights, train, and upload the update."""

import logging
import time
from collections.abc import Callable, Sequence

import safetensors.torch
import torch

from gradchord.config.errors import DivergedError, GradchordError
from gradchord.models.code_bundle import CodeBundle
from gradchord.models.devices import is_out_of_memory
from gradchord.tasks.codecs.feedback import ErrorFeedback
from gradchord.tasks.messages import (
    BlobInfo,
    BlobUrl,
    OptimizerStateUrls,
    UpdateResult,
    WorkUnit,
)
from gradchord.tasks.payloads import Payload
from gradchord.tasks.replica import Replica
from gradchord.tasks.shards import BatchLoader
from gradchord.tasks.transfer import describe_blob, download_blob, upload_blob
from gradchord.tasks.worker.device_group import DeviceGroup
from gradchord.tasks.worker.device_trainer import ModelConfig, UnitStartConfig
from gradchord.tasks.worker.synchronizer import ReplicaSynchronizer, UnitAbortedError
from gradchord.tasks.worker.throughput import ThroughputEstimator
from gradchord.tasks.worker.training_loop import LocalUpdate, train_unit

UNIT_CLOSED_REASON = "the unit was closed before the worker finished it"

log = logging.getLogger("gradchord.job")


class JobRuntime:
    """One job's model, optimizers and weights, kept on the devices from one unit to the next."""

    def __init__(self, unit: WorkUnit, devices: Sequence[torch.device], batch_loader: BatchLoader) -> None:
        self.job_id, self.spec = unit.job_id, unit.job
        code = CodeBundle.model_validate_json(download_blob(unit.code)) if unit.code else None
        # A deterministic job must be bit-identical on any worker, so it cannot depend on the device count.
        self.device_group = DeviceGroup(
            ModelConfig(unit.job, unit.data, code), devices[:1] if unit.job.mode.is_deterministic else devices
        )
        self.estimator = ThroughputEstimator(self.device_group.size)
        self.batch_loader = batch_loader
        self._optimizers = self.device_group.local_trainer.trainer.optimizers
        self._replica = Replica(self.device_group.local_trainer.flat_model, unit.job.mode.delta_codec)
        self.synchronizer = ReplicaSynchronizer(self._replica, self.estimator)
        self._reported_bytes = 0
        self._optimizer_blob: BlobInfo | None = None
        self._feedback = ErrorFeedback()
        self._micro_batch_count = 1
        try:
            self._load_frozen_parameters(unit.frozen)
        except BaseException:
            self.device_group.close()
            raise

    def compute_update(
        self, unit: WorkUnit, is_unit_active: Callable[[], bool], on_upload_start: Callable[[], None]
    ) -> UpdateResult:
        """Compute a blocking unit, which starts from the published weights."""
        started_at = time.perf_counter()
        is_consecutive = self.synchronizer.iteration == unit.weights.iteration - 1
        self.synchronizer.apply_weights(self.synchronizer.fetch_weights(unit.weights))
        loaded_at = time.perf_counter()

        deadline = started_at + (unit.seconds or float("inf")) - self.estimator.finalization_seconds
        local_update = self.run_training(
            unit, is_unit_active, lambda step_seconds: time.perf_counter() + step_seconds > deadline
        )
        computed_at = time.perf_counter()

        feedback = ErrorFeedback() if unit.stateless else self._feedback
        parts = feedback.encode(self._replica.codecs[unit.codec], local_update.vector)
        on_upload_start()
        update = self.upload_payload(unit, Payload(parts, local_update.stats.buffers))
        if isinstance(unit.optimizer, OptimizerStateUrls):
            self._optimizer_blob = upload_blob(
                unit.optimizer.upload_url, safetensors.torch.save(self._optimizers.state_dict())
            )
        finalization_seconds = time.perf_counter() - computed_at

        # The time to synchronize over many iterations does not predict the next unit's download time.
        self.estimator.record_unit(
            unit.codec, loaded_at - started_at if is_consecutive else 0, finalization_seconds
        )
        download_seconds = computed_at - started_at - local_update.compute_seconds
        return self.build_result(unit, local_update, update, download_seconds, finalization_seconds)

    def run_training(
        self,
        unit: WorkUnit,
        is_unit_active: Callable[[], bool],
        should_stop: Callable[[float], bool],
        *,
        keep_weights: bool = False,
    ) -> LocalUpdate:
        """`should_stop` gets the next step's expected seconds.

        Out of memory, the unit restarts in micro-batches. With `keep_weights`, its earlier steps remain.
        """

        def on_step(sample_count: int, seconds: float) -> bool:
            self.estimator.record_step(sample_count, seconds)
            if not is_unit_active():
                raise UnitAbortedError(UNIT_CLOSED_REASON)
            return should_stop(self.estimator.estimate_seconds(sample_count))

        flat_model = self.device_group.local_trainer.flat_model
        while True:
            initial = (flat_model.parameters, flat_model.get_buffers()) if keep_weights else None
            try:
                start = UnitStartConfig(unit.seed, self._micro_batch_count, self._load_optimizer_state(unit))
                batches = self.batch_loader.iter_batches(unit)
                return train_unit(unit, self.device_group, start, self._replica, batches, on_step, initial)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self._micro_batch_count * 2 >= unit.batch_size:
                raise GradchordError(
                    "the device's memory is too small for this model, even with a micro-batch size of 2"
                )
            self._micro_batch_count *= 2
            log.warning(
                "Out of memory. Each batch is now computed in %d micro-batches.", self._micro_batch_count
            )

    def upload_payload(self, unit: WorkUnit, payload: Payload) -> BlobInfo:
        if not payload.is_finite():
            raise DivergedError
        started_at = time.perf_counter()
        blob = upload_blob(unit.upload_url, payload.to_bytes())
        self.estimator.record_upload(blob.size, time.perf_counter() - started_at)
        return blob

    def build_result(
        self,
        unit: WorkUnit,
        local_update: LocalUpdate,
        update: BlobInfo,
        download_seconds: float,
        upload_seconds: float,
    ) -> UpdateResult:
        samples, losses, _ = local_update.stats
        # Downloads of an aborted unit are reported with the next result.
        bytes_down = self.synchronizer.downloaded_bytes - self._reported_bytes
        self._reported_bytes += bytes_down
        return UpdateResult(
            samples=samples,
            steps=local_update.step_count,
            devices=self.device_group.size,
            pieces=self._micro_batch_count,
            losses={name: total / samples for name, total in losses.items()},
            codec=unit.codec,
            update=update,
            optimizer=self._optimizer_blob,
            bytes_down=bytes_down,
            download_seconds=download_seconds,
            compute_seconds=local_update.compute_seconds,
            upload_seconds=upload_seconds,
        )

    def _load_frozen_parameters(self, frozen: BlobUrl | None) -> None:
        """Download them only if they differ from those that `build` created."""
        if frozen:
            local_content = self.device_group.local_trainer.flat_model.pack_frozen() or b""
            if describe_blob(local_content).sha256 != frozen.sha256:
                self.device_group.load_frozen(self.synchronizer.fetch_blob(frozen))

    def _load_optimizer_state(self, unit: WorkUnit) -> bool:
        """Load the unit's optimizer state, if it has one. Return whether the optimizers must be reset."""
        cached_blob, self._optimizer_blob = self._optimizer_blob, None
        if not (isinstance(unit.optimizer, OptimizerStateUrls) and (previous := unit.optimizer.previous)):
            return unit.optimizer != "keep"
        if cached_blob is None or cached_blob.sha256 != previous.sha256:
            self._optimizers.load_state_dict(safetensors.torch.load(self.synchronizer.fetch_blob(previous)))
        return False
