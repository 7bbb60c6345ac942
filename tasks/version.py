"""The versions that a coordinator and its workers compare."""

VERSION = "0.1.0"
PROTOCOL = 3
"""Increment this whenever a message, a payload format or the sample order changes."""
