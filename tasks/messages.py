"""The messages that the coordinator and the workers exchange through Redis. Tensors go through S3."""

import re
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt

from gradchord.config.job import CodecName, JobSpec, Queue
from gradchord.models.data.info import DataInfo
from gradchord.models.data.order import SampleOrder, Span
from gradchord.tasks.version import PROTOCOL

MAX_BATCH_LINES = 500
MAX_LATER_UNITS = 8
MAX_METRICS = 100
MAX_RESULT_BYTES = 2**28
MAX_RESULT_FILES = 10_000

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ShortText = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
LogText = Annotated[
    str,
    Field(max_length=2000),
    AfterValidator(lambda text: re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)),
]
"""Text without the control characters that are unsafe in Postgres or on a terminal."""
Seconds = Annotated[float, Field(ge=0, lt=1e9)]
Rate = Annotated[float, Field(gt=1e-9, lt=1e15)]
WorkerName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.@+-]{1,200}$")]
SparseCodecName = Literal[
    "sparse12",
    "sparse16",
    "sparse24",
    "sparse32",
    "sparse48",
    "sparse64",
    "sparse96",
    "sparse128",
    "sparse192",
    "sparse256",
]
"""Named for how many of each 1,024 values they keep."""
SPARSE_CODECS: tuple[SparseCodecName, ...] = get_args(SparseCodecName)
WireCodec = CodecName | SparseCodecName


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class BlobInfo(Message):
    size: NonNegativeInt
    sha256: Sha256


class BlobUrl(BlobInfo):
    url: str = Field(repr=False)


class DeltaUrl(Message):
    blob: BlobUrl
    codec: WireCodec


class WeightsManifest(Message):
    """The sources of the weights of `iteration`: the most recent deltas, with the snapshot as a fallback."""

    iteration: int
    digest: str
    deltas: list[DeltaUrl]
    snapshot: BlobUrl | None


class OptimizerStateUrls(Message):
    """The download and upload URLs of a single-worker job's optimizer state."""

    previous: BlobUrl | None
    upload_url: str = Field(repr=False)


class Overlap(Message):
    """The parameters of a unit that trains while the previous iteration is uploaded and committed."""

    iteration: int
    """The iteration that the update is for: usually two after that of the unit's weights."""
    committed_unit_ids: list[str]
    """This worker's recent updates that the unit's weights include."""
    min_seconds: float
    sends_buffers: bool


class Unit(Message):
    protocol: int = PROTOCOL
    id: str
    job_id: str
    job: JobSpec


class WorkUnit(Unit):
    data: DataInfo
    code: BlobUrl | None
    frozen: BlobUrl | None
    """The parameters that are not trained."""
    order: SampleOrder
    spans: list[Span]
    shards: dict[int, BlobUrl]
    weights: WeightsManifest
    overlap: Overlap | None = None
    batch_size: int
    lr: float
    progress: float
    """The fraction of the job's samples committed before this iteration."""
    progress_per_sample: float
    seconds: float | None
    """The time limit, including transfers. If None, the worker computes all of the unit's samples."""
    optimizer: Literal["reset", "keep"] | OptimizerStateUrls
    stateless: bool
    """Whether the update must be independent of the worker's previous units."""
    codec: WireCodec
    upload_url: str = Field(repr=False)

    @property
    def iteration(self) -> int:
        return self.overlap.iteration if self.overlap else self.weights.iteration + 1

    @property
    def sends_buffers(self) -> bool:
        return not self.overlap or self.overlap.sends_buffers

    @property
    def seed(self) -> int:
        return hash((self.job.hyperparameters.seed, self.spans[0][0]))

    def get_progress_after(self, samples: int) -> float:
        return min(1.0, self.progress + samples * self.progress_per_sample)


class UpdateResult(Message):
    samples: int = Field(gt=0, lt=2**48)
    """How many samples were computed, counted from the start of the unit's spans."""
    steps: int = Field(gt=0, lt=2**31)
    """The number of batches per device."""
    devices: int = Field(1, gt=0, lt=2**10)
    pieces: int = Field(1, gt=0, lt=2**16)
    """The number of micro-batches per batch."""
    losses: dict[ShortText, Annotated[float, Field(gt=-1e39, lt=1e39)]] = Field(max_length=32)
    codec: WireCodec
    update: BlobInfo
    optimizer: BlobInfo | None = None
    bytes_down: int = Field(ge=0, lt=2**38)
    download_seconds: Seconds
    compute_seconds: Seconds
    upload_seconds: Seconds


