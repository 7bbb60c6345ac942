"""Showing progress: a live panel on a terminal, and plain lines anywhere else."""

import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from gradchord.config.terminal import escape_line, escape_message, escape_record, get_unescaped_stdout
from gradchord.coordinator.domain.progress import Progress, format_metrics

LINE_INTERVAL_SECONDS = 5
NEW_NOTE_INTERVAL_SECONDS = 2
REPEATED_NOTE_INTERVAL_SECONDS = 60
MAX_WORKER_ROWS = 12


def create_console(*, to_stderr: bool = False) -> Console:
    """The console writes control characters unchanged, so callers must escape all text."""
    # Names come from users and workers, so they must not be parsed as markup.
    stream = sys.stderr if to_stderr else get_unescaped_stdout()
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def print_table(
    headers: Sequence[str], rows: Iterable[Iterable[object]], *, align_right: bool = False
) -> None:
    """Print one unwrapped line per row. Rich's table takes a second to render 1,000 rows.

    With `align_right`, all columns except the first are right-aligned.
    """
    lines = [list(map(escape_line, row)) for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        pairs = enumerate(zip(cells, gaps, strict=True))
        print(
            "  ".join(
                gap + cell if align_right and index else cell + gap for index, (cell, gap) in pairs
            ).rstrip()
        )


class Display(logging.Handler):
    """Shows progress, and prints gradchord's log records above the panel."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.addFilter(escape_record)
        self._console = console
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._printed_at = -math.inf
        self._printed_note = ""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        with suppress(OSError):  # the terminal may have closed
            self._console.print(self.format(record), style=style, soft_wrap=True)

    def show_progress(self, progress: Progress) -> None:
        if self._console.is_interactive:
            self._live.start()
            self._live.update(render_panel(progress), refresh=True)
            return
        if not progress.note:
            interval = LINE_INTERVAL_SECONDS
        elif progress.note == self._printed_note:
            interval = REPEATED_NOTE_INTERVAL_SECONDS
        else:
            interval = NEW_NOTE_INTERVAL_SECONDS
        if time.monotonic() > self._printed_at + interval or (self._printed_note and not progress.note):
            self._printed_at, self._printed_note = time.monotonic(), progress.note
            self._console.print(format_progress_line(progress), soft_wrap=True)

    def hide_progress(self) -> None:
        self._live.stop()


@contextmanager
def open_display(*, to_stderr: bool = False) -> Iterator[Display]:
    display, log = Display(create_console(to_stderr=to_stderr)), logging.getLogger("gradchord")
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(display)
    try:
        yield display
    finally:
        display.hide_progress()
        log.removeHandler(display)


def format_progress_line(progress: Progress) -> str:
    parts = [
        *_format_position(progress),
        *format_metrics(progress.metrics),
        *_format_throughput(progress),
        progress.note,
    ]
    return escape_message(" | ".join(filter(None, parts)))


def render_panel(progress: Progress) -> RenderableType:
    rows: list[RenderableType] = [
        Text.assemble(
            (escape_line(progress.name), "bold"), f"  job {progress.id}  ", (progress.status, "cyan")
        ),
        Text("  ".join([*_format_position(progress), *_format_throughput(progress)])),
        Text("  ".join([*format_metrics(progress.metrics), *_format_tuning(progress)])),
    ]
    if progress.status == "RUNNING":
        bar = Table.grid()
        bar.add_row(ProgressBar(progress.epochs, progress.epochs_done, width=60))
        rows.insert(1, bar)
    rows += (
        Text(escape_message(message), "yellow") for message in (progress.warning, progress.note) if message
    )
    if progress.workers:
        table = Table("worker", "queue", "device", "samples/s", "activity", box=None, pad_edge=False)
        for worker in progress.workers[:MAX_WORKER_ROWS]:
            speed = f"{worker.samples_per_second:,.0f}" if worker.samples_per_second else ""
            cells = worker.name, worker.queue, worker.device, speed, worker.doing
            table.add_row(*(Text(escape_line(cell)) for cell in cells))
        if (hidden_count := len(progress.workers) - MAX_WORKER_ROWS) > 0:
            table.add_row(f"and {hidden_count} more")
        rows.append(table)
    return Group(*rows)


def _format_position(progress: Progress) -> list[str]:
    epoch = min(math.floor(progress.epochs_done) + 1, progress.epochs)
    return [f"epoch {epoch}/{progress.epochs}", f"iteration {progress.iteration}"]


def _format_throughput(progress: Progress) -> list[str]:
    parts = [f"{progress.samples_per_second:,.0f} samples/s"] if progress.samples_per_second else []
    if worker_count := len(progress.workers):
        parts.append("1 worker" if worker_count == 1 else f"{worker_count} workers")
    if progress.seconds_left:
        parts.append(f"{timedelta(seconds=round(progress.seconds_left))} left")
    return parts


def _format_tuning(progress: Progress) -> list[str]:
    return [f"lr {progress.lr:.2g}", f"batch {progress.batch_size}"] if progress.lr else []
