"""The job queue. Commands and the API store requests here, and the job launcher applies them."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Row, case, func, or_, select, text

from gradchord.config.errors import ConflictError, NotFoundError
from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.records import ACTIVE_STATUSES, FINAL_STATUSES, Job, Status
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.tables import job_events, jobs, sanitize_text

MAX_ACTIVE_JOBS = 10_000
UNFINISHED = jobs.c.status.not_in(FINAL_STATUSES)
IS_OPEN = jobs.c.status.in_([*ACTIVE_STATUSES, "PAUSED"])
COUNT_ACTIVE_JOBS = select(func.count()).where(jobs.c.status.in_(ACTIVE_STATUSES))

RequestedStatus = Literal["PAUSED", "CANCELLED"]
REQUEST_REASONS: dict[RequestedStatus, str] = {
    "PAUSED": "it was paused; `gradchord resume` continues",
    "CANCELLED": "it was cancelled",
}


class QueueEntry(NamedTuple):
    """The fields of a job that the job launcher polls several times per second."""

    id: str
    status: Status
    requested_status: RequestedStatus | None
    is_imported: bool
    note: str


class JobQueue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def submit(self, job: Job) -> None:
        with self._database.transaction() as connection:
            check_output_conflict(connection, job)
            add_jobs(connection, [(job, {})])

    def list_entries(self, *, job_id: str | None = None, sweep_id: str | None = None) -> list[QueueEntry]:
        """Return the jobs that are active or have a requested status, by priority and then by age."""
        columns = jobs.c.id, jobs.c.status, jobs.c.wanted, jobs.c.dataset != "", jobs.c.note
        query = select(*columns).where(or_(jobs.c.status.in_(ACTIVE_STATUSES), jobs.c.wanted.is_not(None)))
        if job_id:
            query = query.filter_by(id=job_id)
        if sweep_id:
            query = query.filter_by(sweep_id=sweep_id)
        with self._database.transaction() as connection:
            rows = connection.execute(query.order_by(jobs.c.priority.desc(), jobs.c.created_at))
            return [QueueEntry(*row) for row in rows]

    def get_jobs(self, job_ids: Collection[str]) -> dict[str, Job]:
        with self._database.transaction() as connection:
            return {
                row.id: _parse_job_row(row)
                for row in connection.execute(select(jobs).where(jobs.c.id.in_(job_ids)))
            }

    def find_unfinished_job(self, job_id: str | None = None) -> Job | None:
        """Without `job_id`, return the newest one that is neither a sweep's trial nor being cancelled."""
        query = select(jobs).where(
            UNFINISHED,
            jobs.c.id == job_id
            if job_id
            else jobs.c.sweep_id.is_(None) & jobs.c.wanted.is_distinct_from("CANCELLED"),
        )
        with self._database.transaction() as connection:
            row = connection.execute(query.order_by(jobs.c.created_at.desc()).limit(1)).first()
        return _parse_job_row(row) if row else None

    def filter_ended_jobs(self, job_ids: list[str]) -> set[str]:
        query = select(jobs.c.id).where(jobs.c.id.in_(job_ids), jobs.c.status.in_(FINAL_STATUSES))
        with self._database.transaction() as connection:
            return set(connection.scalars(query))

    def has_live_owner(self, job_id: str) -> bool:
        """Whether the coordinator that last claimed the job is still connected."""
        query = text("""SELECT count(*) FROM jobs, pg_stat_activity
            WHERE id = :job AND coordinator <> '' AND application_name = split_part(coordinator, '/', 1)""")
        with self._database.transaction() as connection:
            return bool(connection.scalar(query, {"job": job_id}))

    def request_status(self, job_id: str, requested_status: RequestedStatus) -> None:
        with self._database.transaction() as connection:
            status, pending_request = _lock_unfinished_job(connection, job_id)
            if pending_request == "CANCELLED" and requested_status != pending_request:
                raise ConflictError(f"Job {job_id} is being cancelled.")
            if requested_status == "CANCELLED" or status in ACTIVE_STATUSES:
                connection.execute(jobs.update().filter_by(id=job_id).values(wanted=requested_status))

    def resume(self, job_id: str) -> None:
        with self._database.transaction() as connection:
            status, requested_status = _lock_unfinished_job(connection, job_id)
            if requested_status:
                raise ConflictError(f"Job {job_id} is being {requested_status.lower()}.")
            if status not in ACTIVE_STATUSES:
                change_status(connection, job_id, "QUEUED", "it was resumed")

    def set_status(self, job_id: str, status: Status, reason: str) -> None:
        """For a job that no coordinator is running. See also `CommitLog.set_status`."""
        with self._database.transaction() as connection:
            change_status(connection, job_id, status, reason)

    def fail_job(self, job_id: str, reason: str) -> None:
        """Set the status to FAILED, or to CANCELLED if the requested status is CANCELLED."""
        with self._database.transaction() as connection:
            row = _lock_job(connection, job_id)
            if row.wanted == "CANCELLED" or row.status in ACTIVE_STATUSES:
                change_status(
                    connection, job_id, "CANCELLED" if row.wanted == "CANCELLED" else "FAILED", reason
                )

    def mark_imported(self, job: Job) -> None:
        with self._database.transaction() as connection:
            connection.execute(jobs.update().filter_by(id=job.id).values(dataset=job.dataset))

    def set_note(self, job_ids: Collection[str], note: str) -> None:
        """Record what the active jobs among `job_ids` are waiting for."""
        with self._database.transaction() as connection:
            update = jobs.update().where(jobs.c.id.in_(job_ids), jobs.c.status.in_(ACTIVE_STATUSES))
            connection.execute(update.values(note=note))


