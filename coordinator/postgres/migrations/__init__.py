"""Alembic's migrations, applied whenever a coordinator starts."""
