"""A worker's devices. This process is the leader and uses the first; each other has a follower process.

Each device takes its own steps. One all-reduce at the end of the unit gives the worker a single update.
"""

import multiprocessing
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, distributed

from gradchord.config.errors import GradchordError
from gradchord.config.job import JobSpec
from gradchord.models.code_bundle import format_user_traceback
from gradchord.models.devices import is_out_of_memory
from gradchord.models.flat_model import BufferAverager, Buffers
from gradchord.models.recipe import Batch
from gradchord.tasks.worker.device_trainer import DeviceTrainer, ModelConfig, TrainingStats, UnitStartConfig

LOOPBACK_INTERFACES = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}


class DeviceGroup:
    def __init__(self, model_config: ModelConfig, devices: Sequence[torch.device]) -> None:
        job = model_config.job
        self.size = len(devices)
        self.local_trainer = DeviceTrainer(model_config, devices[0])
        self._followers: list[Connection] = []
        if self.size == 1:
            return
        if job.distributed.backend == "nccl" and devices[0].type != "cuda":
            raise GradchordError(
                f"distributed.backend: nccl needs CUDA devices, but this worker uses {devices[0].type}"
            )
        self._rendezvous_directory = TemporaryDirectory(prefix="gradchord-")
        context, thread_count = multiprocessing.get_context("spawn"), torch.get_num_threads()
        for rank in range(1, self.size):
            leader_end, follower_end = context.Pipe()
            arguments = (
                follower_end,
                model_config,
                devices,
                rank,
                self._rendezvous_directory.name,
                thread_count,
            )
            context.Process(target=_run_follower, args=arguments, daemon=True).start()
            follower_end.close()
            self._followers.append(leader_end)
        self._gather_replies(self._followers)
        _join_process_group(job, devices, 0, self._rendezvous_directory.name)

    def load_frozen(self, content: bytes) -> None:
        for follower in self._followers:
            follower.send(("load_frozen", content))
        self.local_trainer.flat_model.load_frozen(content)
        self._gather_replies(self._followers)

    def begin_unit(self, start: UnitStartConfig, parameters: Tensor, buffers: Buffers) -> None:
        self.local_trainer.flat_model.parameters.copy_(parameters)
        self.local_trainer.begin_unit(start, buffers)
        for rank, follower in enumerate(self._followers, 1):
            follower.send(("begin_unit", start.for_rank(rank), _to_arrays(buffers)))
        if self._followers:
            distributed.broadcast(self.local_trainer.flat_model.parameters, 0)
            self._gather_replies(self._followers)

    def train_step(self, batches: Sequence[Batch], lr: float, progress: float) -> None:
        """Train each device on one batch. The last step of a unit may have fewer batches than devices."""
        active_followers = self._followers[: len(batches) - 1]
        for follower, batch in zip(active_followers, batches[1:], strict=True):
            follower.send(("train_step", _to_arrays(batch), lr, progress))
        try:
            self.local_trainer.train_step(batches[0], lr, progress)
        finally:
            self._gather_replies(active_followers)

    def finish_unit(self) -> tuple[Tensor, TrainingStats]:
        """Return the mean gradient or the mean weights, and the combined statistics of all devices."""
        for follower in self._followers:
            follower.send(("get_stats",))
        device_stats = [self.local_trainer.get_stats()]
        device_stats += (
            TrainingStats(sample_count, losses, Buffers(*_to_tensors(arrays)))
            for sample_count, losses, arrays in self._gather_replies(self._followers)
        )
        samples, losses, buffers = 0, Counter[str](), BufferAverager(device_stats[0].buffers)
        for stats in device_stats:
            samples += stats.samples
            losses.update(stats.losses)
            buffers.add_buffers(stats.buffers, stats.samples)
        vector = self.local_trainer.get_weighted_vector(samples)
        if self._followers:
            for follower in self._followers:
                follower.send(("all_reduce", samples))
            distributed.all_reduce(vector)
            self._gather_replies(self._followers)
        return vector, TrainingStats(samples, dict(losses), buffers.get_mean())

    def close(self) -> None:
        if self._followers:
            while self._followers:
                self._followers.pop().close()
            distributed.destroy_process_group()
            self._rendezvous_directory.cleanup()

    @staticmethod
    def _gather_replies(followers: Sequence[Connection]) -> list[Any]:
        try:
            replies = [follower.recv() for follower in followers]
        except EOFError, ConnectionError:
            raise GradchordError("the process of one of the worker's devices died") from None
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies


def _run_follower(
    leader: Connection,
    model_config: ModelConfig,
    devices: Sequence[torch.device],
    rank: int,
    directory: str,
    thread_count: int,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a follower exits when the leader closes the pipe
    torch.set_num_threads(thread_count)
    trainer = DeviceTrainer(model_config, devices[rank])
    leader.send(None)
    _join_process_group(model_config.job, devices, rank, directory)
    with suppress(EOFError, ConnectionError):
        while command := leader.recv():
            try:
                leader.send(_handle_command(trainer, command))
            except Exception as error:
                error_type = torch.OutOfMemoryError if is_out_of_memory(error) else GradchordError
                leader.send(error_type(format_user_traceback(error)))


def _handle_command(trainer: DeviceTrainer, command: tuple[Any, ...]) -> object:
    match command:
        case "load_frozen", content:
            trainer.flat_model.load_frozen(content)
        case "begin_unit", start, buffers:
            distributed.broadcast(trainer.flat_model.parameters, 0)
            trainer.begin_unit(start, Buffers(*_to_tensors(buffers)))
        case "train_step", batch, lr, progress:
            inputs, targets = _to_tensors(batch)
            trainer.train_step((inputs, targets), lr, progress)
        case ("get_stats",):
            stats = trainer.get_stats()
            return stats.samples, stats.losses, _to_arrays(stats.buffers)
        case "all_reduce", samples:
            distributed.all_reduce(trainer.get_weighted_vector(samples))
    return None


def _join_process_group(job: JobSpec, devices: Sequence[torch.device], rank: int, directory: str) -> None:
    # By default, both backends listen on the machine's external address.
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        os.environ[name] = LOOPBACK_INTERFACES.get(sys.platform, "lo")
    if devices[rank].type == "cuda":
        torch.cuda.set_device(devices[rank])
    rendezvous = Path(directory, "rendezvous").as_uri()
    distributed.init_process_group(job.distributed.backend, rendezvous, rank=rank, world_size=len(devices))


def _to_arrays(tensors: Sequence[Tensor]) -> list[Any]:
    """Torch would send tensors through shared memory, which is scarce in containers."""
    return [tensor.numpy() for tensor in tensors]


def _to_tensors(arrays: Sequence[Any]) -> list[Tensor]:
    return [torch.from_numpy(array) for array in arrays]
