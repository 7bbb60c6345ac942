"""Sweeps and their trials. A trial is a job, so the database holds all state needed to resume a sweep."""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel
from sqlalchemy import Connection, func, select

from gradchord.config.errors import ConflictError, NotFoundError
from gradchord.config.job import JobSpec
from gradchord.config.sweep import MAX_TRIALS, SweepSpec, get_code_path
from gradchord.coordinator.domain.records import ACTIVE_STATUSES, FINAL_STATUSES, IterationRecord, Job
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.job_queue import (
    IS_OPEN,
    UNFINISHED,
    RequestedStatus,
    add_jobs,
    change_status,
)
from gradchord.coordinator.postgres.queries import JobQueries, JobView, Page, Trial
from gradchord.coordinator.postgres.tables import iterations, jobs, sweeps
from gradchord.models.code_bundle import CodeBundle

COLUMNS_WITHOUT_CODE = [column for column in sweeps.c if column.name != "code"]

SweepStatus = Literal["RUNNING", "PAUSED", "COMPLETED", "CANCELLED"]
Goal = tuple[Literal["min", "max"], str]


class TrialCounts(NamedTuple):
    trials: int
    open_count: int


class Sweep(BaseModel):
    id: str
    status: SweepStatus
    goal: Goal | None
    created_at: datetime
    folder: Path
    output: Path
    spec: SweepSpec

    @property
    def maximizes(self) -> bool:
        return self.goal is not None and self.goal[0] == "max"

    def get_score(self, job: JobView) -> float | None:
        return job.metrics.get(self.goal[1]) if self.goal else None

    def find_best(self, ranking: list[JobView]) -> JobView | None:
        return next(
            (job for job in ranking[:1] if job.status == "COMPLETED" and self.get_score(job) is not None),
            None,
        )

    def get_rank_key(self, job: JobView) -> tuple[bool, bool, float, int]:
        """Lower is better. Completed trials rank above all others."""
        score, sign = self.get_score(job), -1 if self.maximizes else 1
        return (
            job.status != "COMPLETED",
            score is None,
            sign * (score or 0),
            job.trial.number if job.trial else 0,
        )


class SweepRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def insert_sweep(
        self,
        sweep_id: str,
        spec: SweepSpec,
        base_directory: Path,
        output: Path,
        code: dict[str, CodeBundle],
        trials: list[tuple[Job, Trial]],
    ) -> Sweep:
        columns = {
            "id": sweep_id,
            "spec": spec.model_dump(mode="json"),
            "folder": str(base_directory),
            "output": str(output),
            "status": "RUNNING",
            "goal": ("max" if spec.maximize else "min", spec.metric) if spec.metric else None,
            "code": {path: bundle.model_dump() for path, bundle in code.items()},
        }
        conflicts = (
            select(sweeps.c.id).filter_by(output=str(output)).where(sweeps.c.status.not_in(FINAL_STATUSES))
        )
        with self._database.transaction() as connection:
            if connection.scalar(conflicts):
                raise ConflictError(f"{output} belongs to another sweep. Choose another --output.")
            statement = sweeps.insert().values(**columns).returning(*COLUMNS_WITHOUT_CODE)
            sweep = Sweep(**connection.execute(statement).mappings().one())
            if trials:
                _insert_trials(connection, sweep, trials)
        return sweep

    def insert_trials(self, sweep: Sweep, trials: list[tuple[Job, Trial]]) -> None:
        with self._database.transaction() as connection:
            if _lock_sweep(connection, sweep) == "RUNNING":
                _insert_trials(connection, sweep, trials)

    def get_code(self, sweep_id: str, trial: JobSpec) -> CodeBundle | None:
        if not (code_path := get_code_path(trial)):
            return None
        with self._database.transaction() as connection:
            stored = connection.scalar(select(sweeps.c.code[str(code_path)]).filter_by(id=sweep_id))
        return CodeBundle.model_validate(stored)

    def find_sweep(self, sweep_id: str) -> Sweep | None:
        return next(iter(self._fetch_sweeps(select(*COLUMNS_WITHOUT_CODE).filter_by(id=sweep_id))), None)

    def get(self, sweep_id: str) -> Sweep:
        if sweep := self.find_sweep(sweep_id):
            return sweep
        raise NotFoundError(f"There is no sweep {sweep_id}.")

    def list_sweeps(self, offset: int, limit: int, statuses: tuple[SweepStatus, ...] = ()) -> Page[Sweep]:
        query = select(*COLUMNS_WITHOUT_CODE).order_by(sweeps.c.created_at.desc())
        query = query.where(sweeps.c.status.in_(statuses)) if statuses else query
        return Page.from_query(query, offset, limit, self._fetch_sweeps)

    def rank_trials(self, sweep: Sweep) -> list[JobView]:
        return sorted(
            JobQueries(self._database).list_jobs(0, MAX_TRIALS, sweep_id=sweep.id).items,
            key=sweep.get_rank_key,
        )

    def count_trials(self, sweep: Sweep) -> TrialCounts:
        query = select(func.count(), func.count().filter(IS_OPEN)).where(jobs.c.sweep_id == sweep.id)
        with self._database.transaction() as connection:
            return TrialCounts(*connection.execute(query).one())

    def get_curve(self, job: JobView, metric: str) -> list[tuple[float, float]]:
        """Return (fraction of the job's samples seen, value of `metric`) for each evaluation."""
        filters = iterations.c.job_id == job.id, iterations.c.evaluated
        query = select(iterations.c.seen, iterations.c.metrics[metric]).where(*filters)
        with self._database.transaction() as connection:
            rows = connection.execute(query.order_by(iterations.c.iteration))
            return [
                (IterationRecord(seen=seen).samples_seen / job.samples, value)
                for seen, value in rows
                if value is not None and job.samples
            ]

    def update(self, sweep: Sweep, **values: Any) -> None:
        with self._database.transaction() as connection:
            connection.execute(sweeps.update().filter_by(id=sweep.id, status="RUNNING").values(**values))

    def stop_early(self, job: JobView) -> None:
        assert job.trial
        columns = {"wanted": "CANCELLED", "trial": job.trial.model_dump() | {"stopped_early": True}}
        with self._database.transaction() as connection:
            connection.execute(jobs.update().where(jobs.c.id == job.id, UNFINISHED).values(**columns))

    def request_status(self, sweep: Sweep, requested_status: RequestedStatus | None) -> None:
        """Pause or cancel the sweep and its trials, or resume them if `requested_status` is None."""
        sweep_filter = jobs.c.sweep_id == sweep.id
        with self._database.transaction() as connection:
            if (status := _lock_sweep(connection, sweep)) in FINAL_STATUSES:
                raise ConflictError(f"Sweep {sweep.id} is {status.lower()} already.")
            connection.execute(
                sweeps.update().filter_by(id=sweep.id).values(status=requested_status or "RUNNING")
            )
            if requested_status == "CANCELLED":
                connection.execute(jobs.update().where(sweep_filter, IS_OPEN).values(wanted=requested_status))
            elif requested_status:
                running = jobs.c.status.in_(ACTIVE_STATUSES), jobs.c.wanted.is_(None)
                connection.execute(
                    jobs.update().where(sweep_filter, *running).values(wanted=requested_status)
                )
            else:
                connection.execute(
                    jobs.update().where(sweep_filter, jobs.c.wanted == "PAUSED").values(wanted=None)
                )
                paused = select(jobs.c.id).where(sweep_filter, jobs.c.status == "PAUSED")
                for job_id in connection.scalars(paused).all():
                    change_status(connection, job_id, "QUEUED", "its sweep was resumed")

    def count_running_evaluations(self, sweep: Sweep) -> int:
        running = select(jobs.c.id).where(jobs.c.sweep_id == sweep.id, jobs.c.status == "RUNNING")
        query = select(func.count()).where(iterations.c.evaluated, iterations.c.job_id.in_(running))
        with self._database.transaction() as connection:
            return connection.execute(query).scalar_one()

    def _fetch_sweeps(self, query: Any) -> list[Sweep]:
        with self._database.transaction() as connection:
            return [Sweep(**row) for row in connection.execute(query).mappings()]


def _lock_sweep(connection: Connection, sweep: Sweep) -> str:
    """Lock the sweep's row and return its status."""
    return str(connection.scalar(select(sweeps.c.status).filter_by(id=sweep.id).with_for_update()))


def _insert_trials(connection: Connection, sweep: Sweep, trials: list[tuple[Job, Trial]]) -> None:
    add_jobs(
        connection,
        [(job, {"sweep_id": sweep.id, "trial": trial.model_dump(mode="json")}) for job, trial in trials],
    )
