"""The worker: trains one unit at a time, and reports a `TaskResult` for each, even on failure."""

import importlib
import logging
import signal
import socket
import time
from functools import partial
from typing import Any

import psutil
import torch

from gradchord.config.errors import GradchordError, ServiceUnavailableError
from gradchord.config.job import Queue
from gradchord.config.settings import Settings
from gradchord.models.code_bundle import format_user_traceback
from gradchord.models.devices import describe_devices, find_devices
from gradchord.models.flat_model import CPU
from gradchord.tasks.broker import get_member_handle
from gradchord.tasks.messages import (
    MAX_LATER_UNITS,
    Heartbeat,
    MachineInfo,
    ScriptCommand,
    ScriptExit,
    ScriptUnit,
    TaskFailure,
    TaskResult,
    UpdateResult,
    WorkerNotification,
    WorkUnit,
)
from gradchord.tasks.shards import BatchLoader, ShardCache
from gradchord.tasks.version import PROTOCOL
from gradchord.tasks.worker.compute import UNIT_CLOSED_REASON, JobRuntime
from gradchord.tasks.worker.heartbeat import HeartbeatSender
from gradchord.tasks.worker.local_workers import LocalWorkerCounter
from gradchord.tasks.worker.log_buffer import BufferedLogHandler
from gradchord.tasks.worker.overlap import OverlappedTrainer
from gradchord.tasks.worker.pipeline import UnitPipeline
from gradchord.tasks.worker.script_runner import ScriptRunner
from gradchord.tasks.worker.synchronizer import UnitAbortedError

LOG_INTERVAL_SECONDS = 10
FAST_UPLOAD_SECONDS = 0.1

log = logging.getLogger("gradchord.job")


