"""`submit`: queue a job, and wait briefly so that import errors are reported."""

import time

from gradchord.config.errors import UserError
from gradchord.config.settings import Settings
from gradchord.config.terminal import escape_line
from gradchord.coordinator.commands.database import open_database, print_status
from gradchord.coordinator.commands.job_control import print_job_status
from gradchord.coordinator.commands.job_options import JobOptions
from gradchord.coordinator.domain.records import ACTIVE_STATUSES
from gradchord.coordinator.postgres.job_queue import JobQueue
from gradchord.coordinator.postgres.queries import JobQueries

IMPORT_TIMEOUT_SECONDS = 10


def submit_job(options: JobOptions, *, wait: bool, as_json: bool) -> int:
    """Return the exit status."""
    job = options.create_job()
    with open_database(Settings.load()) as database:
        (job_queue := JobQueue(database)).submit(job)
        queries, deadline = JobQueries(database), time.monotonic() + IMPORT_TIMEOUT_SECONDS
        # Most errors occur at once, while the coordinator builds the model and opens the dataset.
        while (view := queries.get_job(job.id)).status in ACTIVE_STATUSES and database.has_leader(
            is_service=True
        ):
            if not wait and (view.imported or time.monotonic() > deadline):
                break
            time.sleep(0.5 if wait else 0.05)
        if view.status == "FAILED" and not view.imported:
            job_queue.set_status(job.id, "CANCELLED", view.note)  # so that `resume` does not select it
            message, _, details = view.note.partition("\n")
            raise UserError(message, details)
        if view.status in ACTIVE_STATUSES and not database.has_leader(is_service=True):
            print_status("`gradchord up` is not running. The job starts when it is.")
    verb = "go to" if view.status in ACTIVE_STATUSES else "are in"
    print_job_status(view, as_json, f"Its results {verb} {escape_line(view.output)}")
    return int(view.status == "FAILED" or (wait and view.status != "COMPLETED"))
