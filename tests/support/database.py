"""SQL queries on a test cluster's database."""

from contextlib import closing

from sqlalchemy import text

from gradchord.coordinator.postgres.database import Database


def query_database(settings, query, parameters):
    """Return the rows, or None for a statement that has no result set."""
    with closing(Database(settings.get_database_url())) as database, database.transaction() as connection:
        result = connection.execute(text(query), parameters)
        return result.all() if result.returns_rows else None


def read_committed_positions(cluster, job_id):
    """The position of each committed sample in the concatenation of all epochs, sorted."""
    query = "SELECT spans, samples FROM work_units WHERE job_id = :id AND worker IS NOT NULL"
    return sorted(
        position
        for spans, sample_count in query_database(cluster.settings, query, {"id": job_id})
        for position in [index for span in spans for index in range(*span)][:sample_count]
    )