class Worker:
    def __init__(self, name: str, queues: tuple[Queue, ...], broker_url: str, settings: Settings) -> None:
        # Optimizers import this lazily, which would add seconds to the first unit.
        importlib.import_module("torch._dynamo")
        self.name = name
        self.queues = queues
        self._devices = find_devices(settings.devices, prefer_gpu="gpu" in queues)
        self.machine = MachineInfo(
            host=socket.gethostname(),
            device=describe_devices(self._devices),
            gpus=sum(device != CPU for device in self._devices),
            cores=torch.get_num_threads(),
            memory_bytes=psutil.virtual_memory().total,
        )
        self._log_buffer = BufferedLogHandler()
        self.heartbeat_sender = HeartbeatSender(
            broker_url, name, self._log_buffer, self._build_heartbeat, self._handle_control_message
        )
        log.addHandler(self._log_buffer)
        self._exits_when_done = settings.exit_when_done
        self._unit_count = self._sample_count = 0
        self._configured_thread_count = settings.threads
        self._runs_code = settings.runs_code
        self._local_workers = LocalWorkerCounter(settings.home / "workers", name)
        self._batch_loader = BatchLoader(ShardCache(settings.home / "cache", settings.cache_gb * 1e9))
        self._workspace_root = settings.home.absolute() / "leftovers"
        self._runtime: JobRuntime | None = None
        self._script_runner: ScriptRunner | None = None
        self._pipeline: UnitPipeline | None = None
        self._is_runtime_broken = False
        self._held_units: dict[str, dict[str, Any]] = {}
        """Each message by its unit's id, the oldest first."""
        self._is_uploading = False
        self._is_shutting_down = False
        self._logged_at = float("-inf")

    def request_shutdown(self) -> None:
        """Abort the current unit at its next batch."""
        self._is_shutting_down = True
        if not self._script_runner:  # a script runner needs heartbeats to deliver its files
            self.heartbeat_sender.stop()

    def execute_task(
        self, unit_id: str, message: dict[str, Any], *, is_script: bool = False
    ) -> TaskResult | None:
        """Return None for an overlapped unit, whose result is published later.

        Never raises, because Celery does not call the callback of a chord with a failed task.
        """
        outcome: UpdateResult | ScriptExit | Exception
        self._held_units[unit_id] = message
        if not (is_overlapped := bool(message.get("overlap"))):
            self._close_pipeline()
        self._log_buffer.job_id = message.get("job_id")
        if not (is_overlapped and self._pipeline):  # otherwise the next heartbeat is soon enough
            self.heartbeat_sender.send()
        try:
            self._check_message(unit_id, message, is_script=is_script)
            if is_script:
                outcome = self._run_script(ScriptUnit.model_validate(message))
            else:
                runtime = self._load_job(unit := WorkUnit.model_validate(message))
                if is_overlapped:
                    self._pipeline = self._pipeline or UnitPipeline(OverlappedTrainer(runtime), self)
                    self._pipeline.submit_unit(unit)
                    return None
                self.set_thread_count(unit)
                outcome = runtime.compute_update(
                    unit, partial(self.is_unit_active, unit_id), self._begin_upload
                )
        except Exception as error:
            outcome = error
        result = self.finish_unit(unit_id, outcome)
        if self._is_runtime_broken:
            self._unload_job()
        return None if is_overlapped else result

    def finish_unit(self, unit_id: str, outcome: UpdateResult | ScriptExit | Exception) -> TaskResult:
        message = self._held_units.pop(unit_id, {})
        if isinstance(outcome, UpdateResult):
            self._log_progress(outcome)
        reported = self._convert_error(outcome) if isinstance(outcome, Exception) else outcome
        self._is_uploading = False
        result = TaskResult(unit_id=unit_id, worker=self.name, outcome=reported)
        is_relayed = message.get("overlap") or get_member_handle(self.name)
        self.heartbeat_sender.send(result if is_relayed else None)
        return result

    def is_unit_active(self, unit_id: str) -> bool:
        return not self._is_shutting_down and unit_id not in self.heartbeat_sender.closed_unit_ids

    def set_thread_count(self, unit: WorkUnit) -> None:
        # The thread count affects floating-point rounding, so it is constant for a deterministic job.
        if unit.job.mode.is_deterministic:
            thread_count = self._configured_thread_count or self.machine.cores
        else:
            thread_count = self._get_thread_count(len(self._devices))
        if thread_count != torch.get_num_threads():
            torch.set_num_threads(thread_count)

    def _check_message(self, unit_id: str, message: dict[str, Any], *, is_script: bool) -> None:
        if (protocol := message.get("protocol")) != PROTOCOL:
            raise GradchordError(
                f"the unit uses protocol {protocol}, but this worker uses protocol {PROTOCOL}. "
                "Install the coordinator's version"
            )
        if not self.is_unit_active(unit_id):
            raise UnitAbortedError(UNIT_CLOSED_REASON)
        if (is_script or message.get("code")) and not self._runs_code:
            raise UnitAbortedError("the worker's owner has not allowed code (GRADCHORD_ALLOW_CODE)")

    def _convert_error(self, error: Exception) -> TaskFailure:
        if isinstance(error, UnitAbortedError):
            return TaskFailure(kind="returned", reason=str(error)[-2000:])
        if isinstance(error, ServiceUnavailableError):
            log.warning("Aborted a unit: %s.", error)
            return TaskFailure(kind="unreachable", reason=str(error)[-2000:])
        is_expected = isinstance(error, GradchordError)
        log.error("A unit failed: %s", error, exc_info=None if is_expected else error)
        self._is_runtime_broken = True
        return TaskFailure(
            kind="failed", reason=(str(error) if is_expected else format_user_traceback(error))[-2000:]
        )

    def _run_script(self, unit: ScriptUnit) -> ScriptExit:
        self._script_runner = ScriptRunner(unit, self.heartbeat_sender, lambda: self._is_shutting_down)
        try:
            self._unload_job()  # frees the device memory for the script
            return self._script_runner.run(self._workspace_root, self._get_thread_count())
        finally:
            self._script_runner = None
            if self._is_shutting_down:
                self.heartbeat_sender.stop()

    def _load_job(self, unit: WorkUnit) -> JobRuntime:
        runtime = self._runtime
        if (
            runtime is None
            or self._is_runtime_broken
            or (runtime.job_id, runtime.spec) != (unit.job_id, unit.job)
        ):
            log.info("Joining job %s (%s).", unit.job.name, unit.job_id)
            self._unload_job()  # frees the device memory before the next model is built
            self.set_thread_count(unit)
            self._runtime = runtime = JobRuntime(unit, self._devices, self._batch_loader)
        return runtime

    def _log_progress(self, result: UpdateResult) -> None:
        self._unit_count, self._sample_count = self._unit_count + 1, self._sample_count + result.samples
        if self._runtime and time.monotonic() > self._logged_at + LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            log.info(
                "Iteration %d: %.0f samples per second. Units sent so far: %s, with %s samples.",
                (self._runtime.synchronizer.iteration or 0) + 1,
                result.samples / result.compute_seconds,
                f"{self._unit_count:,}",
                f"{self._sample_count:,}",
            )

    def _get_thread_count(self, process_count: int = 1) -> int:
        if self._configured_thread_count:
            return self._configured_thread_count
        return max(1, self.machine.cores // (self._local_workers.count_workers() * process_count))

    def _close_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.close()

    def _unload_job(self) -> None:
        self._close_pipeline()
        runtime, self._runtime, self._is_runtime_broken = self._runtime, None, False
        if runtime:
            runtime.device_group.close()

    def _handle_control_message(self, message: WorkerNotification | ScriptCommand) -> None:
        if isinstance(message, ScriptCommand):
            if runner := self._script_runner:
                runner.handle_command(message)
            return
        level = logging.INFO if message.done else logging.WARNING
        logging.getLogger("gradchord").log(level, "Message from the coordinator: %s.", message.text)
        if message.done and self._exits_when_done:
            signal.raise_signal(signal.SIGTERM)

    def _begin_upload(self) -> None:
        self._is_uploading = True
        if self._runtime and not 0 < self._runtime.estimator.finalization_seconds < FAST_UPLOAD_SECONDS:
            self.heartbeat_sender.send()  # later heartbeats will queue behind the upload

    def _build_heartbeat(self) -> Heartbeat:
        runner, pipeline = self._script_runner, self._pipeline
        runtime = None if self._is_runtime_broken else self._runtime
        unit_ids = list(self._held_units)
        return Heartbeat(
            name=self.name,
            queues=self.queues,
            machine=self.machine,
            runs_code=self._runs_code,
            unit_id=unit_ids[0] if unit_ids else None,
            later_unit_ids=unit_ids[1:][-MAX_LATER_UNITS:],
            uploading=self._is_uploading or any(each and each.is_uploading for each in (runner, pipeline)),
            job_id=runtime.job_id if runtime else None,
            iteration=runtime.synchronizer.iteration if runtime else None,
            throughput=runtime.estimator.get_throughput() if runtime else None,
            script=runner.status if runner else None,
        )
