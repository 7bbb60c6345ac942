"""Postgres: transactions, migrations, and the lease that makes one coordinator the leader."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from psycopg2.extensions import set_wait_callback
from sqlalchemy import Connection, create_engine, event, make_url, text
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError, ProgrammingError
from sqlalchemy.exc import TimeoutError as PoolTimeout
lazy from alembic import command, config, util

from gradchord.config.errors import ServiceUnavailableError, UserError
from gradchord.config.settings import get_host_port
from gradchord.coordinator.postgres.timeouts import wait_for_server
from gradchord.coordinator.postgres.tls import TLS_ERROR_HINT, get_tls_defaults

LEASE_LOCK = int.from_bytes(b"gradchd")
MIGRATION_LOCK = LEASE_LOCK + 1
SERVICE_LOCK = LEASE_LOCK + 2
LEASE_SECONDS = 7
TERMINATE_PREVIOUS_LEASE = f"""SELECT pg_terminate_backend(pid, 2000)
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND classid::bigint << 32 | objid::bigint = {LEASE_LOCK}
    AND application_name = current_setting('application_name')"""
REVISION = "2"
"""The Alembic revision of the newest migration."""
# Without these, a query blocks for many minutes if the server is lost without closing its connections.
TCP_TIMEOUT_OPTIONS = {"tcp_user_timeout": 20_000, "keepalives_idle": 10, "keepalives_interval": 5}


class Database:
    def __init__(self, url: str, *, is_service: bool = False) -> None:
        """With `is_service`, the lease also signals that its holder runs every submitted job."""
        self._lock_ids = [LEASE_LOCK, SERVICE_LOCK] if is_service else [LEASE_LOCK]
        self._address = get_host_port(url)
        self.name = f"gradchord-{secrets.token_hex(8)}"
        set_wait_callback(wait_for_server)
        self._tls_options = get_tls_defaults(parsed_url := make_url(url))
        self._engine = create_engine(
            parsed_url.set(drivername="postgresql+psycopg2"),
            connect_args={**TCP_TIMEOUT_OPTIONS, **self._tls_options, "application_name": self.name},
            executemany_mode="values_plus_batch",
        )
        event.listen(self._engine, "connect", _limit_idle_transactions)
        self._lease: Connection | None = None

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._translate_errors(), self._engine.begin() as connection:
            yield connection

    def migrate_schema(self) -> None:
        with self.transaction() as connection:
            has_version_table = connection.scalar(text("SELECT to_regclass('alembic_version')"))
            revision = (
                connection.scalar(text("SELECT version_num FROM alembic_version"))
                if has_version_table
                else None
            )
        if revision == REVISION:
            return
        alembic_config = config.Config()
        script_directory = Path(__file__).with_name("migrations")
        alembic_config.set_main_option("script_location", str(script_directory).replace("%", "%%"))
        try:
            with self.transaction() as connection:
                # On a slow machine, Alembic may idle for longer than the timeout between statements.
                connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
                connection.execute(text(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"))
                alembic_config.attributes["connection"] = connection
                command.upgrade(alembic_config, "head")
        except util.CommandError:
            raise UserError(
                f"The database at {self._address} was set up by a newer gradchord, or by another program: "
                f"its revision is {revision}, and this version supports up to {REVISION}. "
                "Upgrade gradchord, or use a separate database."
            ) from None
        except ProgrammingError as error:
            raise UserError(
                f"Cannot create tables in the database at {self._address}: {_extract_cause(error)}"
            ) from None

    def acquire_lease(self) -> bool:
        """Acquire or renew the lease. Postgres releases it if its holder disconnects or stops renewing."""
        try:
            with self._translate_errors():
                if self._lease:
                    self._lease.execute(text("SELECT 1"))
                    return True
                self._lease = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
                self._lease.execute(text(f"SET idle_session_timeout = '{LEASE_SECONDS}s'"))
                # After a lost connection, Postgres may still hold this coordinator's previous lease.
                self._lease.execute(text(TERMINATE_PREVIOUS_LEASE))
                if all(
                    self._lease.scalar(text(f"SELECT pg_try_advisory_lock({lock_id})"))
                    for lock_id in self._lock_ids
                ):
                    return True
        except ServiceUnavailableError:
            self._release_lease()
            raise
        self._release_lease()
        return False

    def has_leader(self, *, is_service: bool = False) -> bool:
        """Whether any coordinator holds the lease, or with `is_service`, one that runs all jobs."""
        query = f"""SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database
            WHERE datname = current_database() AND locktype = 'advisory' AND granted
            AND classid::bigint << 32 | objid::bigint = {SERVICE_LOCK if is_service else LEASE_LOCK}"""
        with self.transaction() as connection:
            return bool(connection.scalar(text(query)))

    def close(self) -> None:
        self._release_lease()
        self._engine.dispose()

    def _release_lease(self) -> None:
        if lease := self._lease:
            self._lease = None
            lease.invalidate()
            lease.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except PoolTimeout:
            raise ServiceUnavailableError(
                f"cannot use Postgres at {self._address} (timed out waiting for a pooled connection)"
            ) from None
        except DBAPIError as error:
            if error.connection_invalidated or isinstance(error, OperationalError | InterfaceError):
                cause = _extract_cause(error)
                if self._tls_options and ("SSL" in cause or "certificate" in cause):
                    cause += f"; {TLS_ERROR_HINT}"
                raise ServiceUnavailableError(f"cannot use Postgres at {self._address} ({cause})") from None
            raise


def _limit_idle_transactions(connection: Any, _: object) -> None:
    """A coordinator that hangs in a transaction must not keep a job's row locked against the standby."""
    with connection, connection.cursor() as cursor:
        cursor.execute(f"SET idle_in_transaction_session_timeout = '{LEASE_SECONDS}s'")


def _extract_cause(error: DBAPIError) -> str:
    return str(error.orig).strip().partition("\n")[0].rpartition("failed: ")[2]
