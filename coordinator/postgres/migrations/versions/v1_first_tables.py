"""Jobs with their iterations, work units and logs; sweeps; workers; members with their credit."""

from datetime import datetime

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    DateTime,
    Float,
    ForeignKey,
    Integer,
    Text,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

revision = "1"
down_revision = None


def _job_id(primary_key: bool = False) -> Column[str]:
    job = ForeignKey("jobs.id", ondelete="CASCADE")
    return Column("job_id", Text, job, nullable=False, primary_key=primary_key)


def _now(name: str) -> Column[datetime]:
    return Column(name, DateTime(timezone=True), nullable=False, server_default=func.now())


def _texts(*names: str) -> list[Column[str]]:
    return [Column(name, Text, nullable=False) for name in names]


def upgrade() -> None:
    _members()
    _jobs()
    _credit()


def _members() -> None:
    op.create_table(
        "members",
        Column("handle", Text, primary_key=True),
        *_texts("name", "student_id", "email"),
        Column("digest", Text, nullable=False, unique=True),
        Column("own", Boolean, nullable=False),
        Column("status", Text, nullable=False, server_default="active"),
        Column("reason", Text, nullable=False, server_default=""),
        Column("strikes", Integer, nullable=False, server_default="0"),
        _now("invited_at"),
    )
    op.create_table(
        "applicants",
        Column("digest", Text, primary_key=True),
        *_texts("name", "nonce"),
        Column("code", Text),
        _now("asked_at"),
    )
    op.create_table(
        "gate",
        Column("id", Integer, primary_key=True, autoincrement=False),
        *_texts("certificate", "key", "host"),
        Column("port", Integer, nullable=False),
        *(Column(name, Boolean, nullable=False) for name in ("lan", "shared_login")),
    )


def _jobs() -> None:
    op.create_table(
        "sweeps",
        Column("id", Text, primary_key=True),
        Column("spec", JSONB, nullable=False),
        *_texts("folder", "output", "status"),
        Column("goal", JSONB),
        Column("code", JSONB, nullable=False),
        _now("created_at"),
    )
    op.create_table(
        "jobs",
        Column("id", Text, primary_key=True),
        Column("spec", JSONB, nullable=False),
        *_texts("dataset", "output", "status", "coordinator"),
        Column("iteration", Integer, nullable=False),
        Column("priority", Integer, nullable=False, server_default="0"),
        Column("wanted", Text),
        Column("note", Text, nullable=False, server_default=""),
        Column("sweep_id", Text, ForeignKey("sweeps.id", ondelete="CASCADE"), index=True),
        Column("trial", JSONB),
        Column("progress", JSONB),
        _now("created_at"),
    )
    op.create_table(
        "job_events",
        Column("id", BigInteger, primary_key=True),
        _job_id(),
        *_texts("status", "reason"),
        _now("at"),
    )
    op.create_index("ix_job_events_job_id", "job_events", ["job_id"])
    op.create_table(
        "iterations",
        _job_id(primary_key=True),
        Column("iteration", Integer, primary_key=True),
        *(Column(name, BigInteger, nullable=False) for name in ("steps", "bytes_up", "bytes_down")),
        Column("train_seconds", Float, nullable=False),
        Column("workers", Integer, nullable=False),
        *(Column(name, JSONB, nullable=False) for name in ("seen", "tuning", "metrics", "timing")),
        Column("evaluated", Boolean, nullable=False, server_default="false"),
        _now("committed_at"),
    )
    op.create_index(
        "ix_iterations_evaluated", "iterations", ["job_id", "iteration"], postgresql_where=text("evaluated")
    )
    op.create_table(
        "work_units",
        Column("id", Text, primary_key=True),
        _job_id(),
        *(Column(name, Integer, nullable=False) for name in ("iteration", "position")),
        Column("queue", Text, nullable=False),
        Column("spans", JSONB, nullable=False),
        Column("member", Text, ForeignKey("members.handle")),
        Column("worker", Text),
        Column("result", JSONB),
        *(Column(name, Float) for name in ("weight", "compute_seconds")),
        Column("samples", BigInteger),
        Column("counted_at", DateTime(timezone=True)),
        Column("day", Date),
        Column("forfeited", Boolean, nullable=False, server_default="false"),
    )
    op.create_index(
        "ix_work_units_member",
        "work_units",
        ["member", "job_id", "iteration"],
        postgresql_where=text("member IS NOT NULL"),
    )
    op.create_index("ix_work_units_job_iteration", "work_units", ["job_id", "iteration"])
    op.create_table(
        "workers",
        Column("name", Text, primary_key=True),
        Column("queues", JSONB, nullable=False),
        *_texts("host", "device"),
        *(Column(name, Integer, nullable=False) for name in ("gpus", "cores")),
        Column("memory_bytes", BigInteger, nullable=False),
        _now("joined_at"),
    )
    op.create_table(
        "logs",
        Column("id", BigInteger, primary_key=True),
        Column("job_id", Text),
        *_texts("source", "level", "message"),
        _now("at"),
    )
    op.create_index("ix_logs_job", "logs", ["job_id", "id"])


def _credit() -> None:
    op.create_table(
        "findings",
        Column("id", BigInteger, primary_key=True),
        Column("member", Text, ForeignKey("members.handle"), nullable=False, index=True),
        _job_id(),
        Column("iteration", Integer, nullable=False),
        *_texts("kind", "reason"),
        _now("at"),
    )
    op.execute("""
        CREATE VIEW daily_credit AS
        SELECT member AS handle, job_id, day, count(*) AS units, sum(samples)::bigint AS samples,
            sum(compute_seconds) AS compute_seconds, min(counted_at) AS first_at, max(counted_at) AS last_at
        FROM work_units WHERE member IS NOT NULL AND worker IS NOT NULL AND NOT forfeited
        GROUP BY member, job_id, day
    """)
    op.execute("""
        CREATE VIEW leaderboard AS
        SELECT handle, name, student_id, email, status, reason,
            coalesce(units, 0)::bigint AS units, coalesce(samples, 0)::bigint AS samples,
            coalesce(compute_seconds, 0) AS compute_seconds, first_at, last_at, active_days,
            (SELECT count(*) FROM findings WHERE member = handle AND kind = 'rejected')
                + (SELECT count(*) FROM work_units WHERE member = handle AND forfeited) AS rejected_units
        FROM members, LATERAL (
            SELECT sum(units) AS units, sum(samples) AS samples, sum(compute_seconds) AS compute_seconds,
                min(first_at) AS first_at, max(last_at) AS last_at, count(DISTINCT day) AS active_days
            FROM daily_credit WHERE daily_credit.handle = members.handle
        ) AS credit
    """)
    op.execute("""
        CREATE VIEW incidents AS
        SELECT handle, name, job_id, iteration, kind, findings.reason, at
        FROM findings JOIN members ON handle = member WHERE kind <> 'passed'
    """)
