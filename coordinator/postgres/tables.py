"""The database's tables. A change here needs a migration; a test compares the two."""

from datetime import datetime

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Date,
    DateTime,
    Delete,
    Float,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    func,
    select,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

metadata = MetaData()


def sanitize_text(value: str) -> str:
    """Postgres rejects NUL characters and unpaired surrogates."""
    return value.replace("\0", "").encode(errors="replace").decode()


def build_retention_delete(table: Table, retained_count: int, *filters: ColumnElement[bool]) -> Delete:
    last_deleted_id = (
        select(table.c.id).where(*filters).order_by(table.c.id.desc()).offset(retained_count).limit(1)
    )
    return table.delete().where(*filters, table.c.id <= last_deleted_id.correlate(None).scalar_subquery())


def _create_timestamp_column(name: str) -> Column[datetime]:
    return Column(name, DateTime(timezone=True), nullable=False, server_default=func.now())


sweeps = Table(
    "sweeps",
    metadata,
    Column("id", Text, primary_key=True),
    Column("spec", JSONB, nullable=False),
    Column("folder", Text, nullable=False),  # the base directory of the spec's relative paths
    Column("output", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("goal", JSONB),  # min or max, and a metric: the spec's, or else the recipe's
    Column("code", JSONB, nullable=False),  # its recipes and scripts as they were submitted, by their paths
    _create_timestamp_column("created_at"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("spec", JSONB, nullable=False),
    Column("dataset", Text, nullable=False),  # the dataset's fingerprint; empty until it is imported
    Column("output", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("coordinator", Text, nullable=False),  # the owner, which alone may commit
    Column("iteration", Integer, nullable=False),
    Column("priority", Integer, nullable=False, server_default="0"),
    Column("wanted", Text),  # the requested status, PAUSED or CANCELLED, until the job reaches it
    Column("note", Text, nullable=False, server_default=""),  # the reason for the status
    Column("sweep_id", ForeignKey("sweeps.id", ondelete="CASCADE"), index=True),
    Column("trial", JSONB),  # the trial's number and parameter values
    Column("progress", JSONB),
    _create_timestamp_column("created_at"),
)

job_events = Table(
    "job_events",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("status", Text, nullable=False),
    Column("reason", Text, nullable=False),
    _create_timestamp_column("at"),
)

iterations = Table(
    "iterations",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("iteration", Integer, primary_key=True),
    Column("seen", JSONB, nullable=False),
    Column("steps", BigInteger, nullable=False),
    Column("train_seconds", Float, nullable=False),
    Column("bytes_up", BigInteger, nullable=False),
    Column("bytes_down", BigInteger, nullable=False),
    Column("workers", Integer, nullable=False),
    Column("tuning", JSONB, nullable=False),
    Column("metrics", JSONB, nullable=False),
    Column("timing", JSONB, nullable=False),
    Column("delta_codec", Text),  # set for an overlapped iteration
    Column("evaluated", Boolean, nullable=False, server_default="false"),
    Index("ix_iterations_evaluated", "job_id", "iteration", postgresql_where=text("evaluated")),
    _create_timestamp_column("committed_at"),
)

work_units = Table(
    "work_units",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("iteration", Integer, nullable=False),
    Column("position", Integer, nullable=False),  # the aggregation order
    Column("queue", Text, nullable=False),
    Column("spans", JSONB, nullable=False),
    Column("member", ForeignKey("members.handle")),  # the assignee, who gets the credit
    Column("worker", Text),  # this and the following columns are set at commit
    Column("result", JSONB),
    Column("weight", Float),  # below 1 if the update was clipped
    Column("samples", BigInteger),
    Column("compute_seconds", Float),
    Column("counted_at", DateTime(timezone=True)),
    Column("day", Date),  # in the coordinator's time zone
    Column("forfeited", Boolean, nullable=False, server_default="false"),
    Index(
        "ix_work_units_member", "member", "job_id", "iteration", postgresql_where=text("member IS NOT NULL")
    ),
    Index("ix_work_units_job_iteration", "job_id", "iteration"),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("queues", JSONB, nullable=False),
    Column("host", Text, nullable=False),
    Column("device", Text, nullable=False),
    Column("gpus", Integer, nullable=False),
    Column("cores", Integer, nullable=False),
    Column("memory_bytes", BigInteger, nullable=False),
    _create_timestamp_column("joined_at"),
)

logs = Table(
    "logs",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("job_id", Text),  # NULL for the cluster log
    Column("source", Text, nullable=False),
    Column("level", Text, nullable=False),
    Column("message", Text, nullable=False),
    _create_timestamp_column("at"),
    Index("ix_logs_job", "job_id", "id"),
)

members = Table(
    "members",
    metadata,
    Column("handle", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("student_id", Text, nullable=False),
    Column("email", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),  # the hash of the member's secret
    Column("own", Boolean, nullable=False),
    Column("status", Text, nullable=False, server_default="active"),
    Column("reason", Text, nullable=False, server_default=""),
    Column("strikes", Integer, nullable=False, server_default="0"),
    _create_timestamp_column("invited_at"),
)

findings = Table(
    "findings",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("member", ForeignKey("members.handle"), nullable=False, index=True),
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("iteration", Integer, nullable=False),
    Column("kind", Text, nullable=False),
    Column("reason", Text, nullable=False),
    _create_timestamp_column("at"),
)

join_requests = Table(
    "applicants",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("nonce", Text, nullable=False),
    Column("code", Text),  # set once the requester has presented its secret
    _create_timestamp_column("asked_at"),
)

gateway_config = Table(
    "gate",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # there is one row
    Column("certificate", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("host", Text, nullable=False),
    Column("port", Integer, nullable=False),
    Column("lan", Boolean, nullable=False),
    Column("shared_login", Boolean, nullable=False),
)
