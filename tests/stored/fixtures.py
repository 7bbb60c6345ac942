"""Loading the stored fixtures. Each `vN` contains `database.sql`, `bucket/` and `expected.json`."""

import copy
import hashlib
import json
import os
import secrets
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file, save_file
from sqlalchemy import make_url

from gradchord.coordinator.iteration.commit import TrainingState
from gradchord.coordinator.results.model_file import read_metadata
from gradchord.coordinator.servers.binaries import install_binaries

FIXTURES_DIRECTORY = Path(__file__).parent
FORMAT_FIXTURES = sorted(path for path in FIXTURES_DIRECTORY.glob("v*") if path.is_dir())
RELEASE_FIXTURES = sorted(FIXTURES_DIRECTORY.glob("release-*"))
COORDINATOR_FLAGS = "--local-workers=0", "--no-flower"


def run_postgres_client(local_cluster, program, *arguments):
    url = make_url(local_cluster.settings.get_database_url())
    connection_flags = (
        f"--host={url.host}",
        f"--port={url.port}",
        f"--username={url.username}",
        f"-d{url.database}",
    )
    command = [install_binaries(print) / program, *connection_flags, *arguments]
    return subprocess.check_output(command, env={"PGPASSWORD": url.password}, text=True)


def digest_tensors(*tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def record_weights(state, path):
    path.write_text(digest_tensors(state.model.get_model_weights()[0], state.model.replica.parameters))


def kill_after_commit(iteration, path):
    """After the commit of `iteration`, write the weights' digest to `path` and send SIGKILL."""
    commit = TrainingState.commit_iteration

    def commit_and_kill(state, *arguments, **options):
        commit(state, *arguments, **options)
        state.checkpoints.wait()
        if state.last_commit.iteration == iteration:
            record_weights(state, path)
            os.kill(os.getpid(), signal.SIGKILL)

    TrainingState.commit_iteration = commit_and_kill


def record_restored_weights(path):
    restore = TrainingState.restore_weights

    def restore_and_record(state):
        restore(state)
        record_weights(state, path)

    TrainingState.restore_weights = restore_and_record


@contextmanager
def restore_fixture(shared_cluster, fixture_directory):
    """Yield a LocalCluster with a new database and the shared workers, and the expected values."""
    expected = json.loads((fixture_directory / "expected.json").read_text())
    database_name = f"stored_{secrets.token_hex(4)}"
    run_postgres_client(shared_cluster, "psql", f"--command=CREATE DATABASE {database_name}")
    url = f"{shared_cluster.settings.get_database_url().rpartition('/')[0]}/{database_name}"
    local_cluster = copy.copy(shared_cluster)
    local_cluster.settings = shared_cluster.settings.model_copy(update={"database_url": url})
    local_cluster.server_variables = shared_cluster.server_variables | {"GRADCHORD_DATABASE_URL": url}
    run_postgres_client(
        local_cluster, "psql", "--set=ON_ERROR_STOP=1", "-1", f"--file={fixture_directory / 'database.sql'}"
    )
    bucket = fixture_directory / "bucket"
    objects = {path.relative_to(bucket).as_posix(): path for path in bucket.rglob("*") if path.is_file()}
    for key, path in objects.items():
        local_cluster.store.put(key, path.read_bytes())
    try:
        yield local_cluster, expected
    finally:
        local_cluster.kill_runs()
        local_cluster.store.delete_objects(
            [*objects, *local_cluster.store.list_keys(f"jobs/{expected['interrupted']}/")]
        )


def write_newer_model(output_directory):
    """Copy the stored model file, with a format version that no release has."""
    source = FORMAT_FIXTURES[-1] / "model.safetensors"
    metadata = read_metadata(source) | {"gradchord_format": "999"}
    save_file(load_file(source), output_directory / "model.safetensors", metadata)
