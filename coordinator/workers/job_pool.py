"""One job's view of its workers: which are idle, which queue reaches each, and how often each has failed."""

import logging
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from gradchord.config.errors import GradchordError
from gradchord.coordinator.domain.clock import SYSTEM_CLOCK, Clock
from gradchord.coordinator.domain.planning import Candidate, PlannedUnit
from gradchord.coordinator.domain.records import DispatchedUnit, Job
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.coordinator.workers.state import WorkerState, explain_wait, get_mismatch_reason
from gradchord.models.data.order import count_samples
from gradchord.tasks.broker import get_member_handle
from gradchord.tasks.messages import TaskFailure, Throughput

MAX_BACKOFF_SECONDS = {"returned": 60, "unreachable": 4, "failed": 60}
MAX_FAILURES = 3
"""A job fails once each of its workers has failed this many times with no commit in between."""
MAX_WORKER_DEATHS = 8
REMEASURE_SECONDS = 5
REMEASURE_FACTOR = 50
MAX_SHARED_QUEUE_SIZE_RATIO = 1.2
SUSPENDED_BACKOFF_SECONDS = 1
"""A worker's own backoff applies to every job, so it must end well before its member's suspension."""

log = logging.getLogger("gradchord")


@dataclass(frozen=True)
class MemberBackoff:
    """Kept by handle, so that a member cannot end a backoff by renaming its worker."""

    failure_count: int = 0
    until: float = 0.0


