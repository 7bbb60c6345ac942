"""One run of one system, and the limits that stop it."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.comparison.cluster import Cluster
from benchmarks.comparison.results import Hyperparameters, Outcome
from benchmarks.workloads import DecodedDataset, Workload

WARMUP_SECONDS = 8

State = Literal["starting", "training", "ended", "failed"]


@dataclass(frozen=True)
class Trial:
    """Every system writes `metrics.jsonl` and `checkpoints/*.safetensors` to `directory`, like gradchord."""

    workload: Workload
    data: DecodedDataset
    system: str
    hyperparameters: Hyperparameters | None
    seed: int
    cluster: Cluster
    directory: Path

    def read_progress(self) -> list[tuple[float, int]]:
        """Return the seconds and the sample count at each commit so far."""
        path = self.directory / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(row["train_seconds"], row["samples_seen"]) for row in map(json.loads, lines)]

    def collect_snapshots(self) -> list[Path]:
        """Hard-link each new snapshot, because gradchord retains only the last few, and return all links."""
        retained = self.directory / "checkpoints" / "retained"
        retained.mkdir(parents=True, exist_ok=True)
        for path in retained.parent.glob("iteration_*.safetensors"):
            with suppress(FileExistsError, FileNotFoundError):
                (retained / path.name).hardlink_to(path)
        return sorted(retained.iterdir())


@dataclass(frozen=True)
class Limits:
    seconds: float = math.inf
    samples: float = math.inf
    required_samples: float = 0
    """A system projected to see fewer samples within `seconds` is stopped early."""

    def get_stop_reason(self, elapsed: float, progress: list[tuple[float, int]]) -> Outcome | None:
        samples = progress[-1][1] if progress else 0
        if elapsed > self.seconds or samples > self.samples:
            return "cut off"
        is_warmed_up = elapsed > WARMUP_SECONDS and len(progress) > 2
        if (
            is_warmed_up
            and samples + compute_throughput(progress) * (self.seconds - elapsed) < self.required_samples
        ):
            return "hopeless"
        return None


def compute_throughput(progress: list[tuple[float, int]]) -> float:
    """Samples per second, excluding the first quarter of the commits as warm-up."""
    if len(progress) < 2:
        return progress[0][1] / progress[0][0] if progress else 0
    (start_time, first_samples), (end_time, last_samples) = progress[(len(progress) - 1) // 4], progress[-1]
    return (last_samples - first_samples) / (end_time - start_time)
