"""The schema, commits, the leader's lease and TLS defaults, on a real PostgreSQL server."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import make_url, text

from gradchord.config.errors import ServiceUnavailableError
from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.records import CompletedUnit, DispatchedUnit, IterationRecord, Job
from gradchord.coordinator.postgres.commit_log import CommitLog, OwnershipLostError
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.tables import metadata
from gradchord.coordinator.postgres.tls import get_tls_defaults
from gradchord.models.recipe import Tuning
from gradchord.tasks.messages import UpdateResult
from gradchord.tasks.transfer import describe_blob


@pytest.fixture
def database(local_cluster):
    with closing(Database(local_cluster.settings.get_database_url())) as database:
        database.migrate_schema()
        yield database


def test_migrations_match_table_definitions(database):
    with database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_iteration_commits_once_and_only_for_latest_claim(database):
    job, former_leader, leader = (
        Job("job", JobSpec(), "data", Path()),
        CommitLog(database),
        CommitLog(database),
    )
    unit = DispatchedUnit("unit", 0, "cpu", [(0, 8)])
    timing = {"download_seconds": 0, "compute_seconds": 1, "upload_seconds": 0}
    result = UpdateResult(
        samples=8, steps=1, losses={}, codec="int4", update=describe_blob(b""), bytes_down=0, **timing
    )
    completed_units = [CompletedUnit(unit, "worker", result)]
    record = IterationRecord(iteration=1, seen=[(0, 8)], tuning=Tuning(8, 0.1))
    former_leader.claim_job(job, "test setup")
    # The completed unit has no dispatch row, as after a crash between sending and recording it.
    former_leader.record_dispatch(job, 1, [replace(unit, id="never completed")])
    leader.claim_job(job, "test setup")

    with pytest.raises(OwnershipLostError):
        former_leader.commit_iteration(job, record, completed_units)
    assert leader.get_committed_units(job, 1) == []
    leader.commit_iteration(job, record, completed_units)
    for out_of_sequence_record in record, replace(record, iteration=3):
        with pytest.raises(OwnershipLostError):
            leader.commit_iteration(job, out_of_sequence_record, completed_units)
    assert list(leader.iter_iterations(job)) == [record]
    assert leader.get_committed_units(job, 1) == completed_units
    leader.set_status(job, "CANCELLED", "test teardown")


def test_idle_transactions_time_out(database):
    with database.transaction() as connection:
        assert connection.scalar(text("SHOW idle_in_transaction_session_timeout")) == "7s"


def test_remote_host_requires_tls_unless_url_disables_it(local_cluster, monkeypatch):
    monkeypatch.delenv("PGSSLMODE", raising=False)
    # 127.1 is the same loopback address, in a notation that gradchord treats as remote.
    remote_url = local_cluster.settings.get_database_url().replace("127.0.0.1", "127.1")
    with (
        closing(Database(remote_url)) as database,
        pytest.raises(ServiceUnavailableError, match=r"SSL.*sslmode=disable"),
    ):
        database.migrate_schema()
    with closing(Database(f"{remote_url}?sslmode=disable")) as database:
        database.migrate_schema()


def test_tls_defaults_depend_on_host():
    def get_defaults(location):
        return get_tls_defaults(make_url(f"postgresql://me@{location}"))

    for local_location in "localhost/db", "[::1]/db", "/db?host=/run/postgresql":
        assert get_defaults(local_location) == {}
    assert get_defaults("db.example.org/db?sslrootcert=ca.pem") == {"sslmode": "verify-full"}
    assert get_defaults("/db?host=localhost,db.example.org")["sslmode"] == "verify-full"


def test_leader_reacquires_lease_from_own_stale_connection(local_cluster):
    database_url = local_cluster.settings.get_database_url()
    with closing(Database(database_url)) as leader, closing(Database(database_url)) as standby:
        assert leader.acquire_lease()
        stale_connection, leader._lease = leader._lease, None  # Postgres still considers it open
        assert not standby.acquire_lease()
        assert leader.acquire_lease()
        stale_connection.invalidate()
        stale_connection.close()
