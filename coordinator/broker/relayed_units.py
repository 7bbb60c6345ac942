"""The units whose results the coordinator puts in the chord: members' units, and overlapped ones."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradchord.coordinator.domain.records import DispatchedUnit

MAX_SERVED_JOBS = 100


@dataclass(frozen=True)
class ChordHandle:
    id: str
    unit_ids: list[str]
    callback: dict[str, Any]


@dataclass(frozen=True)
class RelayedUnit:
    unit: DispatchedUnit
    chord: ChordHandle
    description: str
    dispatched_at: float


class RelayedUnitTable:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._units: dict[str, RelayedUnit] = {}
        self._served_job_ids: defaultdict[str, deque[str]] = defaultdict(
            lambda: deque(maxlen=MAX_SERVED_JOBS)
        )

    def add_unit(self, relayed: RelayedUnit) -> None:
        with self._lock:
            self._units[relayed.unit.id] = relayed

    def claim_unit(self, unit_id: str, worker: str) -> RelayedUnit | None:
        """Remove and return the unit, if it was sent to `worker`."""
        with self._lock:
            relayed = self._units.get(unit_id)
            return self._units.pop(unit_id) if relayed and relayed.unit.worker_name == worker else None

    def remove_units(self, unit_ids: Iterable[str]) -> None:
        with self._lock:
            for unit_id in unit_ids:
                self._units.pop(unit_id, None)

    def record_served_job(self, member: str, job_id: str) -> None:
        with self._lock:
            if job_id not in self._served_job_ids[member]:
                self._served_job_ids[member].append(job_id)

    def has_served_job(self, member: str, job_id: str) -> bool:
        with self._lock:
            return job_id in self._served_job_ids[member]
