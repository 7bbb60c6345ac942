"""Starting, supervising and stopping the embedded Redis, PostgreSQL and Garage."""

import os
import platform
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import boto3
import psutil
import psycopg2
import pytest
import redis
from botocore.exceptions import ClientError

from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.errors import GradchordError, UserError
from gradchord.config.settings import Settings
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.servers import account, binaries, garage
from gradchord.coordinator.servers.embedded import run_embedded_servers
from gradchord.coordinator.servers.pid_file import PidFile, ProcessInfo
from gradchord.coordinator.servers.supervisor import MAX_LOG_BYTES, supervise_home
from tests.acceptance.process_control import has_exited
from tests.support.processes import wait_until

# These are configured, but never contacted.
EXTERNAL_SERVER_SETTINGS = {
    "broker_url": f"redis://{HOST}:1",
    "database_url": f"postgresql://{HOST}:1",
    "s3_bucket": "external",
}
SERVER_NAMES = {"redis", "postgres", "garage"}
SLEEP_COMMAND = [sys.executable, "-c", "import time; time.sleep(600)"]
SUPERVISOR_SCRIPT = f"""
import sys
from gradchord.config.settings import Settings
from gradchord.coordinator.servers.embedded import run_embedded_servers

with run_embedded_servers(Settings(home=sys.argv[1]), print) as supervisor:
    supervisor.start("worker", {SLEEP_COMMAND})
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Most tests share a home, because a first start is slow. It begins with an interrupted `initdb`."""
    home = tmp_path_factory.mktemp("servers") / ("Zoë's long name " * 8).strip()
    (home / "postgres" / "draft").mkdir(parents=True)
    (home / "postgres" / "draft" / "PG_VERSION").touch()
    (home / "postgres").chmod(0o700)
    settings = Settings(home=home)
    with run_embedded_servers(settings, print):
        execute_sql(settings.get_database_url(), "CREATE TABLE markers (marker text)")
    return settings


@pytest.fixture(autouse=True)
def no_leaked_processes():
    initial_children = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= initial_children


def build_settings(home, *unset_names):
    """Only the servers whose settings are in `unset_names` are embedded."""
    values = {name: value for name, value in EXTERNAL_SERVER_SETTINGS.items() if name not in unset_names}
    return Settings(home=home, **values)


def execute_sql(url, statement, *parameters):
    with closing(psycopg2.connect(url)) as connection, connection, connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []


def open_s3_client(s3_config):
    client = boto3.client(
        "s3",
        endpoint_url=s3_config.endpoint_url,
        region_name=s3_config.region,
        aws_access_key_id=s3_config.access_key_id,
        aws_secret_access_key=s3_config.secret_access_key,
    )
    return closing(client)


def store_marker(settings, marker):
    execute_sql(settings.get_database_url(), "INSERT INTO markers VALUES (%s)", marker)
    with open_s3_client(settings.get_s3_config()) as client:
        client.put_object(Bucket="gradchord", Key=marker, Body=marker.encode() * 10_000)
    ObjectStore(settings).flush()


def assert_marker_stored(settings, marker):
    assert (marker,) in execute_sql(settings.get_database_url(), "SELECT marker FROM markers")
    with open_s3_client(settings.get_s3_config()) as client:
        assert client.get_object(Bucket="gradchord", Key=marker)["Body"].read() == marker.encode() * 10_000
    with redis.Redis.from_url(settings.get_broker_url()) as redis_client:
        assert redis_client.ping()


def find_running_processes(home):
    pid_file = PidFile.load(home)
    assert pid_file
    return {name: process for name, entry in pid_file.entries.items() if (process := entry.find_process())}


def is_postgres_ready(url):
    try:
        return bool(execute_sql(url, "SELECT 1"))
    except psycopg2.OperationalError:
        return False


def test_data_survives_restart(settings):
    with run_embedded_servers(settings, print):
        store_marker(settings, "déjà 見た")
        assert execute_sql(settings.get_database_url(), "SHOW server_encoding") == [("UTF8",)]
        assert settings.get_s3_config().index_path.exists()
        servers = find_running_processes(settings.home)
    assert servers.keys() == SERVER_NAMES
    assert all(map(has_exited, servers.values()))
    initial_config = EmbeddedServerConfig.load(settings.home)
    with run_embedded_servers(settings, print):
        assert_marker_stored(settings, "déjà 見た")
    assert EmbeddedServerConfig.load(settings.home) == initial_config


