"""The entry point of `celery -A tasks`."""

from gradchord.tasks.celery import app

__all__ = ["app"]
