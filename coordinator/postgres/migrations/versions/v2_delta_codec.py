"""Record the codec of each overlapped iteration's delta, which a replay needs."""

from alembic import op
from sqlalchemy import Column, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("iterations", Column("delta_codec", Text))
