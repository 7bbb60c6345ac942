"""The one build setting that pyproject.toml cannot express: a file only for a self-updating Raspberry Pi."""

import os

from setuptools import setup

# A Pi's update.py imports gradchord, so it must be replaced along with it. Every version of update.py builds
# its wheel with UPDATE_FROM set, and lives in the root of the environment, where pip puts these data files.
setup(data_files=[("", ["deploy/pi/update.py"])] if os.environ.get("UPDATE_FROM") else [])
