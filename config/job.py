"""The job spec. docs/jobs.md describes each key."""

import re
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from gradchord.config.base import StrictModel
from gradchord.config.execution_mode import ExecutionMode

Queue = Literal["gpu", "cpu", "pi"]
Precision = Literal["fp32", "bf16", "fp16"]
CodecName = Literal["none", "bf16", "int8", "int4", "1bit", "topk", "powersgd"]
QUEUES: tuple[Queue, ...] = get_args(Queue)


def _reject_boolean(raw_value: Any) -> Any:
    if isinstance(raw_value, bool):
        raise ValueError(f"should be a number, got {str(raw_value).lower()}")
    return raw_value


# `auto` in a job file is None in the spec.
_ParseAuto = BeforeValidator(lambda raw_value: None if raw_value == "auto" else _reject_boolean(raw_value))
_SerializeAuto = PlainSerializer(lambda value: "auto" if value is None else value)
Count = Annotated[int, Field(ge=1, le=1_000_000), BeforeValidator(_reject_boolean)]
AutoCount = Annotated[Count | None, _ParseAuto, _SerializeAuto]


class ModelSpec(StrictModel):
    """A recipe's name. The other keys are options, which that recipe validates."""

    model_config = ConfigDict(extra="allow")
    name: str = "dcgan"


class DatasetSpec(StrictModel):
    source: str = Field("fashion-sample", min_length=1)
    image_size: Annotated[Annotated[int, Field(ge=8, le=1024)] | None, _ParseAuto, _SerializeAuto] = None
    channels: Annotated[
        Annotated[Literal[1, 3], BeforeValidator(_reject_boolean)] | None, _ParseAuto, _SerializeAuto
    ] = None
    label: str | None = None
    sampler: Literal["shuffled", "stratified", "hard_examples", "easy_to_hard"] = "shuffled"


class HyperparameterSpec(StrictModel):
    batch_size: Annotated[Annotated[int, Field(ge=2, le=65_536)] | None, _ParseAuto, _SerializeAuto] = None
    lr: Annotated[Annotated[float, Field(gt=0)] | None, _ParseAuto, _SerializeAuto] = None
    epochs: Count = 5
    seed: Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_reject_boolean)] = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    outer_lr: Annotated[Annotated[float, Field(gt=0, le=100)] | None, _ParseAuto, _SerializeAuto] = None
    outer_momentum: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, _ParseAuto, _SerializeAuto] = None


class DistributedSpec(StrictModel):
    strategy: Literal["local_steps", "data_parallel"] = "local_steps"
    batches_per_work_unit: AutoCount = None
    num_workunits_per_update: Annotated[
        Annotated[Count, Field(le=4096)] | None, _ParseAuto, _SerializeAuto
    ] = None
    backend: Literal["gloo", "nccl"] = "gloo"
    overlap: Annotated[
        bool | None,
        BeforeValidator(lambda raw_value: None if raw_value == "auto" else raw_value),
        _SerializeAuto,
    ] = None


class ResourceSpec(StrictModel):
    workers: AutoCount = None
    gpus_per_worker: Annotated[int, Field(ge=0, le=64), BeforeValidator(_reject_boolean)] = 0
    memory_gb: Annotated[float, Field(ge=0, le=1e6), BeforeValidator(_reject_boolean)] = 0
    queues: Annotated[
        tuple[Queue, ...],
        Field(min_length=1),
        BeforeValidator(
            lambda raw_value: raw_value.replace(",", " ").split() if isinstance(raw_value, str) else raw_value
        ),
    ] = QUEUES


class AggregationSpec(StrictModel):
    method: Literal["mean", "median", "trimmed_mean"] = "mean"
    spot_checks: Annotated[float, Field(ge=0, le=1), BeforeValidator(_reject_boolean)] = 0.02


class CheckpointSpec(StrictModel):
    enabled: bool = True
    every_n_steps: Count = 200
    store: Literal["s3", "local"] = "s3"


class CompressionSpec(StrictModel):
    enabled: bool = True
    method: Annotated[CodecName | None, _ParseAuto, _SerializeAuto] = None


def _reject_credentials(address: str) -> str:
    if re.search(r"(?i)^-|^https?://[^/]*@|://[^/@]*:.*@|[?&;][^=]*(token|pass|pwd|secret|key|sig)", address):
        raise ValueError(
            "must not contain a password or token, because the job is stored and displayed. Use the "
            "client's own login"
        )
    return address


Address = Annotated[str, Field(min_length=1), AfterValidator(_reject_credentials)]