class JobWorkerPool:
    """Used only by its job's thread."""

    def __init__(self, job: Job, registry: WorkerRegistry, clock: Clock = SYSTEM_CLOCK) -> None:
        self.registry = registry
        self.last_failure = ""
        """The latest failure since the last commit."""
        self._job = job
        self._clock = clock
        self._member_backoffs: dict[str | None, MemberBackoff] = {}
        self._failure_counts: Counter[str] = Counter()
        self._candidates: dict[str, WorkerState] = {}
        """A snapshot, because a worker may leave while its unit is being planned."""

    def list_workers(self) -> list[WorkerState]:
        available = self.registry.list_available(self._clock.get_time())
        return [worker for worker in available if worker.job_id == self._job.id]

    def are_all_trusted(self) -> bool:
        """Of the job's workers, and of the last candidates, which the scheduler may have reassigned."""
        return not any(worker.is_untrusted for worker in (*self.list_workers(), *self._candidates.values()))

    def list_candidates(self, open_unit_ids: Set[str] = frozenset()) -> list[Candidate]:
        """The workers that are idle, or that have been measured and hold only units in `open_unit_ids`."""
        now = self._clock.get_time()
        self._candidates = {
            worker.name: worker
            for worker in self.list_workers()
            if (not worker.unit_ids or (worker.throughput and open_unit_ids >= set(worker.unit_ids)))
            and worker.backoff_until <= now
            and (worker.observed_timing or self._get_member_backoff(worker.member).until <= now)
        }
        return [
            Candidate(name, _get_recent_throughput(worker, now)) for name, worker in self._candidates.items()
        ]

    def has_suspended_workers(self) -> bool:
        now = self._clock.get_time()
        return any(
            self.registry.is_suspended(self._job.id, w, now) for w in self.registry.list_available(now)
        )

    def explain_wait(self) -> str:
        return explain_wait(self._job.spec, self.registry.list_available(self._clock.get_time()))

    def get_held_iteration(self, name: str) -> int | None:
        """The iteration of a candidate's weights, or None. A new worker builds those of iteration 0."""
        heartbeat = self._candidates[name].heartbeat
        return heartbeat.iteration if heartbeat and heartbeat.job_id == self._job.id else 0

    def get_worker_queue(self, name: str) -> str:
        return self._candidates[name].queues[0]

    def route_units(self, units: Sequence[PlannedUnit], *, allow_shared: bool) -> list[DispatchedUnit]:
        """Use a shared queue if any of its workers may take any of its units, else the worker's own."""
        queue_choices = [self._candidates[unit.worker].queues[:2] for unit in units]
        has_one_codec = len({unit.codec for unit in units}) == 1
        sizes_by_queue: dict[str, dict[str, int]] = {}
        for unit, queues in zip(units, queue_choices, strict=True):
            sizes_by_queue.setdefault(queues[-1], {})[unit.worker] = count_samples(unit.spans)
        consumer_counts = Counter(
            queue for worker in self.registry.workers.values() for queue in worker.queues
        )
        shared_queues = {
            queue
            for queue, sizes in sizes_by_queue.items()
            if allow_shared
            and has_one_codec
            and len(sizes) == consumer_counts[queue]
            and max(sizes.values()) <= MAX_SHARED_QUEUE_SIZE_RATIO * min(sizes.values())
        }
        return [
            DispatchedUnit(
                str(uuid.uuid4()),
                unit.position,
                queues[-1] if queues[-1] in shared_queues else queues[0],
                unit.spans,
                get_member_handle(unit.worker),
            )
            for unit, queues in zip(units, queue_choices, strict=True)
        ]

    def record_commit(self, names: Iterable[str]) -> None:
        for name in names:
            self.registry.clear_failures(name, has_committed=True)
            self._member_backoffs.pop(get_member_handle(name), None)
        self._failure_counts.clear()
        self.last_failure = ""

    def record_failure(self, name: str, failure: TaskFailure) -> None:
        """Raise GradchordError if the failures so far show that the job is at fault."""
        is_untrusted = self.registry.is_untrusted(get_member_handle(name))
        if failure.kind != "returned" or is_untrusted:  # or a member could return the same unit forever
            self.start_backoff(name, failure)
        if failure.kind != "failed":
            return
        self._failure_counts[name] += 1
        # Failing the job requires failures from a trusted worker or from two distinct members.
        is_corroborated = not is_untrusted or len(set(map(get_member_handle, self._failure_counts))) > 1
        if is_corroborated and (failed_workers := self._find_job_failure_evidence()):
            for worker in failed_workers:
                self.registry.clear_failures(worker.name, has_committed=False)
            raise GradchordError(f"every worker failed. The last, {name}, reported: {failure.reason}")

    def has_failed_repeatedly(self, name: str) -> bool:
        return self._failure_counts[name] >= MAX_FAILURES

    def start_backoff(self, name: str, failure: TaskFailure) -> None:
        now, max_seconds = self._clock.get_time(), MAX_BACKOFF_SECONDS[failure.kind]
        if self.registry.is_untrusted(handle := get_member_handle(name)):
            failure_count = self._get_member_backoff(handle).failure_count
            until = now + min(2**failure_count, max_seconds)
            self._member_backoffs[handle] = MemberBackoff(failure_count + 1, until)
            # One member cannot fail the job, so it would block the queue.
            if failure_count + 1 >= MAX_FAILURES:
                self.registry.suspend_member(self._job.id, handle, now, until)
                max_seconds = SUSPENDED_BACKOFF_SECONDS
        if (worker := self.registry.workers.get(name)) and failure.reason != worker.last_failure:
            log.warning("Worker %s: %s", name, failure.reason)
        self.registry.start_backoff(name, failure.reason, now, max_seconds)
        self.last_failure = failure.reason

    def _get_member_backoff(self, handle: str | None) -> MemberBackoff:
        return self._member_backoffs.get(handle, MemberBackoff())

    def _find_job_failure_evidence(self) -> list[WorkerState]:
        """The workers whose failures implicate the job. One that has never committed may be broken itself."""
        if not (workers := self.list_workers()) or not all(
            self.has_failed_repeatedly(w.name) for w in workers
        ):
            return []
        available = self.registry.list_available(self._clock.get_time())
        matching = [worker for worker in available if not get_mismatch_reason(self._job.spec, worker)]
        failed = [worker for worker in matching if self._failure_counts[worker.name]]
        is_conclusive = len(failed) >= min(2, len(matching)) or any(worker.has_committed for worker in failed)
        return failed if is_conclusive else []


def _get_recent_throughput(worker: WorkerState, now: float) -> Throughput | None:
    """None makes the planner measure a worker again, rarely enough that a slow one costs little."""
    last_unit_seconds = worker.idle_since - worker.busy_since
    # A first unit also fetches the weights and builds the model, so its duration says little.
    factor = REMEASURE_FACTOR if worker.unit_count > 1 else 1
    is_stale = now - worker.idle_since > REMEASURE_SECONDS + factor * last_unit_seconds
    return None if is_stale else worker.throughput
