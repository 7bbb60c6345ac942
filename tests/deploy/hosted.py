"""Servers that gradchord did not start: older releases of Redis and PostgreSQL, and MinIO, all with TLS."""

import os
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import boto3
import urllib3

from gradchord.config.embedded_servers import find_free_port
from gradchord.coordinator.servers.account import find_postgres_account
from gradchord.coordinator.servers.ports import is_listening
from tests.deploy.tools import find_tool
from tests.support.processes import ManagedProcess, wait_until


def create_certificates(directory):
    """A test CA, and its certificate for 127.0.0.1 under the names that MinIO looks for."""
    new = [
        find_tool("openssl"),
        "req",
        "-x509",
        "-nodes",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
    ]
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout private.key -out public.crt -CA ca.crt -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run([*new, *arguments.split()], cwd=directory, check=True, capture_output=True)


@contextmanager
def run_postgres(programs, user, password, init_flags, server_flags, files=()):
    """Create a superuser and a database of the same name, like the Docker image's entry point."""
    with TemporaryDirectory(prefix="postgres-") as temporary:
        directory = Path(temporary)
        account = find_postgres_account(directory)
        as_user = ["/usr/bin/env", *account.launcher]
        (directory / "password").write_text(password)
        init = [programs / "initdb", "data", "--no-sync", f"--username={user}", "--pwfile=password"]
        account.take_ownership(directory)
        ManagedProcess([*as_user, *init, *init_flags], directory, {}).wait()
        for file in files:
            copy = shutil.copy(file, directory / "data")
            os.chown(copy, directory.stat().st_uid, -1)
        server = [*as_user, programs / "postgres", "-D", "data"]
        create = f"CREATE DATABASE {user}".encode()
        subprocess.run(
            [*server[:-2], "--single", "-F", *server[-2:], "postgres"],
            input=create,
            cwd=directory,
            check=True,
            capture_output=True,
        )
        program = ManagedProcess([*server, "--unix_socket_directories=", *server_flags], directory, {})
        try:
            program.wait_for_output("ready to accept connections")
            yield
        finally:
            program.send_signal(signal.SIGQUIT)  # it frees its shared memory and exits immediately
            program.process.wait()


@contextmanager
def run_hosted_servers():
    """Yield the environment variables of a coordinator that uses them."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="hosted-")))
        create_certificates(directory)
        authority, password = str(directory / "ca.crt"), secrets.token_hex(16)
        redis_port, postgres_port, s3_port = find_free_port(), find_free_port(), find_free_port()

        flags = f"--bind 127.0.0.1 --port 0 --tls-port {redis_port} --requirepass {password} "
        flags += "--tls-cert-file public.crt --tls-key-file private.key --tls-auth-clients no"
        stack.callback(ManagedProcess([find_tool("redis-server"), *flags.split()], directory, {}).kill)

        flags = f"server objects --address 127.0.0.1:{s3_port} --certs-dir ."
        env = {"MINIO_ROOT_USER": "gradchord", "MINIO_ROOT_PASSWORD": password, "HOME": str(directory)}
        env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        stack.callback(ManagedProcess([find_tool("minio"), *flags.split()], directory, env).kill)

        programs = find_tool("postgres").parent
        flags = f"--listen_addresses=127.0.0.1 --port={postgres_port} "
        flags += "--ssl=on --ssl_cert_file=public.crt --ssl_key_file=private.key"
        files = directory / "public.crt", directory / "private.key"
        stack.enter_context(
            run_postgres(programs, "gradchord", password, ["--auth=scram-sha-256"], flags.split(), files)
        )

        endpoint = f"https://127.0.0.1:{s3_port}"
        wait_until(lambda: is_listening(redis_port) and is_listening(s3_port))
        with urllib3.PoolManager(ca_certs=authority) as http:
            wait_until(lambda: http.request("GET", f"{endpoint}/minio/health/cluster").status == 200)
        session = boto3.Session("gradchord", password, region_name="us-east-1")
        with closing(session.client("s3", endpoint_url=endpoint, verify=authority)) as s3:
            s3.create_bucket(Bucket="training")

        yield {
            "GRADCHORD_BROKER_URL": f"rediss://:{password}@127.0.0.1:{redis_port}/0",
            "GRADCHORD_DATABASE_URL": f"postgresql://gradchord:{password}@127.0.0.1:{postgres_port}/gradchord"
            f"?sslmode=verify-full&sslrootcert={authority}",
            "GRADCHORD_S3_BUCKET": "training",
            "GRADCHORD_S3_ENDPOINT_URL": endpoint,
            "GRADCHORD_S3_ACCESS_KEY_ID": "gradchord",
            "GRADCHORD_S3_SECRET_ACCESS_KEY": password,
            "SSL_CERT_FILE": authority,
            "AWS_CA_BUNDLE": authority,
        }