class PublishSpec(StrictModel):
    every_n_iterations: Count = 100
    hub: Annotated[str, Field(pattern=r"^[\w.-]+(/[\w.-]+)?$")] | None = None
    hub_public: bool = False
    git: Address | None = None
    mlflow: Address | None = None
    wandb: Address | None = None
    tensorboard: Address | None = None


class ScriptSpec(StrictModel):
    path: str = Field(pattern=r"(?i)\.py$")
    on_members: bool = False
    arguments: tuple[str, ...] = ()
    options: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], bool | int | float | str] = {}

    @property
    def argv(self) -> list[str]:
        """A true option becomes a bare flag, and a false one is omitted."""
        options = {name: value for name, value in sorted(self.options.items()) if value is not False}
        return [
            *self.arguments,
            *(f"--{name}" + f"={value}" * (value is not True) for name, value in options.items()),
        ]


class JobSpec(StrictModel):
    name: str = Field("job", min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]*$")
    framework: Literal["pytorch"] = "pytorch"
    model: ModelSpec = ModelSpec()
    dataset: DatasetSpec = DatasetSpec()
    hyperparameters: HyperparameterSpec = HyperparameterSpec()
    distributed: DistributedSpec = DistributedSpec()
    resources: ResourceSpec = ResourceSpec()
    checkpointing: CheckpointSpec = CheckpointSpec()
    compression: CompressionSpec = CompressionSpec()
    aggregation: AggregationSpec = AggregationSpec()
    priority: Annotated[int, Field(ge=-1000, le=1000), BeforeValidator(_reject_boolean)] = 0
    sample_interval: AutoCount = None
    evaluations: AutoCount = None
    init_from: str | None = None
    script: ScriptSpec | None = None
    publish: PublishSpec = PublishSpec()

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthands(cls, raw_value: Any) -> Any:
        return expand_shorthands(raw_value) if isinstance(raw_value, dict) else raw_value

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.mode.exchanges_gradients and self.hyperparameters.precision == "fp16":
            raise ValueError("fp16 skips a batch that overflows, so data_parallel needs fp32 or bf16")
        return self

    @model_validator(mode="after")
    def _check_local_steps_keys(self) -> Self:
        if self.distributed.overlap and (conflict := self.find_overlap_conflict()):
            raise ValueError(f"distributed.overlap: true cannot be combined with {conflict}")
        for key in "outer_lr", "outer_momentum":
            if self.mode.exchanges_gradients and getattr(self.hyperparameters, key) is not None:
                raise ValueError(
                    f"hyperparameters.{key}: data_parallel has no outer step, so it would have no effect"
                )
        return self

    @model_validator(mode="after")
    def _check_script(self) -> Self:
        for key, field in JobSpec.model_fields.items() if self.script else ():
            if key not in ("name", "script", "resources", "priority") and getattr(self, key) != field.default:
                raise ValueError(f"{key}: a script does its own training, so this key would have no effect")
        if self.script and self.resources.workers not in (None, 1):
            raise ValueError("resources.workers: a script runs on one worker")
        return self

    def find_overlap_conflict(self) -> str | None:
        """Return the setting that requires blocking iterations, if any."""
        conflicts = {
            "distributed.strategy: data_parallel": self.distributed.strategy == "data_parallel",
            "distributed.batches_per_work_unit": self.distributed.batches_per_work_unit,
            "distributed.num_workunits_per_update": self.distributed.num_workunits_per_update,
            "resources.workers: 1": self.resources.workers == 1,
            # Most elements of a sparse update are zero, and so would be their median.
            f"aggregation.method: {self.aggregation.method}": self.aggregation.method != "mean",
        }
        return next(filter(conflicts.get, conflicts), None)

    @property
    def worker_quota(self) -> int | None:
        return 1 if self.script else self.resources.workers

    @property
    def scheduling_key(self) -> Hashable:
        """Equal for jobs that can run on the same set of workers."""
        return self.resources, self.has_code, self.script and self.script.on_members

    @property
    def has_code(self) -> bool:
        return bool(self.script or split_reference(self.model.name))

    @cached_property
    def mode(self) -> ExecutionMode:
        return ExecutionMode.from_spec(self)


def split_reference(text: str) -> tuple[Path, str] | None:
    """Split `FILE.py:Name` into path and name. Return None for any other text."""
    path, _, name = text.rpartition(":")
    return (Path(path), name) if path.lower().endswith(".py") else None


def expand_shorthands(document: dict[str, Any]) -> dict[str, Any]:
    """Expand `model: cnn` to `model: {name: cnn}`, and likewise `dataset` and `script`."""
    expanded = dict(document)
    for section, key in (("model", "name"), ("dataset", "source"), ("script", "path")):
        if isinstance(expanded.get(section), str | int):
            expanded[section] = {key: str(expanded[section])}
    return expanded
