"""The only writer of worker and member state.

Every write holds one lock and replaces a mapping of immutable values, so readers need no lock.
"""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from gradchord.coordinator.postgres.members import Member
from gradchord.coordinator.workers.state import WorkerState
from gradchord.tasks.broker import get_member_handle
from gradchord.tasks.messages import Heartbeat, HeartbeatHeader
from gradchord.tasks.version import PROTOCOL

NO_FAILURES = {"failure_count": 0, "backoff_until": 0.0, "last_failure": ""}


class WorkerRegistry:
    def __init__(self) -> None:
        self.workers: Mapping[str, WorkerState] = {}
        self.members: Mapping[str, Member] = {}
        self.worker_by_unit: Mapping[str, str | None] = {}
        """The worker that last reported each dispatched unit."""
        self._suspensions: Mapping[tuple[str, str | None], float] = {}
        self._lock = threading.RLock()

    def list_available(self, now: float) -> list[WorkerState]:
        return [
            worker
            for worker in self.workers.values()
            if not self.get_ban_reason(worker) and not worker.is_silent(now)
        ]

    def is_untrusted(self, handle: str | None) -> bool:
        """Whether `handle` is a member whose updates are verified."""
        return handle is not None and not ((member := self.members.get(handle)) and member.own)

    def is_active(self, handle: str | None) -> bool:
        """Whether `handle` is the owner (None), or a member that is neither quarantined nor revoked."""
        return handle is None or bool((member := self.members.get(handle)) and member.status == "active")

    def is_suspended(self, job_id: str, worker: WorkerState, now: float) -> bool:
        return self._suspensions.get((job_id, worker.member), 0.0) > now

    def get_ban_reason(self, worker: WorkerState) -> str | None:
        """Why `worker` can serve no job at all."""
        if not worker.heartbeat:
            return f"it uses protocol {worker.header.protocol}, and the coordinator uses {PROTOCOL}"
        if self.is_active(worker.member):
            return None
        member = self.members[worker.member or ""]
        return f"its member is {member.status} ({member.reason})"

    def record_heartbeat(self, header: HeartbeatHeader, now: float) -> bool:
        """Return whether the worker is new."""
        with self._lock:
            previous = self.workers.get(header.name)
            worker = previous or WorkerState(header, now, now)
            if header.protocol != worker.header.protocol:
                return False
            previous_unit_id = previous.unit_id if previous else None
            unit_id = header.unit_id if isinstance(header, Heartbeat) else None
            started_unit = unit_id not in (None, previous_unit_id)
            # A worker that was silent was frozen, not slow, so it should soon be measured again.
            restarts_timer = not previous or started_unit or worker.is_silent(now)
            worker = replace(
                worker,
                header=header,
                last_heartbeat_at=now,
                is_untrusted=self.is_untrusted(get_member_handle(header.name)),
                idle_since=now if previous_unit_id or unit_id else worker.idle_since,
                busy_since=now if restarts_timer else worker.busy_since,
                unit_count=worker.unit_count + started_unit,
            )
            self.workers = {**self.workers, header.name: worker}
            for held_id in worker.unit_ids:
                if self.worker_by_unit.get(held_id, header.name) != header.name:
                    self.worker_by_unit = {**self.worker_by_unit, held_id: header.name}
            return previous is None

    def remove_worker(self, name: str) -> WorkerState:
        with self._lock:
            workers = dict(self.workers)
            worker, self.workers = workers.pop(name), workers
            return worker

    def assign_job(self, name: str, job_id: str | None, exclusion_reason: str | None = None) -> None:
        with self._lock:
            worker = self.workers.get(name)
            if worker and worker.job_id != job_id:
                last_job_id = job_id or worker.job_id
                self._update_worker(
                    name, job_id=job_id, last_job_id=last_job_id, observed_timing=None, unit_count=0
                )
            if worker and worker.exclusion_reason != exclusion_reason:
                self._update_worker(name, exclusion_reason=exclusion_reason)

    def record_timing(self, name: str, observed_timing: tuple[int, float] | None) -> None:
        self._update_worker(name, observed_timing=observed_timing)

    def start_backoff(self, name: str, reason: str, now: float, max_seconds: float) -> None:
        """The backoff doubles with each consecutive failure."""
        with self._lock:
            if worker := self.workers.get(name):
                until = now + min(2**worker.failure_count, max_seconds)
                self._update_worker(
                    name, backoff_until=until, failure_count=worker.failure_count + 1, last_failure=reason
                )

    def clear_failures(self, name: str, *, has_committed: bool) -> None:
        self._update_worker(name, has_committed=has_committed, **NO_FAILURES)

    def suspend_member(self, job_id: str, handle: str | None, now: float, until: float) -> None:
        """Release the member's workers from one job, so that other jobs can use them."""
        with self._lock:
            current = {key: end for key, end in self._suspensions.items() if end > now}
            self._suspensions = current | {(job_id, handle): until}

    def update_members(self, members: Iterable[Member]) -> None:
        with self._lock:
            self.members = {**self.members, **{member.handle: member for member in members}}

    def track_units(self, unit_ids: Iterable[str]) -> None:
        with self._lock:
            self.worker_by_unit = {**self.worker_by_unit, **dict.fromkeys(unit_ids)}

    def untrack_units(self, unit_ids: set[str]) -> None:
        with self._lock:
            self.worker_by_unit = {
                unit_id: name for unit_id, name in self.worker_by_unit.items() if unit_id not in unit_ids
            }

    def _update_worker(self, name: str, **changes: Any) -> None:
        with self._lock:
            if worker := self.workers.get(name):
                self.workers = {**self.workers, name: replace(worker, **changes)}
