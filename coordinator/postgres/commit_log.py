"""The owning coordinator's changes to a job's state, each in one transaction."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, Update, bindparam, func, select, text
from sqlalchemy.dialects.postgresql import insert

from gradchord.config.errors import GradchordError
from gradchord.config.formats import check_format_version
from gradchord.coordinator.domain.progress import Progress
from gradchord.coordinator.domain.records import CompletedUnit, DispatchedUnit, IterationRecord, Job, Status
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.job_queue import change_status, check_output_conflict, get_job_columns
from gradchord.coordinator.postgres.tables import iterations, jobs, work_units, workers
from gradchord.models.recipe import Tuning
from gradchord.tasks.messages import Heartbeat, UpdateResult

LOG_FORMAT = 2
"""The format version of a committed unit's update and optimizer state, and of their replay."""
PAGE_SIZE = 1000
ASYNCHRONOUS_COMMIT = text("SET LOCAL synchronous_commit = off")
# These statements are built once, because they run in every iteration.
INSERT_UNITS = work_units.insert()
INSERT_ITERATION = iterations.insert()
COMMIT_COLUMNS = "worker", "result", "weight", "samples", "compute_seconds", "counted_at", "day"
UPSERT_COMMITTED_UNITS = insert(work_units).on_conflict_do_update(
    index_elements=["id"], set_={name: insert(work_units).excluded[name] for name in COMMIT_COLUMNS}
)
UPDATE_OWNED_JOB = jobs.update().where(
    jobs.c.id == bindparam("job"), jobs.c.coordinator == bindparam("owner")
)
ADVANCE_ITERATION = UPDATE_OWNED_JOB.where(jobs.c.iteration == bindparam("previous"))


class OwnershipLostError(GradchordError):
    """Another coordinator has taken the job."""


class CommitLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._owner_id = f"{database.name}/{secrets.token_hex(4)}"  # parsed by JobQueue.has_live_owner

    def claim_job(self, job: Job, reason: str | None = None) -> None:
        """Take ownership of the job and store its current spec. No other coordinator can commit afterwards.

        A new job is inserted. With a `reason`, the status is set to QUEUED regardless of its current value.
        """
        columns = {"dataset": job.dataset, "coordinator": self._owner_id, **get_job_columns(job)}
        statement = insert(jobs).values(id=job.id, iteration=0, status="QUEUED", **columns)
        with self._database.transaction() as connection:
            connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=columns))
            check_format_version(
                f"Job {job.id}'s log of updates", _read_log_format(connection, job), LOG_FORMAT
            )
            if reason:
                check_output_conflict(connection, job)
                connection.execute(jobs.update().filter_by(id=job.id, wanted="PAUSED").values(wanted=None))
                change_status(connection, job.id, "QUEUED", reason)

    def set_status(self, job: Job, status: Status, reason: str) -> None:
        with self._database.transaction() as connection:
            self._update_owned_job(connection, job, status=status)
            change_status(connection, job.id, status, reason)

    def save_progress(self, job: Job, progress: Progress) -> None:
        with self._database.transaction() as connection:
            connection.execute(ASYNCHRONOUS_COMMIT)
            self._update_owned_job(connection, job, progress=progress.model_dump(mode="json"))

    def set_output_directory(self, job: Job, path: Path) -> None:
        with self._database.transaction() as connection:
            self._update_owned_job(connection, job, output=str(path))

    def register_worker(self, worker: Heartbeat) -> None:
        columns = {"queues": worker.queues, **worker.machine.model_dump()}
        statement = insert(workers).values(name=worker.name, **columns)
        with self._database.transaction() as connection:
            connection.execute(statement.on_conflict_do_update(index_elements=["name"], set_=columns))

    def record_dispatch(self, job: Job, iteration: int, units: Iterable[DispatchedUnit]) -> None:
        rows = [{"job_id": job.id, "iteration": iteration, **vars(unit)} for unit in units]
        with self._database.transaction() as connection:
            # If a crash loses these rows, `commit_iteration` inserts them again.
            connection.execute(ASYNCHRONOUS_COMMIT)
            connection.execute(INSERT_UNITS, rows)

    def commit_iteration(self, job: Job, record: IterationRecord, units: Iterable[CompletedUnit]) -> None:
        """Commit the iteration and its units atomically. Nothing else advances a job's iteration."""
        unit_rows = [
            {"job_id": job.id, "iteration": record.iteration, **vars(completed.unit)}
            | {"worker": completed.worker, "weight": completed.weight}
            | {"result": completed.result.model_dump() | {"format": LOG_FORMAT}}
            | {"samples": completed.result.samples, "compute_seconds": completed.result.compute_seconds}
            | {"counted_at": datetime.now(UTC), "day": date.today()}
            for completed in units
        ]
        with self._database.transaction() as connection:
            self._update_owned_job(
                connection, job, ADVANCE_ITERATION, previous=record.iteration - 1, iteration=record.iteration
            )
            connection.execute(INSERT_ITERATION, {"job_id": job.id, **asdict(record)})
            connection.execute(UPSERT_COMMITTED_UNITS, unit_rows)

    def credit_script(self, job: Job, unit: DispatchedUnit, compute_seconds: float) -> None:
        columns = {"worker": unit.worker_name, "samples": 0, "compute_seconds": compute_seconds}
        with self._database.transaction() as connection:
            self._update_owned_job(connection, job, iteration=0)
            update = work_units.update().filter_by(id=unit.id)
            connection.execute(update.values(counted_at=datetime.now(UTC), day=date.today(), **columns))

    def get_last_attempt(self, job: Job) -> DispatchedUnit | None:
        """A script's attempts are stored as work units, with the attempt number as `position`."""
        query = select(work_units).filter_by(job_id=job.id).order_by(work_units.c.position.desc()).limit(1)
        with self._database.transaction() as connection:
            row = connection.execute(query).first()
        return DispatchedUnit(row.id, row.position, row.queue, [], row.member) if row else None

    def save_metrics(self, job: Job, record: IterationRecord) -> None:
        update = iterations.update().filter_by(job_id=job.id, iteration=record.iteration)
        with self._database.transaction() as connection:
            connection.execute(update.values(metrics=record.metrics, evaluated=True))

    def get_evaluations(self, job: Job) -> list[dict[str, float]]:
        """The metrics of each evaluated iteration."""
        query = select(iterations.c.metrics).filter_by(job_id=job.id, evaluated=True)
        with self._database.transaction() as connection:
            return list(connection.scalars(query))

    def iter_iterations(self, job: Job, start: int = 1) -> Iterator[IterationRecord]:
        """Yield the committed iterations from `start` on."""
        query = select(iterations).filter_by(job_id=job.id).order_by(iterations.c.iteration)
        while True:
            with self._database.transaction() as connection:
                rows = connection.execute(query.where(iterations.c.iteration >= start).limit(PAGE_SIZE)).all()
            yield from map(_parse_iteration_row, rows)
            if len(rows) < PAGE_SIZE:
                return
            start += PAGE_SIZE

    def get_committed_units(self, job: Job, iteration: int) -> list[CompletedUnit]:
        """Return the iteration's committed units, in aggregation order."""
        query = select(work_units).filter_by(job_id=job.id, iteration=iteration).order_by("position")
        with self._database.transaction() as connection:
            rows = connection.execute(query.where(work_units.c.worker.is_not(None))).all()
        return [
            CompletedUnit(
                DispatchedUnit(
                    row.id, row.position, row.queue, [tuple(span) for span in row.spans], row.member
                ),
                row.worker,
                UpdateResult.model_validate(row.result),
                row.weight,
            )
            for row in rows
        ]

    def _update_owned_job(
        self, connection: Connection, job: Job, update: Update = UPDATE_OWNED_JOB, **values: Any
    ) -> None:
        """Update the job's row if this coordinator still owns it, or raise OwnershipLostError."""
        if not connection.execute(update, {"job": job.id, "owner": self._owner_id, **values}).rowcount:
            raise OwnershipLostError(f"Another coordinator has taken over job {job.id}, so this one stops.")


def _read_log_format(connection: Connection, job: Job) -> int:
    """Read the last iteration's format. It is the highest, because no release resumes a newer format."""
    last_iteration = select(jobs.c.iteration).filter_by(id=job.id).scalar_subquery()
    query = select(func.max(work_units.c.result["format"].as_integer()))
    return (
        connection.scalar(
            query.where(work_units.c.job_id == job.id, work_units.c.iteration == last_iteration)
        )
        or 0
    )


def _parse_iteration_row(row: Row[Any]) -> IterationRecord:
    values = {field.name: getattr(row, field.name) for field in fields(IterationRecord)}
    values.update(seen=[tuple(span) for span in row.seen], tuning=Tuning(**row.tuning))
    return IterationRecord(**values)
