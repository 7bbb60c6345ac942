"""`pause`, `resume` and `cancel`."""

import json
from pathlib import Path

from gradchord.config.errors import NotFoundError, UserError
from gradchord.config.settings import Settings
from gradchord.coordinator.commands.database import open_database, print_status
from gradchord.coordinator.domain.records import ACTIVE_STATUSES
from gradchord.coordinator.postgres.job_queue import REQUEST_REASONS, JobQueue, RequestedStatus
from gradchord.coordinator.postgres.queries import JobQueries, JobView
from gradchord.coordinator.postgres.sweeps import SweepRepository
from gradchord.coordinator.results.output_directory import read_owner_id
lazy from gradchord.coordinator.commands.components import connect_components
lazy from gradchord.coordinator.servers.embedded import run_embedded_servers

DEFERRED_CANCELLATION_HINT = (
    "To save it, cancel again once the running job has ended, or start `gradchord up`."
)


def request_status(target_id: str | None, requested_status: RequestedStatus | None, *, as_json: bool) -> None:
    """Pause or cancel a job or a sweep, or resume it if `requested_status` is None."""
    settings = Settings.load()
    with open_database(settings) as database:
        job_queue, queries, has_leader = JobQueue(database), JobQueries(database), database.has_leader()
        if sweep := SweepRepository(database).find_sweep(target_id or ""):
            SweepRepository(database).request_status(sweep, requested_status)
            summary = {"id": sweep.id, "status": requested_status or "RUNNING"}
            print(
                json.dumps(summary)
                if as_json
                else f"Sweep {sweep.id} ({sweep.spec.name}) is {summary['status'].lower()}."
            )
            return
        job_id = target_id or _find_default_job_id(queries, requested_status)
        if requested_status:
            job_queue.request_status(job_id, requested_status)
        else:
            job_queue.resume(job_id)
        view, has_service = queries.get_job(job_id), database.has_leader(is_service=True)
        # A coordinator started by `run` or `sweep` ignores status requests for other jobs.
        will_be_handled = has_service or (
            view.status in ACTIVE_STATUSES and has_leader and job_queue.has_live_owner(job_id)
        )
        if view.wanted and not will_be_handled and (has_leader or requested_status == "PAUSED"):
            if view.wanted == "CANCELLED" and view.iteration and read_owner_id(Path(view.output)) != job_id:
                # Only a coordinator can save the model from the bucket, and this one serves another job.
                print_job_status(
                    view, as_json, f"{view.output} no longer holds its model. {DEFERRED_CANCELLATION_HINT}"
                )
                return
            job_queue.set_status(job_id, view.wanted, REQUEST_REASONS[view.wanted])
            view = queries.get_job(job_id)
    detail = "" if requested_status or has_service else "Start `gradchord up` to continue it."
    if view.wanted and not has_leader:
        view = _cancel_without_coordinator(job_id, settings)
        detail = f"Its results are in {view.output}" if view.iteration else ""
    print_job_status(view, as_json, detail)


def print_job_status(job: JobView, as_json: bool, detail: str) -> None:
    state = (
        f"will be {job.wanted.lower()} after the current iteration"
        if job.wanted
        else f"is {job.status.lower()}"
    )
    failure_reason = f": {job.note}" if job.status == "FAILED" else ""
    print(
        job.model_dump_json(indent=2)
        if as_json
        else f"Job {job.id} ({job.name}) {state}{failure_reason}. {detail}".strip()
    )


def _cancel_without_coordinator(job_id: str, settings: Settings) -> JobView:
    """No coordinator is running, so start the servers here to save the job's results."""
    with run_embedded_servers(settings, print_status), connect_components(settings) as components:
        if job := components.job_queue.find_unfinished_job(job_id):
            components.factory.cancel_job(job)
        return JobQueries(components.database).get_job(job_id)


def _find_default_job_id(queries: JobQueries, requested_status: RequestedStatus | None) -> str:
    """Return the id of the active job, or else that of the newest paused or failed job."""
    candidates = queries.list_jobs(0, 2, ACTIVE_STATUSES).items if requested_status else []
    if not candidates and requested_status != "PAUSED":
        candidates = queries.list_jobs(0, 2 if requested_status else 1, ("PAUSED", "FAILED")).items
    if len(candidates) > 1:
        raise UserError("Several jobs are unfinished. Specify an ID: `gradchord status` lists them.")
    if candidates:
        return candidates[0].id
    kind = {None: "paused or failed", "PAUSED": "active", "CANCELLED": "unfinished"}[requested_status]
    raise NotFoundError(f"There is no {kind} job.")