def test_servers_bind_loopback_and_protect_secrets(settings):
    with run_embedded_servers(settings, print):
        config, servers = (
            EmbeddedServerConfig.load(settings.home),
            find_running_processes(settings.home).values(),
        )
        connections = [connection for server in servers for connection in server.net_connections()]
        listening_addresses = {
            connection.laddr for connection in connections if connection.status == "LISTEN"
        }
        ports = config.redis_port, config.postgres_port, config.s3_port, config.garage_rpc_port
        assert listening_addresses == {(HOST, port) for port in ports}
        assert execute_sql(settings.get_database_url(), "SHOW unix_socket_directories") == [("",)]

        with pytest.raises(psycopg2.OperationalError, match="password authentication failed"):
            execute_sql(settings.get_database_url().replace(config.postgres_password, "wrong"), "SELECT 1")
        for password in None, "wrong":
            redis_client = redis.Redis.from_url(f"redis://{HOST}:{config.redis_port}", password=password)
            with redis_client, pytest.raises(redis.AuthenticationError):
                redis_client.ping()
        with (
            open_s3_client(replace(settings.get_s3_config(), secret_access_key="wrong")) as client,
            pytest.raises(ClientError, match="AccessDenied"),
        ):
            client.list_objects_v2(Bucket="gradchord")

        command_lines = [str(server.cmdline()) for server in servers]
        logs = [path.read_text() for path in (settings.home / "logs").iterdir()]
    for name in "redis_password", "postgres_password", "s3_secret", "garage_rpc_secret":
        assert getattr(config, name) not in "".join(command_lines + logs)
    for name in *SERVER_NAMES, "postgres/data", "logs", "redis/redis.conf", "garage/garage.toml":
        assert (settings.home / name).stat().st_mode & 0o077 == 0


def test_occupied_ports_are_replaced(settings):
    with run_embedded_servers(settings, print):
        store_marker(settings, "new ports")
    old_config = EmbeddedServerConfig.load(settings.home).model_dump()
    port_fields = {name for name in old_config if name.endswith("_port")}
    with ExitStack() as stack:
        for name in port_fields:
            stack.enter_context(socket.create_server((HOST, old_config[name])))
        with run_embedded_servers(settings, print):
            assert_marker_stored(settings, "new ports")
    new_config = EmbeddedServerConfig.load(settings.home).model_dump()
    changed_fields = {name for name in old_config if old_config[name] != new_config[name]}
    assert changed_fields == port_fields | {"redis_password"}


