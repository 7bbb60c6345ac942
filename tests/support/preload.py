"""The fork server's imports. `gradchord.tasks.celery` is excluded, because it reads the settings."""

import importlib
import os

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # a worker sets this before it imports torch
for name in (
    "torch._dynamo",
    "alembic.command",
    "matplotlib.figure",
    "celery.bin.celery",
    "gradchord.coordinator.cli",
    "gradchord.coordinator.commands.run",
    "gradchord.coordinator.commands.up",
    "gradchord.tasks.worker.startup",
    "tests.support.faults",
):
    importlib.import_module(name)
