"""Running an embedded server for each service that the settings do not configure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradchord.config.errors import GradchordError
from gradchord.config.settings import Settings
from gradchord.coordinator.servers import garage, postgres, redis
from gradchord.coordinator.servers.binaries import GARAGE, POSTGRESQL
from gradchord.coordinator.servers.ports import assign_free_ports
from gradchord.coordinator.servers.supervisor import ProcessSupervisor, supervise_home
from gradchord.coordinator.servers.versions import select_binaries


@contextmanager
def run_embedded_servers(
    settings: Settings, notify: Callable[[str], None], *, only_database: bool = False
) -> Iterator[ProcessSupervisor]:
    """Start the servers and wait until they are ready. Stop all child processes on exit."""
    with supervise_home(settings.home, is_short_lived=only_database) as supervisor:
        start_servers(settings, supervisor, notify, only_database=only_database)
        yield supervisor


def start_servers(
    settings: Settings,
    supervisor: ProcessSupervisor,
    notify: Callable[[str], None],
    *,
    only_database: bool = False,
) -> None:
    try:
        _start_and_wait(settings, supervisor, notify, only_database)
    except OSError as error:
        raise GradchordError(f"Cannot start the embedded servers: {error}") from error


def _start_and_wait(
    settings: Settings, supervisor: ProcessSupervisor, notify: Callable[[str], None], only_database: bool
) -> None:
    home = settings.home
    needs_redis = not settings.broker_url and not only_database
    needs_postgres = not settings.database_url
    needs_garage = settings.embeds_s3 and not only_database
    required_ports = {
        "redis_port": needs_redis,
        "postgres_port": needs_postgres,
        "s3_port": needs_garage,
        "garage_rpc_port": needs_garage,
    }
    config = assign_free_ports(
        home,
        [
            "flower_port",
            "web_port",
            "throttle_port",
            *(port for port, is_required in required_ports.items() if is_required),
        ],
    )
    if not (needs_redis or needs_postgres or needs_garage):
        return
    directories = {GARAGE: home / "garage"} if needs_garage else {}
    if needs_postgres:
        directories[POSTGRESQL] = home / "postgres"
    bin_directory = select_binaries(notify, directories)

    # Start all servers before waiting for any, so that they initialize concurrently.
    if needs_redis:
        redis.start(supervisor, bin_directory, home / "redis", config)
    if needs_garage:
        garage.start(supervisor, bin_directory, directories[GARAGE], config)
    if needs_postgres:
        postgres.start(supervisor, bin_directory, directories[POSTGRESQL], config)

    if needs_redis:
        redis.wait_until_ready(supervisor, config)
    if needs_garage:
        garage.wait_and_configure(supervisor, bin_directory, directories[GARAGE], config)
    if needs_postgres:
        postgres.wait_until_ready(supervisor, config)
