"""The result of a trial: one system's run on one workload, link and seed."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from benchmarks.evaluator import Point
from gradchord.config.files import write_atomically

GRADCHORD = "gradchord"

Outcome = Literal["reached", "cut off", "hopeless", "ended", "failed"]
"""Stored values. `hopeless`: stopped early, as too slow for the time limit. `ended`: ran all its epochs."""


class Usage(NamedTuple):
    cpu_seconds: float
    bytes_sent: float
    bytes_received: float


class Hyperparameters(BaseModel):
    """The values that tuning selects for a baseline."""

    model_config = ConfigDict(frozen=True)
    lr: float
    batch_size: int
    local_steps: int | None = None
    momentum: float | None = None
    rank: int | None = None

    def __str__(self) -> str:
        values = self.model_dump(exclude_none=True)
        return ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in values.items())


class Result(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    workload: str
    scenario: str
    system: str
    seed: int
    target: float | None
    hyperparameters: Hyperparameters | None = Field(alias="knobs")
    outcome: Outcome
    seconds: float
    """The time to the target if it was reached; otherwise the time that the system was given."""
    samples: int
    samples_per_second: float
    usage: Usage
    """The first worker's usage, per thousand samples of all workers."""
    curve: list[Point]

    @property
    def reached(self) -> bool:
        return self.outcome == "reached"

    def __str__(self) -> str:
        hyperparameters = f" ({self.hyperparameters})" if self.hyperparameters else ""
        quality = f", quality {self.curve[-1].quality:.4g}" if self.curve else ""
        return (
            f"{self.workload} on {self.scenario}, {self.system}{hyperparameters}, seed {self.seed}: "
            f"{self.outcome} at {self.seconds:.1f} s and {self.samples} samples "
            f"({self.samples_per_second:.0f}/s){quality}."
        )


class Results:
    """A JSON Lines file of results, written after every trial so that a run can be resumed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self._results = [Result.model_validate_json(line) for line in lines]

    def find_results(self, **filters: object) -> list[Result]:
        return [r for r in self._results if all(getattr(r, key) == value for key, value in filters.items())]

    def add_result(self, result: Result) -> None:
        self._results.append(result)
        self._save()

    def delete_results(self, **filters: object) -> None:
        for result in self.find_results(**filters):
            self._results.remove(result)
        self._save()

    def _save(self) -> None:
        write_atomically(self._path, "".join(f"{r.model_dump_json()}\n" for r in self._results).encode())
