"""Database access for short commands, whether or not a coordinator is running."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

lazy from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from gradchord.config.errors import ConflictError, ServiceUnavailableError, UserError
from gradchord.config.settings import Settings
from gradchord.config.terminal import escape_message
from gradchord.coordinator.postgres.database import Database
lazy from gradchord.coordinator.servers.embedded import run_embedded_servers

START_TIMEOUT_SECONDS = 60
RETRY_INTERVAL_SECONDS = 0.2


@contextmanager
def open_database(settings: Settings) -> Iterator[Database]:
    """If the embedded database is not running, run it for the duration of the context."""
    with ExitStack() as stack:
        database = Database(settings.get_database_url())
        try:
            _connect_database(database, settings, stack)
        except ServiceUnavailableError as error:
            raise UserError(f"{error}. Check GRADCHORD_DATABASE_URL.") from None
        yield stack.enter_context(closing(database))


def _connect_database(database: Database, settings: Settings, stack: ExitStack) -> None:
    try:
        database.migrate_schema()
        return  # the common case, which avoids importing tenacity
    except ServiceUnavailableError:
        if settings.database_url:
            raise
    for attempt in Retrying(
        retry=retry_if_exception_type(ServiceUnavailableError),
        stop=stop_after_delay(START_TIMEOUT_SECONDS),
        wait=wait_fixed(RETRY_INTERVAL_SECONDS),
        reraise=True,
    ):
        with suppress(ConflictError):  # another process is starting it
            stack.enter_context(run_embedded_servers(settings, print_status, only_database=True))
        with attempt:
            database.migrate_schema()


def print_status(message: str) -> None:
    """Print to stderr, because the command's result on stdout may be piped."""
    print(escape_message(message), file=sys.stderr)
