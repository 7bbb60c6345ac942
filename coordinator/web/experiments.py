"""/api/experiments: jobs as runs, with their settings, results and files."""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from gradchord.config.errors import NotFoundError
from gradchord.config.sweep import flatten_keys
from gradchord.coordinator.domain.records import Status
from gradchord.coordinator.postgres.queries import JobView, MetricPoint, Page
from gradchord.coordinator.results.output_directory import find_conflict
from gradchord.coordinator.web.context import ID_PATTERN, ContextDep, Id, Limit, Offset, PrincipalDep
from gradchord.coordinator.web.jobs import MAX_STEP

MAX_ARTIFACTS = 2000
MAX_TOTAL_POINTS = 600

router = APIRouter(prefix="/api/experiments", tags=["experiments"])


class Run(BaseModel):
    run_id: str
    """The job's id."""
    name: str
    status: Status
    created_at: datetime
    sweep_id: str | None
    parameters: dict[str, Any]
    metrics: dict[str, float]


class Artifact(BaseModel):
    path: str
    size: int
    url: str


class RunWithArtifacts(Run):
    artifacts: Page[Artifact]


class RunWithCurve(Run):
    curve: list[MetricPoint]


class CompareRequest(BaseModel):
    run_ids: list[Annotated[str, Field(pattern=ID_PATTERN)]] = Field(min_length=1, max_length=20)


class Comparison(BaseModel):
    differing: list[str]
    """The parameters whose values differ between the runs."""
    runs: list[RunWithCurve]


@router.get("")
def list_runs(
    context: ContextDep,
    principal: PrincipalDep,
    sweep_id: Annotated[str | None, Query(pattern=ID_PATTERN)] = None,
    offset: Offset = 0,
    limit: Limit = 50,
) -> Page[Run]:
    page = context.queries.list_jobs(offset, limit, sweep_id=sweep_id)
    return Page(
        items=[Run(**_get_run_fields(principal.redact_job(job))) for job in page.items], next=page.next
    )


@router.post("/compare")
def compare_runs(context: ContextDep, principal: PrincipalDep, request: CompareRequest) -> Comparison:
    point_count = min(200, MAX_TOTAL_POINTS // len(request.run_ids))
    runs = [
        RunWithCurve(
            **_get_run_fields(principal.redact_job(job)),
            curve=context.queries.sample_metrics(job.id, 1, MAX_STEP, point_count),
        )
        for job in context.queries.get_jobs(request.run_ids)
    ]
    keys = {key: None for run in runs for key in run.parameters}
    differing = [
        key for key in keys if any(run.parameters.get(key) != runs[0].parameters.get(key) for run in runs)
    ]
    return Comparison(differing=differing, runs=runs)


@router.get("/{run_id}")
def get_run(context: ContextDep, principal: PrincipalDep, run_id: Id, offset: Offset = 0) -> RunWithArtifacts:
    """`offset` paginates the artifacts."""
    job = context.queries.get_job(run_id)
    output_directory, artifacts = Path(job.output), []
    names = (
        []
        if find_conflict(output_directory, run_id)
        else _list_artifact_paths(output_directory, principal.readable_results)
    )
    for name in names[offset : offset + MAX_ARTIFACTS]:
        with suppress(OSError):  # an old checkpoint was deleted after the listing
            url = f"{router.prefix}/{run_id}/artifacts/{quote(name)}"
            artifacts.append(Artifact(path=name, size=(output_directory / name).stat().st_size, url=url))
    next_offset = offset + MAX_ARTIFACTS if len(names) > offset + MAX_ARTIFACTS else None
    return RunWithArtifacts(
        **_get_run_fields(principal.redact_job(job)), artifacts=Page(items=artifacts, next=next_offset)
    )


@router.get("/{run_id}/artifacts/{path:path}", response_class=FileResponse)
def get_artifact(context: ContextDep, principal: PrincipalDep, run_id: Id, path: str) -> FileResponse:
    output_directory = Path(context.queries.get_job(run_id).output).resolve()
    with suppress(OSError, ValueError):
        file = (output_directory / path).resolve()
        # The output directory may also contain unrelated files.
        is_result = (
            file.is_file() and file.relative_to(output_directory).parts[0] in principal.readable_results
        )
        if is_result and not find_conflict(output_directory, run_id):
            media_type = "image/png" if file.suffix == ".png" else "application/octet-stream"
            return FileResponse(file, media_type=media_type, filename=file.name)
    raise NotFoundError(f"Run {run_id} has no such artifact.")


def _list_artifact_paths(output_directory: Path, readable_names: tuple[str, ...]) -> list[str]:
    names = [name for name in readable_names if (output_directory / name).is_file()]
    for directory, _, files in (
        entry for name in readable_names for entry in os.walk(output_directory / name)
    ):
        relative_directory = Path(directory).relative_to(output_directory).as_posix()
        names += (
            f"{relative_directory}/{file}"
            for file in sorted(files, key=lambda file: (len(file), file))
            if file[0] != "."
        )
    return names


def _get_run_fields(job: JobView) -> dict[str, Any]:
    parameters = {key: value for key, value in flatten_keys(job.spec).items() if key != "name"}
    fields = {name: getattr(job, name) for name in ("name", "status", "created_at", "sweep_id", "metrics")}
    return fields | {"run_id": job.id, "parameters": parameters}
