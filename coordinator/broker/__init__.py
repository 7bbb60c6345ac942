"""Redis and Celery: chords and notifications out, heartbeats and task results in."""
