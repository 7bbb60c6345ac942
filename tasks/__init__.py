"""The Celery app (`celery.py`), messages, codecs and the worker."""