def test_home_is_locked_until_supervisor_is_killed(settings):
    command = [sys.executable, "-c", SUPERVISOR_SCRIPT, str(settings.home)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as supervisor:
        assert supervisor.stdout.readline() == b"ready\n"
        with (
            pytest.raises(UserError, match=rf"\(pid {supervisor.pid}\)"),
            run_embedded_servers(settings, print),
        ):
            pass
        store_marker(settings, "orphaned")
        orphans = find_running_processes(settings.home)
        supervisor.kill()
    assert orphans.keys() == SERVER_NAMES | {"worker"}
    assert not any(map(has_exited, orphans.values()))
    initial_config = EmbeddedServerConfig.load(settings.home)
    with run_embedded_servers(settings, print):
        assert all(map(has_exited, orphans.values()))
        assert_marker_stored(settings, "orphaned")
    assert EmbeddedServerConfig.load(settings.home) == initial_config


def test_reused_pid_neither_blocks_start_nor_is_killed(settings):
    with subprocess.Popen(SLEEP_COMMAND) as unrelated_process:
        try:
            stale_entry = ProcessInfo(pid=unrelated_process.pid, birth="before the reboot")
            PidFile(entries={"worker": stale_entry}).save(settings.home)
            (settings.home / "postgres" / "data" / "postmaster.pid").write_text(f"{unrelated_process.pid}\n")
            with run_embedded_servers(settings, print):
                assert unrelated_process.poll() is None
        finally:
            unrelated_process.kill()


def test_killed_servers_are_restarted(settings):
    with run_embedded_servers(settings, print) as supervisor:
        store_marker(settings, "restarted")
        assert supervisor.restart_exited() == {}
        for server in find_running_processes(settings.home).values():
            server.kill()
        restarted_names = set()

        def has_recovered():
            restarted_names.update(supervisor.restart_exited())
            return restarted_names == SERVER_NAMES and is_postgres_ready(settings.get_database_url())

        wait_until(has_recovered)
        assert_marker_stored(settings, "restarted")


def test_repeated_exits_delay_restart(tmp_path, monkeypatch):
    with supervise_home(tmp_path) as supervisor, monkeypatch.context() as patch:
        now = time.monotonic()
        patch.setattr(time, "monotonic", lambda: now)  # pytest-timeout now bounds wait_until
        supervisor.start("worker", [sys.executable, "-c", ""])
        wait_until(supervisor.restart_exited)
        wait_until(lambda: all(map(has_exited, find_running_processes(tmp_path).values())))
        assert supervisor.restart_exited() == {}
        now += 2
        wait_until(supervisor.restart_exited)


def test_interrupt_kills_process_tree_that_ignores_sigterm(tmp_path):
    script = (
        "import os, signal, subprocess, time; signal.signal(signal.SIGTERM, signal.SIG_IGN);"
        f"subprocess.Popen({SLEEP_COMMAND}); print(os.environ['MESSAGE'], flush=True); time.sleep(600)"
    )
    with pytest.raises(KeyboardInterrupt), supervise_home(tmp_path) as supervisor:
        log_path = supervisor.get_log_path("worker")
        log_path.parent.mkdir()
        log_path.write_bytes(bytes(MAX_LOG_BYTES + 1))
        supervisor.start("worker", [sys.executable, "-c", script], env={"MESSAGE": "ready"}, grace=0.1)
        wait_until(lambda: log_path.read_text() == "ready\n")
        worker = find_running_processes(tmp_path)["worker"]
        process_tree = [worker, *worker.children()]
        raise KeyboardInterrupt
    assert len(process_tree) == 2
    assert all(map(has_exited, process_tree))


def test_only_unconfigured_servers_start(tmp_path):
    with run_embedded_servers(build_settings(tmp_path, "broker_url"), print):
        assert find_running_processes(tmp_path).keys() == {"redis"}


def test_windows_requires_external_servers(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with run_embedded_servers(build_settings(tmp_path), pytest.fail):
        assert find_running_processes(tmp_path) == {}
    with pytest.raises(UserError, match="WSL2"), run_embedded_servers(Settings(home=tmp_path), pytest.fail):
        pass


@pytest.mark.parametrize("interrupted_endpoint", ["ApplyClusterLayout", "CreateBucket", "AllowBucketKey"])
def test_interrupted_garage_setup_resumes(tmp_path, monkeypatch, interrupted_endpoint):
    settings, call_admin_api = build_settings(tmp_path, "s3_bucket"), garage.call_admin_api

    def call_or_interrupt(binary_directory, data_directory, endpoint, request):
        if endpoint == interrupted_endpoint:
            raise KeyboardInterrupt
        return call_admin_api(binary_directory, data_directory, endpoint, request)

    with monkeypatch.context() as patch:
        patch.setattr(garage, "call_admin_api", call_or_interrupt)
        with pytest.raises(KeyboardInterrupt), run_embedded_servers(settings, print):
            pass
    with run_embedded_servers(settings, print), open_s3_client(settings.get_s3_config()) as client:
        client.put_object(Bucket="gradchord", Key="key", Body=b"value")
        assert client.get_object(Bucket="gradchord", Key="key")["Body"].read() == b"value"


def test_failed_start_quotes_log_and_stops_other_servers(tmp_path):
    (tmp_path / "postgres" / "data").mkdir(mode=0o700, parents=True)
    with (
        pytest.raises(GradchordError, match=r"(?s)postgres stopped while starting.*postgresql\.conf"),
        run_embedded_servers(build_settings(tmp_path, "broker_url", "database_url"), print),
    ):
        pass


def test_download_failure_suggests_external_servers(tmp_path, monkeypatch):
    async def raise_dns_error(*args, **kwargs):
        raise RuntimeError("dns error")

    monkeypatch.setattr("rattler.solve", raise_dns_error)
    monkeypatch.setattr(binaries, "user_cache_path", lambda *args, **kwargs: tmp_path)
    with pytest.raises(GradchordError, match=r"(?s)dns error.*GRADCHORD_BROKER_URL"):
        binaries.install_binaries(print)


def test_copied_home_starts(settings, tmp_path):
    """A copy that root makes is owned by root, and not by the account that runs PostgreSQL."""
    with run_embedded_servers(settings, print):
        store_marker(settings, "copied")
    copy_settings = Settings(home=shutil.copytree(settings.home, tmp_path / "copy"))
    with run_embedded_servers(copy_settings, print):
        assert_marker_stored(copy_settings, "copied")


def test_missing_version_files_are_written(settings):
    with run_embedded_servers(settings, print):
        store_marker(settings, "unversioned")
    garage_path, postgres_path = settings.home / "garage/version", settings.home / "postgres/version"
    garage_path.unlink()
    postgres_path.unlink()
    with run_embedded_servers(settings, print):
        assert_marker_stored(settings, "unversioned")
        [(postgres_version,)] = execute_sql(settings.get_database_url(), "SHOW server_version")
        garage_prefix = Path(find_running_processes(settings.home)["garage"].exe()).parents[1]
    assert postgres_path.read_text().strip() == postgres_version
    assert garage_path.read_text().strip() == binaries.read_installed_versions(garage_prefix)["garage"]


@pytest.mark.parametrize("server", ["garage", "postgres"])
def test_data_of_newer_version_prevents_start(settings, tmp_path, server):
    home = shutil.copytree(settings.home, tmp_path / "copy", ignore=lambda *_: ["logs"])
    (home / server / "version").write_text("99.0")
    with (
        pytest.raises(UserError, match=r"99\.0.*Upgrade gradchord"),
        run_embedded_servers(Settings(home=home), print),
    ):
        pass
    assert not (home / "logs").exists()


def test_root_without_user_switching_is_pointed_to_database_url(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="GRADCHORD_DATABASE_URL"):
        account.find_postgres_account(tmp_path)
