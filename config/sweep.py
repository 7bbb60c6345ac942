"""The sweep spec: one job, and the values to try in it. docs/sweeps.md describes each key."""

import math
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from gradchord.config.base import StrictModel
from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec, split_reference
from gradchord.config.loading import read_document, read_job, resolve_paths, set_key

MAX_TRIALS = 1000
EVALUATION_COUNT = 8
"""The number of evaluations at which early stopping compares trials."""

TrialValues = dict[str, Any]
"""Values by the dotted path of a job key."""
Choices = Annotated[list[Any], Field(min_length=1)]


class Range(StrictModel):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError("low should be below high, and above 0 if log is true")
        return self

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


def flatten_keys(raw_value: Any) -> Any:
    """Convert nested keys to dotted ones. A mapping with `low` or `high` is a range, and stays nested."""
    if not isinstance(raw_value, dict):
        return raw_value
    flattened: TrialValues = {}
    for key, value in raw_value.items():
        is_nested = isinstance(value, dict) and not {"low", "high"} & value.keys()
        flattened |= (
            {f"{key}.{inner_key}": leaf for inner_key, leaf in flatten_keys(value).items()}
            if is_nested
            else {str(key): value}
        )
    return flattened


_FlattenKeys = BeforeValidator(flatten_keys)
Dimension = Annotated[
    Annotated[Range, Tag("range")] | Annotated[Choices, Tag("choices")],
    Discriminator(lambda raw_value: "choices" if isinstance(raw_value, list) else "range"),
]


class SearchSpec(StrictModel):
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 20
    space: Annotated[dict[str, Dimension], Field(min_length=1), _FlattenKeys]
    early_stopping: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @model_validator(mode="after")
    def _check_script_ranges(self) -> Self:
        # Script options are untyped, so a range such as 0 to 1 could mean integers or floats.
        for key, dimension in self.space.items():
            if (
                key.startswith("script.")
                and isinstance(dimension, Range)
                and dimension.is_integer
                and dimension.high - dimension.low == 1
            ):
                raise ValueError(
                    f"{key} has no integer between low and high. Write low: {dimension.low}.0 "
                    f"for a float range, or [{dimension.low}, {dimension.high}] for these two values"
                )
        return self


class SweepSpec(StrictModel):
    name: str = Field("sweep", min_length=1, max_length=90, pattern=r"^[^\x00-\x1f\x7f]*$")
    job: TrialValues = {}
    maximize: str | None = None
    minimize: str | None = None
    trials: list[Annotated[TrialValues, _FlattenKeys]] = []
    grid: Annotated[dict[str, Choices], _FlattenKeys] = {}
    search: SearchSpec | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if sum(map(bool, (self.trials, self.grid, self.search))) != 1:
            raise ValueError("a sweep needs one of trials, grid and search")
        if self.maximize and self.minimize:
            raise ValueError("set either maximize or minimize, not both")
        if self.trial_count > MAX_TRIALS:
            raise ValueError(f"the sweep has {self.trial_count:,} trials; the limit is {MAX_TRIALS:,}")
        if "script" in self.job and not self.metric:
            raise ValueError("set maximize or minimize to one of the script's metrics")
        if "script" in self.job and self.search and self.search.early_stopping:
            raise ValueError("search.early_stopping: a script's metrics are available only after it exits")
        return self

    @property
    def metric(self) -> str | None:
        return self.maximize or self.minimize

    @property
    def trial_count(self) -> int:
        return (
            self.search.trials if self.search else len(self.trials) or math.prod(map(len, self.grid.values()))
        )

    @property
    def stops_early(self) -> bool:
        return bool(self.search and self.search.early_stopping is not False and "script" not in self.job)

    def list_trials(self) -> list[TrialValues]:
        """Return the explicit or grid trials. A search has none in advance."""
        combinations = product(*self.grid.values()) if self.grid else ()
        return self.trials + [dict(zip(self.grid, values, strict=True)) for values in combinations]

    def build_validation_jobs(self, directory: Path) -> list[JobSpec]:
        """Build every listed trial or, for a search, trials that cover each choice and range bound.

        This reports an invalid value before the first trial starts.
        """
        trial_values = self.list_trials()
        if self.search:
            boundary_values = {
                key: dimension if isinstance(dimension, list) else [dimension.low, dimension.high]
                for key, dimension in self.search.space.items()
            }
            trial_values = [
                {key: values[index % len(values)] for key, values in boundary_values.items()}
                for index in range(max(2, *map(len, boundary_values.values())))
            ]
        trials = [
            self.build_trial(number, values, directory) for number, values in enumerate(trial_values, 1)
        ]
        for hub, count in Counter(trial.publish.hub for trial in trials).items():
            if hub and (count > 1 or self.search):
                raise UserError(
                    f"publish.hub: the trials would overwrite each other in {hub}. Remove the key; "
                    "`gradchord export` on the sweep's output directory writes the best model, "
                    "ready to upload."
                )
        return trials

    def build_trial(self, number: int, values: TrialValues, directory: Path) -> JobSpec:
        document = self.job | {"name": f"{self.name}-{number}"}
        if self.stops_early:
            document = {"evaluations": EVALUATION_COUNT} | document
        for path, value in values.items():
            document = set_key(document, path, value, directory)
        resources = document.get("resources") or {}
        if isinstance(resources, dict):
            document["resources"] = {"workers": 1} | resources
        try:
            return JobSpec.parse(document)
        except UserError as error:
            assignments = ", ".join(f"{path}={value}" for path, value in values.items())
            raise UserError(f"the trial with {assignments or 'no changes'}: {error}") from None


def load_sweep(path: Path) -> tuple[SweepSpec, Path]:
    """Return the spec, and the directory that its relative paths are resolved against."""
    directory = path.parent.absolute()
    return parse_sweep({"name": path.stem, **read_document(path)}, directory), directory


def parse_sweep(document: dict[str, Any], directory: Path) -> SweepSpec:
    if isinstance(job := document.get("job"), str | dict):
        document = document | {
            "job": read_job(job, directory) if isinstance(job, str) else resolve_paths(job, directory)
        }
    return SweepSpec.parse(document)


def get_code_path(job: JobSpec) -> Path | None:
    """Return the path of the job's script or custom recipe, if it has one."""
    reference = split_reference(job.model.name)
    return Path(job.script.path) if job.script else reference[0] if reference else None
