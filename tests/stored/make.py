"""`python -m tests.stored.make NAME` writes the fixture `vN` or `release-VERSION`; see docs/formats.md."""

import json
import signal
import socket
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from gradchord import coordinator
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.members import MemberRepository, Person
from tests.stored.fixtures import FIXTURES_DIRECTORY, digest_tensors, kill_after_commit, run_postgres_client
from tests.stored.make_backup import build_release_fixture, write_dataset
from tests.support.cluster import open_temporary_cluster
from tests.support.faults import force_sparse_codecs

MAX_BYTES = 500_000
MEMBER = Person("Ada Lovelace", "1815", "ada@example.org")
LAST_COMMIT = 6
"""The iteration at which the job is killed, some iterations after its newest checkpoint."""
JOB = {
    "model": {"name": "cnn", "width": 4},
    "hyperparameters": {"epochs": 40, "batch_size": 8},
    "distributed": {"overlap": True},
    "checkpointing": {"every_n_steps": 60},
}


def collect_files(local_cluster):
    """Return the fixture's files by relative path."""
    job = JOB | {"dataset": write_dataset(local_cluster.directory / "squares.npz")}
    weights_path = local_cluster.directory / "weights"
    local_cluster.ensure_workers("cpu", "pi")
    finished = local_cluster.run_job(job | {"name": "finished"})
    run = local_cluster.start(
        job | {"name": "interrupted"},
        inject_fault=partial(force_sparse_codecs, partial(kill_after_commit, LAST_COMMIT, weights_path)),
    )
    run.wait(-signal.SIGKILL)
    with closing(Database(local_cluster.settings.get_database_url())) as database:
        # The callback discards the invite's secret.
        MemberRepository(database).invite_people([MEMBER], lambda _: None, own=False, renew=False)
    local_cluster.execute_sql("DELETE FROM logs")  # they contain local port numbers
    expected = {
        "finished": finished.job_id,
        "interrupted": run.job_id,
        "member": MEMBER.name,
        "iteration": LAST_COMMIT,
        "weights": weights_path.read_text(),
        "first_epoch": digest_tensors(run.load_first_epoch(seed=0)[1]),
        "samples": finished.summary["samples_seen"],
        "accuracy": finished.summary["metrics"]["accuracy"],
    }
    return {
        "expected.json": json.dumps(expected, indent=2).encode() + b"\n",
        "database.sql": dump_database(local_cluster).encode(),
        "model.safetensors": (finished.results / "model.safetensors").read_bytes(),
        **{
            f"bucket/{key}": local_cluster.store.get_manifest(key)
            for key in local_cluster.store.list_keys("")
        },
    }


def dump_database(local_cluster):
    local_cluster.execute_sql("UPDATE workers SET host = 'example'")
    text = run_postgres_client(local_cluster, "pg_dump", "--no-owner", "--no-privileges")
    text = text.replace(str(local_cluster.directory), "/stored")
    text = text.replace(f"@{socket.gethostname()}", "@example")
    lines = text.splitlines(keepends=True)
    return "".join(
        line for line in lines if line.strip() and not line.startswith(("--", "\\restrict", "\\unre"))
    )


def build_format_fixture(private_strings):
    """Return the fixture's files by relative path, and `private_strings` plus the cluster's secrets."""
    with open_temporary_cluster() as local_cluster:
        secrets = (
            local_cluster.settings.get_s3_config().secret_access_key,
            local_cluster.settings.get_api_token(),
        )
        return collect_files(local_cluster), (*private_strings, str(local_cluster.directory), *secrets)


def main(name):
    if (output_directory := FIXTURES_DIRECTORY / name).exists():
        sys.exit(
            f"{output_directory} exists. Released fixtures must not change; delete an unreleased one first."
        )
    product_directory = Path(coordinator.__file__).resolve().parents[1]
    print(f"Using the product code in {product_directory}.")
    build_fixture = build_release_fixture if name.startswith("release-") else build_format_fixture
    local_strings = (
        str(product_directory),
        str(FIXTURES_DIRECTORY.parents[1]),
        sys.prefix,
        f"@{socket.gethostname()}",
    )
    files, private_strings = build_fixture(local_strings)
    leaks = [
        path
        for path, content in files.items()
        if any(string.encode() in content for string in private_strings)
    ]
    assert not leaks, f"{leaks} contain a local path, the hostname or a secret"
    size = sum(map(len, files.values()))
    assert size < MAX_BYTES, size
    for path, content in files.items():
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / path).write_bytes(content)
    print(f"Wrote {len(files)} files to {output_directory} ({size / 1000:.0f} kB).")


if __name__ == "__main__":
    main(*sys.argv[1:])
