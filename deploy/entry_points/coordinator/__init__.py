"""The entry point of `python -m coordinator`."""
