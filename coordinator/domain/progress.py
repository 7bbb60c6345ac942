"""A job's progress, for the live display and `gradchord status`."""

import time
from typing import Self

from pydantic import BaseModel, Field

from gradchord.config.terminal import escape_line
from gradchord.coordinator.domain.records import Status


class WorkerProgress(BaseModel):
    name: str
    queue: str
    device: str
    samples_per_second: float | None
    doing: str


class Progress(BaseModel):
    id: str
    name: str
    status: Status
    epochs: int
    epochs_done: float = 0
    samples: int | None = None
    """The total over all epochs."""
    iteration: int = 0
    metrics: dict[str, float] = {}
    lr: float | None = None
    batch_size: int | None = None
    samples_per_second: float | None = None
    seconds_left: float | None = None
    workers: list[WorkerProgress] = []
    note: str = ""
    """What the job is waiting for, or why it stopped."""
    warning: str | None = None
    at: float = Field(default_factory=time.time)

    def as_stopped(self, note: str) -> Self:
        return self.model_copy(
            update={"note": note, "workers": [], "seconds_left": None, "samples_per_second": None}
        )


def format_metrics(metrics: dict[str, float]) -> list[str]:
    return [f"{escape_line(name)} {value:.4g}" for name, value in metrics.items()]
