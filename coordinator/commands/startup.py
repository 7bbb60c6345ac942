"""Starting and stopping a coordinator, whether it runs one job or any number."""

import gc
import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from gradchord.config.errors import ServiceUnavailableError
from gradchord.config.settings import Settings
from gradchord.config.terminal import escape_root_handlers
from gradchord.coordinator.commands.components import Components, connect_components
from gradchord.coordinator.members.gateway import GatewayController
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.coordinator.postgres.log_store import LogStore
from gradchord.coordinator.servers.embedded import start_servers
from gradchord.coordinator.servers.local_processes import start_flower
from gradchord.coordinator.servers.supervisor import ProcessSupervisor
from gradchord.coordinator.service.driver import JobDriver
from gradchord.coordinator.service.job_launcher import JobLauncher, JobScope
from gradchord.coordinator.service.monitor import MONITOR_SECONDS, HealthMonitor
from gradchord.coordinator.service.periodic_tasks import PeriodicTasks
from gradchord.coordinator.service.scheduler import Scheduler
from gradchord.coordinator.signals import set_stop_handler
from gradchord.coordinator.web.server import serve_web
from gradchord.coordinator.workers.result_relay import EVENT_SECONDS, ResultRelay

log = logging.getLogger("gradchord")


@dataclass(frozen=True)
class Service:
    components: Components
    scheduler: Scheduler
    monitor: HealthMonitor
    tasks: PeriodicTasks

    def create_driver(self, scope: JobScope) -> JobDriver:
        components = self.components
        launcher = JobLauncher(
            scope, components.job_queue, components.importer, components.factory, self.scheduler
        )
        return JobDriver(launcher, self.scheduler, self.monitor)


@contextmanager
def start_service(
    settings: Settings,
    processes: ProcessSupervisor,
    gateway_config: GatewayConfig | None,
    *,
    flower: bool,
    is_service: bool = False,
) -> Iterator[Service]:
    """With `is_service`, other commands see that this coordinator runs whatever is submitted."""
    start_servers(settings, processes, log.info)
    with ExitStack() as stack:
        components = stack.enter_context(connect_components(settings, is_service=is_service))
        factory, database = components.factory, components.database
        logging.basicConfig(filename=settings.home / "coordinator.log", filemode="w", level=logging.WARNING)
        escape_root_handlers()
        stack.enter_context(_store_logs(components.log_store))
        tasks = stack.enter_context(closing(PeriodicTasks()))
        scheduler = Scheduler(factory.heartbeats, factory.dispatcher)
        monitor = HealthMonitor(processes, scheduler, database, factory.commit_log, factory.store)
        for task in monitor.check_health, monitor.probe_store, components.log_store.save:
            tasks.start_task(MONITOR_SECONDS, task)
        factory.dispatcher.start_callback_consumer()
        relay = ResultRelay(settings.get_broker_url(), factory.dispatcher, scheduler.registry)
        tasks.start_task(EVENT_SECONDS, relay.send_flower_events)
        stack.enter_context(serve_web(settings, scheduler.registry, flower=flower))
        if flower:
            log.info("  Flower:       %s", start_flower(processes, settings), extra={"private": True})
        if gateway_config:
            stack.enter_context(_open_gateway(settings, gateway_config, components, processes, tasks))
        else:
            log.info("  Add a worker: %s", _format_worker_command(settings))
            if factory.members.get_all():
                log.warning("Members cannot connect, as the cluster was started without --public or --lan.")
        gc.freeze()  # or a full collection would traverse all of torch, and stall a commit or a request
        stack.callback(gc.unfreeze)
        stack.callback(set_stop_handler, signal.SIG_IGN)  # shutdown takes a second, and must complete
        yield Service(components, scheduler, monitor, tasks)


@contextmanager
def _open_gateway(
    settings: Settings,
    config: GatewayConfig,
    components: Components,
    processes: ProcessSupervisor,
    tasks: PeriodicTasks,
) -> Iterator[None]:
    factory = components.factory
    registry, dispatcher = factory.heartbeats.registry, factory.dispatcher
    factory.spot_checks.start()
    gateway = GatewayController(
        config, settings, components.database, registry, dispatcher.rate_limiter, processes
    )
    with closing(gateway):
        tasks.start_task(MONITOR_SECONDS, gateway.sync_redis_users)
        for task in (
            gateway.refresh_advertisement,
            components.subscriber.charge_subscriptions,
        ):
            tasks.start_task(EVENT_SECONDS, task)
        yield


@contextmanager
def _store_logs(log_store: LogStore) -> Iterator[None]:
    log.addHandler(log_store)
    try:
        yield
    finally:
        log.removeHandler(log_store)
        with suppress(ServiceUnavailableError):
            log_store.save()


def _format_worker_command(settings: Settings) -> str:
    location = (
        "on any machine with the same GRADCHORD_BROKER_URL" if settings.broker_url else "on this machine"
    )
    if not settings.broker_url and "home" in settings.model_fields_set:
        location += ", with the same GRADCHORD_HOME"
    return f"celery -A tasks worker -Q cpu  (or gpu, pi; {location})"