class ScriptUnit(Unit):
    code: BlobUrl
    attempt: int
    stored_attempt: int
    """The last attempt whose results the coordinator has, or 0."""
    stored_results: BlobUrl | None
    """That attempt's archive, if this worker may have it."""


class ScriptResult(Message):
    status: int | None = Field(gt=-(2**32), lt=2**32)
    """The exit status, or None if the worker stopped the script."""
    metrics: dict[ShortText, float] = Field(max_length=MAX_METRICS)
    compute_seconds: Seconds


class ScriptExit(Message):
    """A script's result, reported after its archive is uploaded."""

    result: ScriptResult
    archive: BlobInfo
    omitted_count: int = Field(ge=0, lt=2**48)
    """The number of files that exceeded the archive's limits."""


class ScriptStatus(Message):
    directory: LogText
    """The script's working directory on the worker."""
    upload_size: int | None = Field(None, gt=0, le=MAX_RESULT_BYTES)
    """Set while the worker waits for a URL to upload an archive of this size."""
    outcome: ScriptExit | None = None


class ScriptCommand(Message):
    """From the coordinator to the worker that runs a script."""

    unit_id: str
    stop: bool = False
    upload_url: str | None = Field(None, repr=False)
    results_stored: bool = False
    """Whether the worker may delete its copy of the files."""


class TaskFailure(Message):
    kind: Literal["returned", "unreachable", "failed"]
    """`returned`: aborted without an error. `unreachable`: a network error. `failed`: any other error."""
    reason: LogText


class TaskResult(Message):
    unit_id: ShortText
    worker: WorkerName | None
    outcome: UpdateResult | ScriptExit | TaskFailure


class MachineInfo(Message):
    host: ShortText
    device: ShortText
    gpus: int = Field(ge=0, lt=2**10)
    cores: int = Field(ge=0, lt=2**20)
    memory_bytes: int = Field(ge=0, lt=2**60)


class Throughput(Message):
    samples_per_second: Rate
    transfer_seconds: Seconds
    """The time per unit for downloading, encoding and uploading."""
    upload_bytes_per_second: Rate | None = None
    download_bytes_per_second: Rate | None = None
    devices: int = Field(1, ge=1, lt=2**10)


class WorkerNotification(Message):
    """From the coordinator to one worker."""

    text: LogText
    done: bool = False
    """Whether the worker's job has ended, and no other is waiting for it."""


class LogLine(Message):
    level: Literal["INFO", "WARNING", "ERROR"]
    message: LogText


class LogBatch(Message):
    job_id: ShortText
    first_index: int = Field(ge=0, lt=2**40)
    """The worker numbers each job's lines, so that a lost heartbeat shows as a gap."""
    dropped_count: int = Field(ge=0, lt=2**40)
    """The number of lines that the worker dropped just before `first_index`."""
    lines: list[LogLine] = Field(min_length=1, max_length=MAX_BATCH_LINES)


class HeartbeatHeader(Message):
    """The part of a heartbeat that is the same in every protocol version."""

    protocol: int = Field(PROTOCOL, ge=0, lt=2**31)
    name: WorkerName
    queues: tuple[Queue, ...] = Field(min_length=1, max_length=3)


class Heartbeat(HeartbeatHeader):
    machine: MachineInfo
    runs_code: bool = False
    unit_id: ShortText | None = None
    """The oldest unit that the worker holds."""
    later_unit_ids: list[ShortText] = Field([], max_length=MAX_LATER_UNITS)
    uploading: bool = False
    job_id: ShortText | None = None
    """The job to which `iteration` and `throughput` refer."""
    iteration: int | None = None
    throughput: Throughput | None = None
    script: ScriptStatus | None = None
    log: LogBatch | None = None

    @property
    def unit_ids(self) -> list[str]:
        return [self.unit_id, *self.later_unit_ids] if self.unit_id else []
