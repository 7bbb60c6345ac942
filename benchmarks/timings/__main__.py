import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timings import commands, endpoints
from benchmarks.timings.seed_data import SIZES, SeededService
from benchmarks.timings.timer import Timer

SCALES = 1, 10


def measure_all(scale: int) -> dict[str, float]:
    timer = Timer()
    with (
        TemporaryDirectory(prefix="timings-") as directory,
        closing(SeededService(Path(directory), scale)) as service,
    ):
        commands.time_first_commit(service, timer, "first", "with a new database and new images")
        service.start()
        commands.time_sweep(service, timer)
        service.seed_database()
        endpoints.time_all(service, timer)
        commands.time_with_service(service, timer)
        service.stop()
        commands.time_without_service(service, timer)
        commands.time_first_commit(service, timer, "warm", "warm")
    if missing := sorted((commands.list_names() | endpoints.list_names()) - timer.covered):
        sys.exit(f"No timing covers these commands or routes: {', '.join(missing)}")
    return timer.rows


def main() -> None:
    small, large = map(measure_all, SCALES)
    print("| | Small | 10x |\n|---|---:|---:|")
    for name, count in SIZES.items():
        print(f"| *{name}* |", *(f"{count * scale:,} |" for scale in SCALES))
    for row in sorted(small, key=_get_sort_key):
        print(f"| {row} |", *(f"{_format_duration(rows[row])} |" for rows in (small, large)))


def _get_sort_key(row: str) -> tuple[str, list[str]]:
    """Commands sort first, then routes by path."""
    arguments = row.split("`")[1].split()
    return arguments[1].partition("?")[0] if arguments[0].isupper() else "", arguments


def _format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


if __name__ == "__main__":
    main()
