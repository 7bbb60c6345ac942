"""Escaping the control characters in names and messages, which a terminal would otherwise execute.

Escapes use JSON syntax, so a JSON document keeps its value when it passes through `escape_text`.
"""

import codecs
import copy
import json
import logging
import re
import sys
from pathlib import PurePath
from typing import Any, TextIO

# C0 except tab and newline, DEL, C1, line and paragraph separators, bidirectional embeddings, overrides and
# isolates, and surrogates. Joiners and direction marks stay, as Persian, Hebrew and emoji need them.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: str) -> str:
    """Escape control characters, except newlines and tabs."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_line(value: object) -> str:
    """Escape control characters, newlines and tabs, for a name or another single-line field."""
    return escape_text(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def escape_message(message: str) -> str:
    """Escape control characters, and indent each continuation line so it cannot spoof another message."""
    return escape_text(message.replace("\r\n", "\n")).replace("\n", "\n  ")


def escape_record(record: logging.LogRecord) -> logging.LogRecord:
    """A filter for a log handler. It returns a copy, so other handlers get the original record."""
    escaped = copy.copy(record)
    if isinstance(record.args, tuple):
        escaped.args = tuple(escape_line(arg) if isinstance(arg, PurePath) else arg for arg in record.args)
    try:
        escaped.msg, escaped.args = escape_message(escaped.getMessage()), ()
    except TypeError, ValueError, KeyError:  # a malformed logging call, which the handler will report
        return record
    if record.exc_info:
        escaped.exc_text = escape_text(logging.Formatter().formatException(record.exc_info))
    return escaped


def escape_root_handlers() -> None:
    """Apply `escape_record` to the root logger's handlers, once logging has been configured."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(escape_record)


class EscapingStream:
    """A text stream that applies `escape_text` to everything written to it."""

    def __init__(self, stream: TextIO) -> None:
        self.unescaped_stream = stream

    def write(self, text: str) -> int:
        self.unescaped_stream.write(escape_text(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped_stream, name)


def escape_stdout() -> None:
    """Escape control characters in `sys.stdout`, and any character that its encoding lacks."""
    codecs.register_error("json_escape", _escape_unencodable)
    sys.stdout.reconfigure(errors="json_escape")  # type: ignore[union-attr]
    sys.stdout = EscapingStream(sys.stdout)


def get_unescaped_stdout() -> TextIO:
    """For a renderer that writes escape sequences of its own, and must escape its content itself."""
    return sys.stdout.unescaped_stream if isinstance(sys.stdout, EscapingStream) else sys.stdout


def _escape_unencodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end
