"""Implementations of the commands that `coordinator/cli.py` defines."""