def add_jobs(connection: Connection, new_jobs: Sequence[tuple[Job, dict[str, Any]]]) -> None:
    """Insert each job with its extra columns. The jobs are queued in the order of `new_jobs`."""
    if connection.execute(COUNT_ACTIVE_JOBS).scalar_one() + len(new_jobs) > MAX_ACTIVE_JOBS:
        raise ConflictError(f"At most {MAX_ACTIVE_JOBS:,} jobs may wait at once.")
    initial_columns = {
        "status": "QUEUED",
        "dataset": "",
        "iteration": 0,
        "coordinator": "",
        "note": "it was submitted",
    }
    rows = [
        {"id": job.id, **initial_columns, **get_job_columns(job), **extra_columns}
        for job, extra_columns in new_jobs
    ]
    connection.execute(jobs.insert().values(created_at=func.clock_timestamp()), rows)
    events = [
        {"job_id": job.id, "status": "QUEUED", "reason": initial_columns["note"]} for job, _ in new_jobs
    ]
    connection.execute(job_events.insert(), events)


def check_output_conflict(connection: Connection, job: Job) -> None:
    """Reject an output directory that belongs to a waiting job, which has not claimed it on disk yet."""
    query = select(jobs.c.id).where(jobs.c.output == str(job.output), jobs.c.id != job.id)
    if other_job_id := connection.scalar(query.where(IS_OPEN, jobs.c.iteration == 0)):
        raise ConflictError(
            f"Job {other_job_id} writes to {job.output}. Choose another --output, or cancel that job."
        )


def get_job_columns(job: Job) -> dict[str, Any]:
    return {
        "spec": job.spec.model_dump(mode="json"),
        "output": str(job.output),
        "priority": job.spec.priority,
    }


def change_status(connection: Connection, job_id: str, status: Status, reason: str) -> None:
    """Set the status. A final status clears any request, and any inactive one clears a pause request."""
    reason = sanitize_text(reason)
    # Resuming a sweep withdraws its trials' pause requests, but a trial may already be pausing.
    if status == "PAUSED" and (row := _lock_job(connection, job_id)).sweep_id and not row.wanted:
        status, reason = "QUEUED", "it was resumed while it was pausing"
    fulfilled_requests = [] if status in ACTIVE_STATUSES else ["PAUSED"]
    if status in FINAL_STATUSES:
        fulfilled_requests.append("CANCELLED")
    requested_status = case((jobs.c.wanted.in_(fulfilled_requests), None), else_=jobs.c.wanted)
    connection.execute(
        jobs.update().filter_by(id=job_id).values(status=status, note=reason, wanted=requested_status)
    )
    connection.execute(job_events.insert().values(job_id=job_id, status=status, reason=reason))


def _lock_job(connection: Connection, job_id: str) -> Row[Any, Any, Any]:
    query = select(jobs.c.status, jobs.c.wanted, jobs.c.sweep_id).filter_by(id=job_id).with_for_update()
    if row := connection.execute(query).first():
        return row
    raise NotFoundError(f"There is no job with the id {job_id}.")


def _lock_unfinished_job(connection: Connection, job_id: str) -> tuple[Status, RequestedStatus | None]:
    row = _lock_job(connection, job_id)
    if row.status in FINAL_STATUSES:
        raise ConflictError(f"Job {job_id} is {row.status.lower()} already.")
    return row.status, row.wanted


def _parse_job_row(row: Row[Any]) -> Job:
    return Job(row.id, JobSpec.parse(row.spec), row.dataset, Path(row.output), row.sweep_id)
