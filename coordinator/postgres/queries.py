"""Read-only job queries, and the models that the API serves and `--json` prints."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel
from sqlalchemy import Row, Select, case, func, inspect, select, text

from gradchord.config.errors import NotFoundError
from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.progress import Progress
from gradchord.coordinator.domain.records import ACTIVE_STATUSES, Status
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.job_queue import RequestedStatus
from gradchord.coordinator.postgres.tables import iterations, job_events, jobs, logs

STALE_PROGRESS_SECONDS = 15
MAX_ROWS = 2000
"""The maximum number of rows that one request reads."""
METRIC_POINT_COLUMNS = tuple(
    iterations.c[name] for name in ("iteration", "train_seconds", "metrics", "timing")
)
SELECT_SAMPLED_METRICS = text("""
    SELECT iteration, train_seconds, metrics, timing FROM iterations
    WHERE job_id = :job AND iteration = ANY(:sampled || ARRAY(
        SELECT (
            SELECT max(iteration) FROM iterations
            WHERE job_id = :job AND evaluated AND iteration BETWEEN :start AND upper_bound
        ) FROM unnest(:sampled) AS upper_bound
    ))
    ORDER BY iteration
""")


class Page[Item](BaseModel):
    items: list[Item]
    next: int | None
    """The offset of the next page, or None on the last page."""

    @classmethod
    def from_items(cls, items: list[Item], offset: int, limit: int) -> Self:
        return cls(
            items=items[offset : offset + limit], next=offset + limit if len(items) > offset + limit else None
        )

    @classmethod
    def from_query(
        cls, query: Select[Any], offset: int, limit: int, fetch: Callable[[Any], list[Item]]
    ) -> Self:
        items = fetch(query.offset(offset).limit(limit + 1))
        return cls(items=items[:limit], next=offset + limit if len(items) > limit else None)


class Trial(BaseModel):
    number: int
    values: dict[str, Any]
    stopped_early: bool = False


class JobView(Progress):
    imported: bool
    """Whether its data and code are stored, so that workers can start on it."""
    priority: int
    created_at: datetime
    wanted: RequestedStatus | None
    """The requested status, PAUSED or CANCELLED, until the job reaches it."""
    sweep_id: str | None
    trial: Trial | None
    output: str
    spec: dict[str, Any]

    @property
    def outcome(self) -> str:
        return (
            "STOPPED EARLY"
            if self.status == "CANCELLED" and self.trial and self.trial.stopped_early
            else self.status
        )


class MetricPoint(BaseModel):
    step: int
    """The iteration."""
    seconds: float
    loss: float | None
    throughput: float
    """Samples per second."""
    metrics: dict[str, float]
    timing: dict[str, float]


class StatusEvent(BaseModel):
    id: int
    status: Status
    reason: str
    at: datetime


class JobQueries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_job(self, job_id: str) -> JobView:
        return self.get_jobs([job_id])[0]

    def get_jobs(self, job_ids: Sequence[str]) -> list[JobView]:
        jobs_by_id = {job.id: job for job in self._fetch_views(select(jobs).where(jobs.c.id.in_(job_ids)))}
        if missing := [job_id for job_id in job_ids if job_id not in jobs_by_id]:
            raise NotFoundError(f"There is no job with the id {missing[0]}.")
        return [jobs_by_id[job_id] for job_id in job_ids]

    def list_jobs(
        self, offset: int, limit: int, statuses: Sequence[Status] = (), sweep_id: str | None = None
    ) -> Page[JobView]:
        """Order: running jobs, then queued jobs in queue order, then the others, newest first."""
        is_active = jobs.c.status.in_(ACTIVE_STATUSES)
        queued_at = case((is_active, jobs.c.created_at))
        order = ~is_active, jobs.c.status == "QUEUED", case((is_active, -jobs.c.priority)), queued_at
        query = select(jobs).order_by(*order, jobs.c.created_at.desc(), jobs.c.id)
        query = query.where(jobs.c.status.in_(statuses)) if statuses else query
        return Page.from_query(
            query.filter_by(sweep_id=sweep_id) if sweep_id else query, offset, limit, self._fetch_views
        )

    def find_last_active_job_id(self) -> str | None:
        """Also works before the first migration."""
        order = jobs.c.progress["at"].desc().nulls_last(), jobs.c.created_at.desc()
        with self._database.transaction() as connection:
            has_jobs = inspect(connection).has_table(jobs.name)
            return connection.scalar(select(jobs.c.id).order_by(*order).limit(1)) if has_jobs else None

    def count_by_status(self) -> dict[str, int]:
        rows = self._fetch_rows(select(jobs.c.status, func.count().label("job_count")).group_by("status"))
        return {row.status: row.job_count for row in rows}

    def list_resource_requests(self) -> list[tuple[JobSpec, int]]:
        """Group the active jobs by the spec fields that select workers. Return each spec and job count."""
        requirements = func.jsonb_build_object(
            "resources", jobs.c.spec["resources"], "script", jobs.c.spec["script"]["path"]
        )
        query = select(requirements.label("requirements"), func.count().label("job_count")).where(
            jobs.c.status.in_(ACTIVE_STATUSES)
        )
        return [
            (JobSpec.parse(row.requirements), row.job_count)
            for row in self._fetch_rows(query.group_by(text("1")))
        ]

    def list_status_events(self, job_id: str, after: int) -> list[StatusEvent]:
        query = select(job_events).where(job_events.c.job_id == job_id, job_events.c.id > after)
        return [StatusEvent(**row._mapping) for row in self._fetch_rows(query.order_by("id").limit(MAX_ROWS))]

    def list_metrics(self, job_id: str, start: int, end: int, window: int = 1) -> Page[MetricPoint]:
        """The mean of each `window` iterations from `start` to `end`."""
        stop = min(end, start + MAX_ROWS // window * window - 1)
        query = select(*METRIC_POINT_COLUMNS).where(
            iterations.c.job_id == job_id, iterations.c.iteration.between(start, stop + 1)
        )
        rows = self._fetch_rows(query.order_by("iteration"))
        has_more = bool(rows) and rows[-1].iteration > stop
        rows = rows[:-1] if has_more else rows
        points = [_build_metric_point(rows[first : first + window]) for first in range(0, len(rows), window)]
        return Page(items=points, next=stop + 1 if has_more and stop < end else None)

    def sample_metrics(self, job_id: str, start: int, end: int, points: int) -> list[MetricPoint]:
        """Return `points` evenly spaced iterations, and the last evaluated iteration up to each."""
        iteration, job_filter = iterations.c.iteration, iterations.c.job_id == job_id
        [(last_iteration,)] = self._fetch_rows(
            select(func.max(iteration)).where(job_filter, iteration <= end)
        )
        if last_iteration is None or last_iteration < start:
            return []
        sampled_iterations = sorted(
            {
                last_iteration - (last_iteration - start) * index // max(1, points - 1)
                for index in range(points)
            }
        )
        return [
            _build_metric_point([row])
            for row in self._fetch_rows(
                SELECT_SAMPLED_METRICS.bindparams(job=job_id, start=start, sampled=sampled_iterations)
            )
        ]

    def list_evaluations(self, job_id: str, after: int) -> list[MetricPoint]:
        filters = iterations.c.job_id == job_id, iterations.c.evaluated, iterations.c.iteration > after
        return [
            _build_metric_point([row])
            for row in self._fetch_rows(
                select(*METRIC_POINT_COLUMNS).where(*filters).order_by("iteration").limit(MAX_ROWS)
            )
        ]

    def get_latest_ids(self, job_id: str) -> tuple[int, ...]:
        """Return the job's last iteration, last evaluated iteration, last log ID and last event ID."""
        iteration = select(func.max(iterations.c.iteration)).filter_by(job_id=job_id)
        ids = (select(func.max(table.c.id)).filter_by(job_id=job_id) for table in (logs, job_events))
        subqueries = (
            latest.scalar_subquery() for latest in (iteration, iteration.where(iterations.c.evaluated), *ids)
        )
        return tuple(latest or 0 for latest in self._fetch_rows(select(*subqueries))[0])

    def _fetch_views(self, query: Any) -> list[JobView]:
        return list(map(_build_job_view, self._fetch_rows(query)))

    def _fetch_rows(self, query: Any) -> Sequence[Row[Any]]:
        with self._database.transaction() as connection:
            return connection.execute(query).all()


