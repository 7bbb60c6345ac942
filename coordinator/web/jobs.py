"""/api/jobs"""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.config.loading import resolve_paths
from gradchord.coordinator.domain.records import Status
from gradchord.coordinator.postgres.log_store import LogEntry
from gradchord.coordinator.postgres.queries import MAX_ROWS, JobView, MetricPoint, Page
from gradchord.coordinator.results.output_directory import create_job
from gradchord.coordinator.web.context import (
    OWNER_ONLY,
    ContextDep,
    Document,
    Id,
    Limit,
    Offset,
    PrincipalDep,
    describe_request_body,
)

MAX_STEP = 2**31 - 2
JOB_SCHEMA = {
    "type": "object",
    "description": "The same document as a job file. Every key has a default.",
    "properties": {key: {} for key in JobSpec.model_fields},
    "additionalProperties": False,
    "examples": [{"name": "demo", "model": "mlp", "dataset": "synthetic", "hyperparameters": {"epochs": 2}}],
}

Step = Annotated[int, Query(ge=1, le=MAX_STEP)]

router = APIRouter(prefix="/api/jobs", tags=["jobs"])


@router.post("", status_code=201, dependencies=OWNER_ONLY, openapi_extra=describe_request_body(JOB_SCHEMA))
def submit_job(context: ContextDep, document: Document) -> JobView:
    """Queue a job. Paths refer to the coordinator's machine. An invalid model or dataset fails the job."""
    context.job_queue.submit(job := create_job(JobSpec.parse(resolve_paths(document, Path.cwd()))))
    return context.queries.get_job(job.id)


@router.get("")
def list_jobs(
    context: ContextDep,
    principal: PrincipalDep,
    status: Annotated[list[Status], Query(default_factory=list)],
    offset: Offset = 0,
    limit: Limit = 50,
) -> Page[JobView]:
    """List running jobs, then queued jobs in queue order, then all others, newest first."""
    page = context.queries.list_jobs(offset, limit, status)
    return Page(items=list(map(principal.redact_job, page.items)), next=page.next)


@router.get("/{id}")
def get_job(context: ContextDep, principal: PrincipalDep, id: Id) -> JobView:
    return principal.redact_job(context.queries.get_job(id))


@router.delete("/{id}", status_code=202, dependencies=OWNER_ONLY)
def cancel_job(context: ContextDep, id: Id) -> JobView:
    """Cancel a job permanently, after the current iteration. Its existing results are kept."""
    context.job_queue.request_status(id, "CANCELLED")
    return context.queries.get_job(id)


@router.post("/{id}/pause", status_code=202, dependencies=OWNER_ONLY)
def pause_job(context: ContextDep, id: Id) -> JobView:
    context.job_queue.request_status(id, "PAUSED")
    return context.queries.get_job(id)


@router.post("/{id}/resume", status_code=202, dependencies=OWNER_ONLY)
def resume_job(context: ContextDep, id: Id) -> JobView:
    """Queue a job that is paused or has failed."""
    context.job_queue.resume(id)
    return context.queries.get_job(id)


@router.get("/{id}/metrics")
def list_metrics(
    context: ContextDep,
    _: PrincipalDep,
    id: Id,
    start: Step = 1,
    end: Step = MAX_STEP,
    window: Annotated[int, Query(ge=1, le=MAX_ROWS, description="Iterations to average in each point.")] = 1,
    points: Annotated[int | None, Query(ge=1, le=500, description="Sample this many points evenly.")] = None,
) -> Page[MetricPoint]:
    """Return iterations `start` to `end`. For the following page, pass `next` as `start`."""
    context.queries.get_job(id)
    if points and window > 1:
        raise UserError("Specify either window or points.")
    if points:
        return Page(items=context.queries.sample_metrics(id, start, end, points), next=None)
    return context.queries.list_metrics(id, start, end, window)


@router.get("/{id}/logs")
def list_logs(
    context: ContextDep,
    principal: PrincipalDep,
    id: Id,
    after: Annotated[int | None, Query(ge=0, lt=2**62, description="Omit it for the latest lines.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 200,
) -> Page[LogEntry]:
    """Return the coordinator's and the workers' log lines. A member sees only its own workers' lines."""
    context.queries.get_job(id)
    lines = context.log_store.read(id, after, limit)
    next_id = lines[-1].id if len(lines) == limit and after is not None else None
    return Page(items=[line for line in lines if principal.can_read_source(line.source)], next=next_id)
