"""`run`: a service for one job, which shows the job's progress and stops when it ends."""

import logging
import time
from contextlib import suppress

from gradchord.config.errors import ServiceUnavailableError
from gradchord.config.settings import Settings
from gradchord.coordinator.commands.display import Display, open_display
from gradchord.coordinator.commands.job_options import JobOptions
from gradchord.coordinator.domain.progress import Progress, format_metrics
from gradchord.coordinator.domain.records import Job, Status
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.coordinator.servers.local_processes import start_workers, supervise_children
lazy from gradchord.coordinator.commands.startup import Service, start_service
lazy from gradchord.coordinator.jobs.preparation import validate_job
lazy from gradchord.coordinator.jobs.runner import StopRequest
lazy from gradchord.coordinator.postgres.log_store import current_job
lazy from gradchord.coordinator.postgres.queries import JobQueries
lazy from gradchord.coordinator.results.publishing.destinations import check_installed
lazy from gradchord.coordinator.service.job_launcher import JobScope

DISPLAY_SECONDS = 0.5

log = logging.getLogger("gradchord")


def run_job(
    options: JobOptions,
    gateway_config: GatewayConfig | None,
    *,
    resume: bool,
    local_workers: int | None,
    flower: bool,
) -> Status:
    settings = Settings.load()
    job, validated = None if resume else options.create_job(), None
    with open_display() as display, supervise_children(settings) as processes:
        if job:
            start_workers(
                processes, settings, job.spec.resources, local_workers
            )  # they take longest to start
            validated = validate_job(job, settings)  # so that an error shows before any server starts
        with start_service(settings, processes, gateway_config, flower=flower) as service:
            components, inherited_id = service.components, service.components.inherited_job_id
            unfinished = components.job_queue.find_unfinished_job(inherited_id)
            if resume and inherited_id and not unfinished:
                log.info("Job %s has ended, so there is nothing to take over.", inherited_id)
                return "COMPLETED"
            if job is None or (inherited_id and unfinished and unfinished.spec == job.spec):
                job, validated = options.apply_to_job(unfinished), None
            if resume:
                start_workers(processes, settings, job.spec.resources, local_workers)
            log.info("  Results:      %s", job.output)
            current_job.set(job.id)
            log.info("%s job %s (%s).", "Starting" if validated else "Resuming", job.id, job.spec.name)
            resume_reason = "a standby took over" if inherited_id else "it was resumed"
            reason = "it was submitted" if validated else resume_reason
            if job.dataset:
                check_installed(job.spec.publish)
            else:
                job = components.importer.store_job(validated or validate_job(job, settings))
                del validated  # frees its model
            components.factory.commit_log.claim_job(job, reason)
            progress = _run_with_display(job, service, display)
            _log_outcome(job, progress, JobQueries(components.database))
            return progress.status


def _run_with_display(job: Job, service: Service, display: Display) -> Progress:
    driver = service.create_driver(JobScope(job_id=job.id))
    last_progress, next_display_at = Progress(id=job.id, name=job.spec.name, status="QUEUED", epochs=1), 0.0

    def update_display() -> None:
        nonlocal last_progress, next_display_at
        if (runner := service.scheduler.runners.get(job.id)) and time.monotonic() > next_display_at:
            last_progress, next_display_at = (
                service.monitor.get_progress(runner),
                time.monotonic() + DISPLAY_SECONDS,
            )
            with suppress(OSError):  # the terminal may have closed
                display.show_progress(last_progress)

    pause = StopRequest("PAUSED", "it was interrupted; `gradchord run --resume` continues")
    outcome = driver.launcher.launch_job(job)
    try:
        driver.run_until(outcome.done, pause, update_display)
    finally:
        display.hide_progress()
    if not outcome.done() or isinstance(outcome.exception(), KeyboardInterrupt):  # it was aborted
        return last_progress.model_copy(update={"status": "PAUSED", "note": service.monitor.store_outage})
    return outcome.result()


def _log_outcome(job: Job, progress: Progress, queries: JobQueries) -> None:
    if progress.status == "COMPLETED":
        iterations = f" after {progress.iteration} iterations" if progress.iteration else ""
        log.info(
            "Completed%s: %s.",
            iterations,
            ", ".join(format_metrics(progress.metrics)) or "it gave no metrics",
        )
    else:
        log.info("%s at iteration %d: %s.", progress.status.capitalize(), progress.iteration, progress.note)
    if progress.warning:
        log.warning("%s", progress.warning)
    output_directory = str(job.output)
    with suppress(ServiceUnavailableError):  # the job may have had to move
        output_directory = queries.get_job(job.id).output
    log.info("The results are in %s", output_directory)