def _read_progress(row: Row[Any]) -> Progress:
    """The row's status is authoritative. The stored progress may be stale, or absent."""
    job = {"id": row.id, "name": row.spec["name"], "epochs": row.spec["hyperparameters"]["epochs"]}
    progress = Progress.model_validate((row.progress or {"status": row.status, "at": 0}) | job)
    progress.metrics = dict(sorted(progress.metrics.items()))  # JSONB sorts keys by length
    is_live = time.time() - progress.at < STALE_PROGRESS_SECONDS
    if progress.status == row.status and (is_live or row.status not in ACTIVE_STATUSES):
        return progress if row.progress else progress.model_copy(update={"note": row.note})
    return progress.as_stopped(row.note).model_copy(update={"status": row.status})


def _build_job_view(row: Row[Any]) -> JobView:
    column_names = ("priority", "created_at", "wanted", "sweep_id", "trial", "output", "spec")
    columns = {name: getattr(row, name) for name in column_names}
    return JobView(**vars(_read_progress(row)), **columns, imported=bool(row.dataset))


def _build_metric_point(rows: Sequence[Row[Any]]) -> MetricPoint:
    metrics, timing = (_compute_means([getattr(row, name) for row in rows]) for name in ("metrics", "timing"))
    losses = [
        value for name, value in metrics.items() if name.endswith("loss") and not name.startswith("held_out")
    ]
    return MetricPoint(
        step=rows[-1].iteration,
        seconds=rows[-1].train_seconds,
        loss=metrics.get("loss", sum(losses) if losses else None),
        throughput=timing["samples"] / max(timing["seconds"], 1e-4),
        metrics=dict(sorted(metrics.items())),
        timing=timing,
    )


def _compute_means(rows: list[dict[str, float]]) -> dict[str, float]:
    if len(rows) == 1:
        return rows[0]
    columns = defaultdict(list)
    for name, value in (pair for row in rows for pair in row.items()):
        columns[name].append(value)
    return {name: fmean(values) for name, values in columns.items()}
