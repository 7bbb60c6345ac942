"""Errors that are reported to the user as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from gradchord.config.terminal import escape_line, escape_text

INTERRUPTED_EXIT_STATUS = 130
"""The exit status after Ctrl-C."""


class GradchordError(Exception):
    """The base of all expected errors. The message states the cause."""

    exit_status = 1


class UserError(GradchordError, ValueError):
    """An invalid job, setting or dataset.

    `message` quotes names from the user's files, so it is escaped to one line. A traceback goes in `details`.
    """

    exit_status = 2

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message, details)

    def __str__(self) -> str:
        message, details = self.args
        return escape_line(message) + (f"\n{escape_text(details)}" if details else "")


class NotFoundError(UserError):
    """The requested job, sweep or member does not exist."""


class ConflictError(UserError):
    """The operation is not allowed in the current state."""


class ServiceUnavailableError(GradchordError):
    """A server did not respond, or rejected the request."""


class CorruptObjectError(GradchordError):
    """A stored object is missing or fails its integrity check."""


class DivergedError(GradchordError):
    def __init__(self) -> None:
        super().__init__("training diverged to NaN or infinity; try a lower hyperparameters.lr")


def suggest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid name, or lists all of them."""
    names = list(valid_names)
    if matches := get_close_matches(unknown_name.lower(), names, n=1):
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to set."
