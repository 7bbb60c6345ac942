"""/api/cluster and /api/members: workers, resources, demand and the leaderboard."""

import math
import time
from fractions import Fraction

from fastapi import APIRouter
from pydantic import BaseModel

from gradchord.config.job import QUEUES
from gradchord.coordinator.postgres.members import Credit
from gradchord.coordinator.postgres.queries import Page
from gradchord.coordinator.web.authorization import Principal
from gradchord.coordinator.web.context import (
    Context,
    ContextDep,
    Limit,
    MetricsPrincipalDep,
    Offset,
    PrincipalDep,
)
from gradchord.coordinator.workers.state import WorkerState
from gradchord.tasks.messages import MachineInfo

DEFAULT_WORKER_DEMAND = 4
"""The number of workers assumed for a job that does not set `resources.workers`."""

router = APIRouter(tags=["cluster"])


class WorkerView(BaseModel):
    name: str
    member: str | None
    queues: list[str]
    machine: MachineInfo | None
    job_id: str | None
    healthy: bool
    doing: str
    samples_per_second: float | None
    transfer_seconds: float | None


class Resources(BaseModel):
    workers: int
    busy: int
    gpus: int
    cores: int
    memory_bytes: int
    queues: dict[str, int]
    """The number of workers on each queue."""
    demand: dict[str, int]
    """The number of workers that the active jobs could use on each queue."""
    jobs: dict[str, int]
    flower_url: str | None


@router.get("/api/cluster/workers")
def list_workers(
    context: ContextDep, principal: PrincipalDep, offset: Offset = 0, limit: Limit = 200
) -> Page[WorkerView]:
    return Page.from_items(list_worker_views(context, principal), offset, limit)


@router.get("/api/cluster/resources")
def get_resources(context: ContextDep, principal: MetricsPrincipalDep) -> Resources:
    available = context.registry.list_available(time.monotonic())
    # Workers on one machine each report all of its cores and memory.
    machines = {
        (worker.member, worker.heartbeat.machine.host): worker.heartbeat.machine
        for worker in available
        if worker.heartbeat
    }.values()
    return Resources(
        workers=len(available),
        busy=sum(bool(worker.unit_id) for worker in available),
        gpus=sum(worker.heartbeat.machine.gpus for worker in available if worker.heartbeat),
        cores=sum(machine.cores for machine in machines),
        memory_bytes=sum(machine.memory_bytes for machine in machines),
        queues={queue: sum(queue in worker.header.queues for worker in available) for queue in QUEUES},
        demand=_compute_demand(context),
        jobs=context.queries.count_by_status(),
        flower_url=None if principal.member else context.flower_url,
    )


@router.get("/api/members")
def get_leaderboard(
    context: ContextDep, principal: PrincipalDep, offset: Offset = 0, limit: Limit = 200
) -> Page[Credit]:
    return Page.from_items(list(map(principal.redact_credit, context.get_leaderboard())), offset, limit)


def list_worker_views(context: Context, principal: Principal) -> list[WorkerView]:
    return [_build_worker_view(worker, principal) for _, worker in sorted(context.registry.workers.items())]


def _compute_demand(context: Context) -> dict[str, int]:
    """Shares are rounded up, so that a job is served even if only one of its queues has machines."""
    shares: dict[str, Fraction] = dict.fromkeys(QUEUES, Fraction())
    for job, count in context.queries.list_resource_requests():
        queues = {"gpu"} if job.resources.gpus_per_worker else set(job.resources.queues)
        for queue in queues:
            shares[queue] += Fraction(count * (job.worker_quota or DEFAULT_WORKER_DEMAND), len(queues))
    return {queue: math.ceil(share) for queue, share in shares.items()}


def _build_worker_view(worker: WorkerState, principal: Principal) -> WorkerView:
    now, throughput = time.monotonic(), worker.throughput
    healthy = not (worker.exclusion_reason or worker.is_silent(now) or worker.backoff_until > now)
    return WorkerView(
        name=worker.name,
        member=worker.member,
        queues=list(worker.header.queues),
        machine=worker.heartbeat.machine if worker.heartbeat else None,
        job_id=worker.job_id,
        healthy=healthy,
        doing=worker.describe_activity(now)
        if healthy or principal.can_read_source(worker.name)
        else "not working",
        samples_per_second=throughput.samples_per_second if throughput else None,
        transfer_seconds=throughput.transfer_seconds if throughput else None,
    )
