"""The embedded database."""

import shutil
import signal
import sys
from pathlib import Path

import psycopg2

from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.errors import GradchordError
from gradchord.config.files import sync_path, write_atomically
from gradchord.coordinator.servers.account import Account, find_postgres_account
from gradchord.coordinator.servers.supervisor import ProcessSupervisor

ROLE = "gradchord"

OPTIONS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "shared_buffers": "32MB",
    "max_wal_size": "256MB",
    "dynamic_shared_memory_type": "mmap",  # /dev/shm is tiny in containers, and systemd clears it at logout
    "jit": "off",
    "timezone": "UTC",
    "log_checkpoints": "off",
    "log_min_error_statement": "panic",  # a statement may hold a secret
}


def start(
    supervisor: ProcessSupervisor, bin_directory: Path, directory: Path, server_config: EmbeddedServerConfig
) -> None:
    directory.mkdir(mode=0o700, exist_ok=True)
    account = find_postgres_account(directory)
    data_directory = directory / "data"
    if not data_directory.exists():
        _create_data_directory(
            supervisor, bin_directory, data_directory, account, server_config.postgres_password
        )
    account.take_ownership(data_directory)
    # The home's lock is held, so this file is stale. After a reboot, its pid may belong to another process.
    (data_directory / "postmaster.pid").unlink(missing_ok=True)
    options = [f"--{name}={value}" for name, value in OPTIONS.items()]
    supervisor.start(
        "postgres",
        [
            *account.launcher,
            bin_directory / "postgres",
            "-D",
            data_directory,
            f"--port={server_config.postgres_port}",
            *options,
        ],
        cwd=directory,
        server=True,
        stop_signal=signal.SIGINT,  # fast shutdown: SIGTERM would wait for every client to disconnect
    )


def wait_until_ready(supervisor: ProcessSupervisor, server_config: EmbeddedServerConfig) -> None:
    supervisor.wait_until("postgres", lambda: _accepts_connections(server_config))


def _create_data_directory(
    supervisor: ProcessSupervisor, bin_directory: Path, data_directory: Path, account: Account, password: str
) -> None:
    """Run initdb in a temporary directory and rename it, so that `data_directory` is never incomplete."""
    temporary_directory, password_file = (
        data_directory.with_name("draft"),
        data_directory.with_name("password"),
    )
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(mode=0o700)
    account.take_ownership(temporary_directory)
    write_atomically(password_file, password.encode(), private=True)
    options = [f"--username={ROLE}", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--locale=C"]
    if sys.platform == "linux":
        options.append("--sync-method=syncfs")  # one flush instead of a thousand
    try:
        command = [*account.launcher, str(bin_directory / "initdb"), "-D", temporary_directory.name, *options]
        # Setting TZ skips initdb's search for the system time zone.
        supervisor.start("initdb", command, env={"TZ": "UTC"}, cwd=data_directory.parent, server=True)
        supervisor.wait_for_exit("initdb")
    finally:
        password_file.unlink()
    temporary_directory.rename(data_directory)
    sync_path(data_directory.parent)


def _accepts_connections(server_config: EmbeddedServerConfig) -> bool:
    try:
        psycopg2.connect(
            host=HOST,
            hostaddr=HOST,
            port=server_config.postgres_port,
            user=ROLE,
            password=server_config.postgres_password,
            dbname="postgres",
            sslmode="disable",
            connect_timeout=5,
        ).close()
    except psycopg2.OperationalError as error:
        if "password authentication failed" in str(error):
            raise GradchordError(
                "The embedded database refuses the password in servers.json. "
                "Restore that file in GRADCHORD_HOME, or set another GRADCHORD_HOME."
            ) from None
        return False
    return True
