"""The subprocess in which the coordinator recomputes units, so that no iteration waits for a check."""

import importlib
import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from pathlib import Path

import torch

from gradchord.config.errors import CorruptObjectError, GradchordError, ServiceUnavailableError
from gradchord.coordinator.signals import exit_with_parent
from gradchord.coordinator.verification.recomputation import Recomputer, SpotCheckRequest
from gradchord.models.code_bundle import format_user_traceback
from gradchord.models.devices import is_out_of_memory
from gradchord.tasks.messages import WorkUnit
from gradchord.tasks.shards import BatchLoader, ShardCache

CacheConfig = tuple[Path, float]
"""The shard cache's directory, and its limit in bytes."""


class SpotCheckExecutor:
    """Runs one request at a time, so it never takes more than a core, however many members there are."""

    def __init__(self, cache_directory: Path, cache_bytes: float) -> None:
        self._cache = cache_directory, cache_bytes
        self._pool: ProcessPoolExecutor | None = None
        self._last_future: Future[str | None] | None = None
        self._lock = threading.RLock()

    @property
    def is_busy(self) -> bool:
        return self._last_future is not None and not self._last_future.done()

    def start(self) -> ProcessPoolExecutor:
        """Call it early: importing torch takes seconds."""
        with self._lock:
            if self._pool is None:
                self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exit_with_parent)
                self._pool.submit(_warm_up)
            return self._pool

    def submit(self, request: SpotCheckRequest) -> Future[str | None]:
        """The result is the reason why the update does not match its recomputation, or None."""
        return self._submit_call(_check_update, request)

    def submit_reproduction(self, unit: WorkUnit, snapshot: bytes) -> Future[str | None]:
        """The result is the error that the job causes on this unit, or None."""
        return self._submit_call(_reproduce_failure, unit, snapshot)

    def close(self) -> None:
        with self._lock:
            if self._pool:
                self._pool.kill_workers()

    def _submit_call(self, function: Callable[..., str | None], *arguments: object) -> Future[str | None]:
        with self._lock:
            try:
                self._last_future = self.start().submit(function, self._cache, *arguments)
            except BrokenProcessPool:
                self._pool = None
                self._last_future = self.start().submit(function, self._cache, *arguments)
            return self._last_future


def _warm_up() -> None:
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")


def _check_update(cache: CacheConfig, request: SpotCheckRequest) -> str | None:
    try:
        return Recomputer.for_job(request.unit).compare_update(request, _get_loader(cache))
    except Exception as error:  # a recipe's own exception class could not be unpickled
        raise GradchordError(format_user_traceback(error)) from None


def _reproduce_failure(cache: CacheConfig, unit: WorkUnit, snapshot: bytes) -> str | None:
    try:
        Recomputer.for_job(unit).run_unit(unit, snapshot, _get_loader(cache))
    except ServiceUnavailableError, CorruptObjectError:
        return None
    except GradchordError as error:
        return str(error)
    except Exception as error:  # the coordinator's machine may be smaller than any worker
        return None if is_out_of_memory(error) else format_user_traceback(error)
    return None


@lru_cache(1)
def _get_loader(cache: CacheConfig) -> BatchLoader:
    return BatchLoader(ShardCache(*cache))
