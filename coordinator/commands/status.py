"""`status`: the latest jobs, or one job or sweep."""

import json

from gradchord.config.errors import UserError
from gradchord.config.invite import INVITE_FILE_NAME
from gradchord.config.settings import Settings
from gradchord.config.terminal import escape_line
from gradchord.coordinator.commands.database import open_database
from gradchord.coordinator.commands.display import create_console, print_table, render_panel
from gradchord.coordinator.domain.progress import format_metrics
from gradchord.coordinator.domain.records import ACTIVE_STATUSES, FINAL_STATUSES
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.queries import JobQueries, JobView
lazy from gradchord.coordinator.commands.ranking import show_ranking
lazy from gradchord.coordinator.postgres.sweeps import SweepRepository

MAX_LISTED_JOBS = 15
NO_COORDINATOR_NOTE = "no coordinator is running it; `gradchord up` or `gradchord run --resume` continues"


def show_status(job_id: str | None, *, as_json: bool) -> None:
    settings = Settings.load()
    if not (settings.database_url or (settings.home / "postgres").exists()):
        if (settings.home / INVITE_FILE_NAME).exists():
            raise UserError(
                "This machine is a member. `gradchord doctor` checks it, and the dashboard shows the jobs."
            )
        raise UserError("No job has run yet. Start one with `gradchord run`.")
    with open_database(settings) as database:
        if job_id and _try_show_sweep(database, job_id, as_json):
            return
        queries, has_leader = JobQueries(database), database.has_leader()
        jobs = [queries.get_job(job_id)] if job_id else queries.list_jobs(0, MAX_LISTED_JOBS).items
        counts = queries.count_by_status()
    jobs = [
        job.as_stopped(NO_COORDINATOR_NOTE) if job.status in ACTIVE_STATUSES and not has_leader else job
        for job in jobs
    ]
    if as_json:
        serialized_jobs = [job.model_dump(mode="json") for job in jobs]
        document = (
            serialized_jobs[0]
            if job_id
            else {"running": has_leader, "counts": counts, "jobs": serialized_jobs}
        )
        print(json.dumps(document, indent=2))
    elif jobs:
        _print_jobs(jobs, sum(counts.values()) - len(jobs))
    else:
        print("No job has been submitted yet.")


def _print_jobs(jobs: list[JobView], hidden_count: int) -> None:
    running_jobs = [job for job in jobs if job.status in ("RUNNING", "RECOVERING")]
    detailed_jobs = running_jobs if 0 < len(running_jobs) <= 2 else jobs if len(jobs) == 1 else []
    for job in detailed_jobs:
        create_console().print(render_panel(job))
        if job.status not in ACTIVE_STATUSES:
            print(f"Results: {escape_line(job.output)}")
    if other_jobs := [job for job in jobs if job not in detailed_jobs]:
        if detailed_jobs:
            print()
        print_table(("job", "name", "status", "done", ""), map(_format_row, other_jobs))
        if hidden_count > 0:
            print(f"and {hidden_count:,} more")


def _try_show_sweep(database: Database, sweep_id: str, as_json: bool) -> bool:
    if sweep := SweepRepository(database).find_sweep(sweep_id):
        show_ranking(sweep, SweepRepository(database).rank_trials(sweep), as_json=as_json)
    return sweep is not None


def _format_row(job: JobView) -> tuple[str, ...]:
    has_note = job.note and job.status not in FINAL_STATUSES
    detail = job.note.splitlines()[-1] if has_note else "  ".join(format_metrics(job.metrics))
    return job.id, job.name, job.outcome, f"{min(1, job.epochs_done / job.epochs):.0%}", detail
