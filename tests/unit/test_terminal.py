"""Control characters are escaped, and ordinary text in any script is not."""

import io
import json
import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from gradchord.config.errors import UserError
from gradchord.config.terminal import escape_line, escape_text
from gradchord.coordinator.commands.display import Display, format_progress_line, print_table, render_panel
from gradchord.coordinator.domain.progress import Progress, WorkerProgress
from tests.support.processes import ROOT

NAME = "a\x1b[2J\x9b31m\u202e\r\nFORGED"
ESCAPED_NAME = r"a\u001b[2J\u009b31m\u202e\u000d\nFORGED"


def assert_escaped(output):
    assert not set("\x1b\x9b\u202e\r") & set(output), output
    assert "\nFORGED" not in output


@pytest.mark.parametrize("name", ["قطة", "שלום\u200f", "می\u200cشود", "👩\u200d🔬", "猫\u3000犬", r"C:\new"])
def test_printable_text_is_unchanged(name):
    assert escape_line(name) == name


def test_escaping_is_idempotent():
    assert escape_line(escape_line(NAME)) == escape_line(NAME) == ESCAPED_NAME


def test_escaped_json_is_lossless():
    text = "\\".join(map(chr, range(0x3000)))
    assert json.loads(escape_text(json.dumps(text, ensure_ascii=False))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_json_on_stdout_is_lossless_in_any_encoding(encoding):
    text = NAME + "é猫👩\u200d🔬"
    script = (
        "import json; from gradchord.config.terminal import escape_stdout; escape_stdout(); "
        f"print(json.dumps({text!a}, ensure_ascii=False))"
    )
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    assert_escaped(output.decode(encoding))
    assert json.loads(output.decode(encoding)) == text


def test_user_error_is_one_line_plus_details():
    error = pickle.loads(pickle.dumps(UserError(NAME, "Traceback\n  \x1b")))
    assert str(error) == f"{ESCAPED_NAME}\nTraceback\n  \\u001b"


def test_panel_progress_line_and_table_are_escaped(capsys):
    worker = WorkerProgress(name=NAME, queue="cpu", device=NAME, samples_per_second=1, doing=NAME)
    fields = {"name": NAME, "note": NAME, "warning": NAME, "metrics": {NAME: 1.0}, "workers": [worker]}
    progress = Progress(id="1", status="RUNNING", epochs=1, **fields)
    Console(width=400, force_terminal=False).print(render_panel(progress))
    print(format_progress_line(progress))
    print_table([NAME], [[NAME]])
    assert_escaped(output := capsys.readouterr().out)
    assert output.count("FORGED") == 11


def test_log_record_is_escaped_without_mutation():
    display = Display(Console(file=(output := io.StringIO()), force_terminal=False, markup=False))
    exception = ValueError, ValueError("\x1b[2J"), None
    record = logging.LogRecord("gradchord", logging.INFO, "", 0, "%s in %s", (NAME, Path(NAME)), exception)
    display.handle(record)
    assert_escaped(output.getvalue())
    assert f"in {ESCAPED_NAME}\nValueError" in output.getvalue()
    assert record.getMessage() == f"{NAME} in {NAME}"
