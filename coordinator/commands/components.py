"""Connecting to the three servers, and constructing the objects that all jobs share."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from tenacity import retry, retry_if_exception_type, wait_fixed

from gradchord.config.errors import ServiceUnavailableError, UserError
from gradchord.config.settings import Settings
from gradchord.coordinator.broker.connection import BrokerConnection
from gradchord.coordinator.broker.dispatcher import Dispatcher
from gradchord.coordinator.broker.heartbeats import HeartbeatSubscriber
from gradchord.coordinator.bucket.garbage_collection import GarbageCollector
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.jobs.preparation import JobImporter
from gradchord.coordinator.postgres.commit_log import CommitLog
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.job_queue import JobQueue
from gradchord.coordinator.postgres.log_store import LogStore
from gradchord.coordinator.postgres.members import MemberRepository
from gradchord.coordinator.postgres.queries import JobQueries
from gradchord.coordinator.postgres.sweeps import SweepRepository
from gradchord.coordinator.service.runner_factory import RunnerFactory
from gradchord.coordinator.verification.spot_check import SpotCheckExecutor
from gradchord.coordinator.workers.heartbeat_consumer import HeartbeatConsumer
from gradchord.coordinator.workers.log_receiver import LogReceiver

LEASE_POLL_SECONDS = 0.25
STANDBY_RECONNECT_SECONDS = 2
"""Long enough for the leader to reconnect first after an outage."""

log = logging.getLogger("gradchord")


@dataclass(frozen=True)
class Components:
    """For commands only. Objects in the lower layers receive just the collaborators that they use."""

    database: Database
    job_queue: JobQueue
    log_store: LogStore
    subscriber: HeartbeatSubscriber
    importer: JobImporter
    factory: RunnerFactory
    inherited_job_id: str | None
    """The previous leader's last job, if this coordinator was its standby."""


@contextmanager
def connect_components(settings: Settings, *, is_service: bool = False) -> Iterator[Components]:
    """Check each server, wait to be the database's only coordinator, and migrate it."""
    with ExitStack() as stack:
        connection = stack.enter_context(closing(BrokerConnection(settings.get_broker_url())))
        with _attribute_outage_to("GRADCHORD_BROKER_URL"):
            connection.check_connection()
        with _attribute_outage_to("the GRADCHORD_S3_* variables"):
            (store := ObjectStore(settings)).check_connection()
        database = stack.enter_context(closing(Database(settings.get_database_url(), is_service=is_service)))
        with _attribute_outage_to("GRADCHORD_DATABASE_URL"):
            is_leader = database.acquire_lease()
        inherited_job_id = None
        if not is_leader:
            log.info("Another coordinator is using this database. Standing by until it stops.")
            inherited_job_id = _wait_for_lease(database)
        database.migrate_schema()

        commit_log, job_queue, log_store = CommitLog(database), JobQueue(database), LogStore(database)
        dispatcher = Dispatcher(connection)
        subscriber = stack.enter_context(closing(HeartbeatSubscriber(connection, dispatcher.rate_limiter)))
        heartbeats = HeartbeatConsumer(subscriber, dispatcher, commit_log, LogReceiver(log_store))
        spot_checks = stack.enter_context(
            closing(SpotCheckExecutor(settings.home / "cache", settings.cache_gb * 1e9))
        )
        garbage_collector = GarbageCollector(store, job_queue.filter_ended_jobs)
        importer = JobImporter(settings, store, garbage_collector, SweepRepository(database))
        factory = RunnerFactory(
            settings.home, commit_log, MemberRepository(database), store, dispatcher, heartbeats, spot_checks
        )
        yield Components(database, job_queue, log_store, subscriber, importer, factory, inherited_job_id)


@contextmanager
def _attribute_outage_to(setting: str) -> Iterator[None]:
    """At startup, an unavailable server usually means a wrong setting, so fail instead of waiting."""
    try:
        yield
    except ServiceUnavailableError as error:
        raise UserError(f"{error}. Check {setting}.") from None


@retry(retry=retry_if_exception_type(ServiceUnavailableError), wait=wait_fixed(STANDBY_RECONNECT_SECONDS))
def _wait_for_lease(database: Database) -> str | None:
    """Return the id of the job that the previous leader ran last."""
    while True:
        time.sleep(LEASE_POLL_SECONDS)
        if database.acquire_lease():
            return JobQueries(database).find_last_active_job_id()
