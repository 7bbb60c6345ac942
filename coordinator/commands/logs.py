"""`logs`: print the log lines of the coordinator and the workers."""

import sys
import time

from gradchord.config.errors import NotFoundError, UserError
from gradchord.config.settings import Settings
from gradchord.config.terminal import escape_message
from gradchord.coordinator.commands.database import open_database
from gradchord.coordinator.domain.records import ACTIVE_STATUSES
from gradchord.coordinator.postgres.log_store import LogStore
from gradchord.coordinator.postgres.queries import JobQueries, JobView


def show_logs(job_id: str | None, *, lines: int, follow: bool, cluster: bool, as_json: bool) -> None:
    if job_id and cluster:
        raise UserError("Specify either a job or --cluster.")
    with open_database(Settings.load()) as database:
        queries, log_store, last_id = JobQueries(database), LogStore(database), None
        job_id = None if cluster else (queries.get_job(job_id) if job_id else _get_default_job(queries)).id
        while True:
            expects_more = (
                follow
                and database.has_leader()
                and (not job_id or queries.get_job(job_id).status in ACTIVE_STATUSES)
            )
            for line in (page := log_store.read(job_id, last_id, lines if last_id is None else 1000)):
                last_id, timestamp = line.id, f"{line.at.astimezone():%H:%M:%S}"
                text = f"{timestamp} {line.source}: {line.message}"
                print(line.model_dump_json() if as_json else escape_message(text))
            sys.stdout.flush()
            if not (expects_more or (follow and page)):
                return
            last_id = last_id or 0
            time.sleep(0.5)


def _get_default_job(queries: JobQueries) -> JobView:
    if jobs := queries.list_jobs(0, 1).items:
        return jobs[0]
    raise NotFoundError("No job has run yet.")
