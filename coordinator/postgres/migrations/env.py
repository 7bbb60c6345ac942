"""Alembic's entry point. It uses the connection that `Database.migrate_schema` provides."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
