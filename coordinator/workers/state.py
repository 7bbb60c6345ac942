"""An immutable snapshot of one worker, and whether it meets a job's requirements."""

from dataclasses import dataclass

from gradchord.config.job import JobSpec
from gradchord.tasks.broker import get_member_handle, get_worker_queue
from gradchord.tasks.messages import Heartbeat, HeartbeatHeader, Throughput

HEARTBEAT_TIMEOUT_SECONDS = 4.0
FIRST_UPLOAD_TIMEOUT_SECONDS = 60.0
"""A saturated uplink delays heartbeats, by an amount that is unknown until one upload has ended."""
MAX_CLAIMED_SPEEDUP = 10
"""A member may claim to compute this many times faster than its last unit returned."""


@dataclass(frozen=True)
class WorkerState:
    header: HeartbeatHeader
    last_heartbeat_at: float
    idle_since: float
    is_untrusted: bool = False
    job_id: str | None = None
    """The job that the scheduler has assigned it to."""
    last_job_id: str | None = None
    exclusion_reason: str | None = None
    """Why no queued job can use it."""
    observed_timing: tuple[int, float] | None = None
    """A member's last unit: its sample count, and the seconds that the coordinator waited for it."""
    busy_since: float = 0.0
    unit_count: int = 0
    """Of its current job."""
    has_committed: bool = False
    """Whether a unit of it was committed since it last failed a job. If so, a failure is likely the job's."""
    failure_count: int = 0
    backoff_until: float = 0.0
    last_failure: str = ""

    @property
    def name(self) -> str:
        return self.header.name

    @property
    def member(self) -> str | None:
        return get_member_handle(self.name)

    @property
    def heartbeat(self) -> Heartbeat | None:
        """None if the worker uses another protocol version."""
        return self.header if isinstance(self.header, Heartbeat) else None

    @property
    def unit_id(self) -> str | None:
        return self.heartbeat.unit_id if self.heartbeat else None

    @property
    def unit_ids(self) -> list[str]:
        """Every unit that it holds, the oldest first."""
        return self.heartbeat.unit_ids if self.heartbeat else []

    @property
    def is_uploading(self) -> bool:
        return bool(self.heartbeat and self.heartbeat.uploading)

    @property
    def transfer_seconds(self) -> float:
        reported = self.heartbeat.throughput if self.heartbeat else None
        return reported.transfer_seconds if reported else 0.0

    @property
    def throughput(self) -> Throughput | None:
        """On its current job. A member's claim is clamped to what the coordinator has observed."""
        heartbeat = self.heartbeat
        reported = heartbeat.throughput if heartbeat and heartbeat.job_id == self.job_id else None
        if not (reported and self.member):
            return reported
        if self.observed_timing is None:
            return None
        sample_count, seconds = self.observed_timing
        observed_speed = sample_count / seconds
        speed = min(max(reported.samples_per_second, observed_speed), MAX_CLAIMED_SPEEDUP * observed_speed)
        clamped = {"samples_per_second": speed, "transfer_seconds": min(reported.transfer_seconds, seconds)}
        return reported.model_copy(update=clamped)

    @property
    def queues(self) -> list[str]:
        """Its own queue, then the shared ones, which members cannot read."""
        shared_queues = () if self.member else self.header.queues
        return [get_worker_queue(self.header.queues[0], self.name), *shared_queues]

    def is_silent(self, now: float) -> bool:
        if self.is_uploading and not self.transfer_seconds:
            return now - self.last_heartbeat_at > FIRST_UPLOAD_TIMEOUT_SECONDS
        return now - self.last_heartbeat_at > HEARTBEAT_TIMEOUT_SECONDS + 2 * self.transfer_seconds

    def describe_activity(self, now: float) -> str:
        if self.exclusion_reason:
            return f"excluded: {self.exclusion_reason}"
        if self.is_silent(now):
            return "silent"
        if self.unit_id:
            return "uploading" if self.is_uploading and len(self.unit_ids) == 1 else "computing"
        return f"backing off after an error: {self.last_failure}" if self.backoff_until > now else "idle"


def get_mismatch_reason(job: JobSpec, worker: WorkerState) -> str | None:
    """The requirement of `job` that an available worker does not meet."""
    assert worker.heartbeat
    required, machine = job.resources, worker.heartbeat.machine
    if not set(worker.header.queues) & set(required.queues):
        return f"the job uses only {' and '.join(required.queues)} workers"
    if job.has_code and not worker.heartbeat.runs_code:
        return "the job has code of its own, which needs --allow-code or GRADCHORD_ALLOW_CODE=1 on the worker"
    if job.script and not job.script.on_members and worker.is_untrusted:
        return "a script's results cannot be checked, and the job has not set script.on_members"
    if machine.gpus < required.gpus_per_worker:
        return f"the job needs {required.gpus_per_worker} GPUs in each worker"
    if machine.memory_bytes < required.memory_gb * 1e9:
        return f"the job needs {required.memory_gb:g} GB of memory in each worker"
    return None


def explain_wait(job: JobSpec, available_workers: list[WorkerState]) -> str:
    """Why `job` has no worker."""
    reasons = [
        (get_mismatch_reason(job, worker), worker)
        for worker in available_workers
        if set(worker.header.queues) & set(job.resources.queues)
    ]
    if matching := [worker for reason, worker in reasons if reason is None]:
        are_busy = any(worker.job_id for worker in matching)
        return "waiting for its turn" + ", as the workers that could serve it have other jobs" * are_busy
    message = f"waiting for a worker on {' or '.join(job.resources.queues)}"
    if distinct_reasons := sorted({str(reason) for reason, _ in reasons}):
        message += f"; none can serve it, as {'; or as '.join(distinct_reasons)}"
    return message
