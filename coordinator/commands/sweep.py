"""`sweep`: run a sweep on the running coordinator, or else on a temporary one."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from gradchord.config.errors import (
    INTERRUPTED_EXIT_STATUS,
    GradchordError,
    ServiceUnavailableError,
    UserError,
)
from gradchord.config.settings import Settings
from gradchord.config.sweep import SweepSpec, load_sweep
from gradchord.coordinator.commands.database import print_status
from gradchord.coordinator.commands.display import open_display
from gradchord.coordinator.commands.ranking import show_ranking
from gradchord.coordinator.domain.records import ACTIVE_STATUSES
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.queries import JobQueries
from gradchord.coordinator.postgres.sweeps import Sweep, SweepRepository
from gradchord.coordinator.sweeps.submission import submit_sweep
lazy from gradchord.coordinator.commands.startup import start_service
lazy from gradchord.coordinator.commands.up import process_queue
lazy from gradchord.coordinator.servers.local_processes import start_workers, supervise_children

STALL_SECONDS = 3


def run_sweep(
    file: Path,
    output: Path | None,
    gateway_config: GatewayConfig | None,
    *,
    local_workers: int | None,
    flower: bool,
    as_json: bool,
) -> int:
    """Return the exit status."""
    spec, base_directory = load_sweep(file)
    settings = Settings.load()
    first_job = spec.build_validation_jobs(base_directory)[0]
    with closing(Database(settings.get_database_url())) as database:
        if _is_service_running(database):
            if gateway_config or local_workers is not None or not flower:
                raise UserError(
                    "A coordinator is up, so the options for workers, ports and Flower cannot be used."
                )
            sweeps = SweepRepository(database)
            sweep = _start_or_resume_sweep(sweeps, spec, base_directory, output)
            print_status(f"The running coordinator executes it. `gradchord cancel {sweep.id}` stops it.")
            has_ended = _create_end_predicate(database, sweep)
            while not has_ended():
                time.sleep(0.5)
                if not _is_service_running(database):
                    raise GradchordError("The coordinator has stopped. The same command continues the sweep.")
            return _report_results(sweeps, sweep, as_json)

    with (
        open_display(to_stderr=as_json),
        supervise_children(settings) as processes,
        start_service(settings, processes, gateway_config, flower=flower) as service,
    ):
        sweeps = SweepRepository(service.components.database)
        start_workers(
            processes,
            settings,
            first_job.resources.model_copy(update={"workers": spec.trial_count}),
            local_workers,
        )
        sweep = _start_or_resume_sweep(sweeps, spec, base_directory, output)
        process_queue(service, sweep.id, until=_create_end_predicate(service.components.database, sweep))
        return _report_results(sweeps, sweep, as_json)


def _is_service_running(database: Database) -> bool:
    with suppress(ServiceUnavailableError):
        return database.has_leader(is_service=True)
    return False


def _start_or_resume_sweep(
    sweeps: SweepRepository, spec: SweepSpec, base_directory: Path, output: Path | None
) -> Sweep:
    """Resume the unfinished sweep with the same spec and directories, or else submit a new one."""
    stored_spec = SweepSpec.parse(spec.model_dump(mode="json"))
    for existing in sweeps.list_sweeps(0, 100, ("RUNNING", "PAUSED")).items:
        has_same_output = existing.output == (output or existing.output).absolute()
        if (existing.spec, existing.folder) == (stored_spec, base_directory) and has_same_output:
            sweeps.request_status(existing, None)
            print_status(
                f"Continuing sweep {existing.id} ({spec.name}). Trials that have ended are not run again."
            )
            return existing
    sweep = submit_sweep(sweeps, spec, base_directory, output)
    print_status(f"Starting sweep {sweep.id} ({spec.name}), of {spec.trial_count} trials.")
    return sweep


def _create_end_predicate(database: Database, sweep: Sweep) -> Callable[[], bool]:
    """Return a predicate for the end of the sweep. It also prints the reason for a stall, once."""
    sweeps, printed_notes, note, note_changed_at = SweepRepository(database), {""}, "", 0.0

    def has_ended() -> bool:
        nonlocal note, note_changed_at
        with suppress(ServiceUnavailableError):
            for job in JobQueries(database).list_jobs(0, 1, ACTIVE_STATUSES, sweep.id).items:
                if job.note != note or not job.imported:
                    note, note_changed_at = job.note, time.monotonic()
                elif note not in printed_notes and time.monotonic() > note_changed_at + STALL_SECONDS:
                    printed_notes.add(note)
                    print_status(f"{job.name}: {note}.")
            status = sweeps.get(sweep.id).status
            return status == "PAUSED" or (status != "RUNNING" and not sweeps.count_trials(sweep).open_count)
        return False

    return has_ended


def _report_results(sweeps: SweepRepository, sweep: Sweep, as_json: bool) -> int:
    sweep = sweeps.get(sweep.id)
    show_ranking(sweep, ranking := sweeps.rank_trials(sweep), as_json=as_json)
    if sweep.status in ("RUNNING", "PAUSED"):
        print_status("The same command continues it.")
    if sweep.status != "COMPLETED":
        return INTERRUPTED_EXIT_STATUS
    return 0 if sweep.find_best(ranking) else 1
