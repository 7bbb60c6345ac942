"""`up`: a long-running service that runs whatever is submitted."""

from collections.abc import Callable

from gradchord.config.job import ResourceSpec
from gradchord.config.settings import Settings
from gradchord.coordinator.commands.display import open_display
from gradchord.coordinator.commands.startup import Service, start_service
from gradchord.coordinator.jobs.runner import StopRequest
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.coordinator.postgres.sweeps import SweepRepository
from gradchord.coordinator.servers.local_processes import start_workers, supervise_children
from gradchord.coordinator.service.job_launcher import JobScope
from gradchord.coordinator.service.monitor import MONITOR_SECONDS
from gradchord.coordinator.sweeps.controller import SweepController


def run_service(gateway_config: GatewayConfig | None, *, local_workers: int | None, flower: bool) -> None:
    settings = Settings.load()
    with (
        open_display(),
        supervise_children(settings) as processes,
        start_service(settings, processes, gateway_config, flower=flower, is_service=True) as service,
    ):
        start_workers(processes, settings, ResourceSpec(), local_workers)
        process_queue(service, ready_message="Ready. `gradchord submit JOB` queues a job, and Ctrl-C stops.")


def process_queue(
    service: Service,
    sweep_id: str | None = None,
    until: Callable[[], bool] = lambda: False,
    ready_message: str | None = None,
) -> None:
    """Run the queue's jobs, or one sweep's, until `until` returns True or a signal arrives."""
    factory, sweeps = service.components.factory, SweepRepository(service.components.database)
    controller = SweepController(sweeps, service.scheduler.registry, factory.store, factory.home, sweep_id)
    service.tasks.start_task(MONITOR_SECONDS, controller.advance_sweeps)
    driver = service.create_driver(
        JobScope(sweep_id=sweep_id, expects_more_jobs=lambda: controller.has_pending_trials)
    )
    on_signal = StopRequest("QUEUED", "the coordinator stopped; `gradchord up` continues")
    driver.run_until(until, on_signal, ready_message=ready_message)
