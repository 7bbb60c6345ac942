"""Markdown tables and a plot of quality against time."""

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.comparison.baselines.registry import BASELINES
from benchmarks.comparison.results import GRADCHORD, Result, Results
from benchmarks.comparison.scenarios import SCENARIOS

TITLES = {GRADCHORD: GRADCHORD, **{name: baseline.title for name, baseline in BASELINES.items()}}
PLOTTED_LINKS = ("lan", "home", "thin", "mixed")


class Cell(NamedTuple):
    """The median of one system's seeds."""

    seconds: float
    reached: bool
    """If False, `seconds` is a lower bound."""
    trials: list[Result]
    """Fastest first."""

    def __str__(self) -> str:
        return f"{'' if self.reached else '>'}{self.seconds:.1f} s ({len(self.trials)})"


def format_tables(results: Results) -> str:
    parts = []
    for name, target in _list_workloads(results):
        trials = results.find_results(workload=name, target=target)
        if target is None:
            parts.append(f"### {name}: samples per second, and the fraction of unconnected workers' speed")
            parts.append(_format_table(_iter_throughput_rows(trials)))
        else:
            parts.append(f"### {name}: median time to {target:g} (and the number of seeds)")
            parts += [
                _format_table(_iter_time_rows(trials)),
                _format_table(_iter_hyperparameter_rows(trials)),
            ]
    return "\n\n".join(parts) + "\n"


def save_plot(results: Results, path: Path) -> None:
    """A row for each workload and a column for each link, with the curve of each system's median seed."""
    workloads = [(name, target) for name, target in _list_workloads(results) if target is not None]
    links = [name for name in PLOTTED_LINKS if results.find_results(scenario=name)]
    if not workloads or not links:
        return
    figure = Figure((max(7, 3.2 * len(links)), 2.8 * len(workloads) + 0.5), layout="constrained")
    rows = figure.subplots(len(workloads), len(links), sharex="row", sharey="row", squeeze=False)
    lines = {}
    for row, (name, target) in zip(rows, workloads, strict=True):
        trials = results.find_results(workload=name, target=target)
        for axes, link in zip(row, links, strict=True):
            for index, system in enumerate(TITLES):
                if (cell := _build_cell(trials, system, link)) and (
                    curve := cell.trials[len(cell.trials) // 2].curve
                ):
                    seconds, _, quality = zip(*curve, strict=True)
                    width = 2.5 if system == GRADCHORD else 1.2
                    (lines[TITLES[system]],) = axes.plot(
                        seconds, quality, ".-", c=f"C{index}", lw=width, ms=4
                    )
            axes.axhline(target, color="grey", linestyle=":")
            axes.set(title=f"{name}, {link}", xlabel="seconds")
        row[0].set_xlim(left=0)
        if target <= 1:
            row[0].set(ylabel="accuracy", ylim=(target - 0.15, target + 0.02))
        else:
            row[0].set(ylabel="bits per byte" if name.startswith("gpt") else "Fréchet distance", yscale="log")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(links) + 2, frameon=False)
    figure.savefig(path, dpi=110)


def _iter_time_rows(trials: list[Result]) -> Iterator[list[str]]:
    links = _list_links(trials)
    yield ["System", *links]
    for system in _list_systems(trials):
        yield [TITLES[system], *(str(_build_cell(trials, system, link) or "") for link in links)]
    yield ["**Best baseline's time over gradchord's**", *(_format_speedup(trials, link) for link in links)]


def _format_speedup(trials: list[Result], link: str) -> str:
    gradchord_cell = _build_cell(trials, GRADCHORD, link)
    baseline_cells = {system: cell for system in BASELINES if (cell := _build_cell(trials, system, link))}
    if not gradchord_cell or all(BASELINES[system].is_link_independent for system in baseline_cells):
        return ""
    reached_cells = [cell for cell in baseline_cells.values() if cell.reached]
    best = min(reached_cells, default=None, key=lambda cell: cell.seconds)
    bounds = [c for c in baseline_cells.values() if not c.reached and c.trials[0].outcome != "ended"]
    bound = min(bounds, default=None, key=lambda cell: cell.seconds)
    if bound and (not best or bound.seconds < best.seconds):
        best = bound
    if not best or not (gradchord_cell.reached or best.reached):
        return ""
    sign = "<" if not gradchord_cell.reached else "" if best.reached else ">"
    return f"**{sign}{best.seconds / gradchord_cell.seconds:.2f}x**"


def _iter_hyperparameter_rows(trials: list[Result]) -> Iterator[list[str]]:
    links = _list_links(trials)
    yield ["Tuned to", *links]
    for system in _list_systems(trials):
        if system != GRADCHORD:
            cells = (_build_cell(trials, system, link) for link in links)
            yield [TITLES[system], *(str(cell.trials[0].hyperparameters) if cell else "" for cell in cells)]


def _iter_throughput_rows(trials: list[Result]) -> Iterator[list[str]]:
    links = _list_links(trials)
    unconnected_speeds = [
        trial.samples_per_second / sum(SCENARIOS["lan"].worker_cores)
        for trial in _select_trials(trials, "apart", "lan")
    ]

    def format_speed(system: str, link: str) -> str:
        if not (matches := _select_trials(trials, system, link)):
            return ""
        rate = statistics.median(trial.samples_per_second for trial in matches)
        efficiency = (
            f" ({rate / (statistics.median(unconnected_speeds) * sum(SCENARIOS[link].worker_cores)):.0%})"
            if any(unconnected_speeds)
            else ""
        )
        return f"{rate:.1f}{efficiency}" if rate else f"no step in {matches[0].seconds:.0f} s"

    yield ["System", *links]
    for system in _list_systems(trials):
        yield [TITLES[system], *(format_speed(system, link) for link in links)]


def _build_cell(trials: list[Result], system: str, link: str) -> Cell | None:
    matches = _select_trials(
        trials, system, "lan" if system != GRADCHORD and BASELINES[system].is_link_independent else link
    )
    matches.sort(key=lambda trial: (not trial.reached, trial.seconds))
    if not matches:
        return None
    middle = matches[(len(matches) - 1) // 2 : len(matches) // 2 + 1]
    return Cell(statistics.mean(trial.seconds for trial in middle), middle[-1].reached, matches)


def _select_trials(trials: list[Result], system: str, link: str) -> list[Result]:
    return [
        trial
        for trial in trials
        if (trial.system, trial.scenario) == (system, link) and trial.outcome != "failed"
    ]


def _list_workloads(results: Results) -> list[tuple[str, float | None]]:
    return list(dict.fromkeys((result.workload, result.target) for result in results.find_results()))


def _list_links(trials: list[Result]) -> list[str]:
    return [name for name in SCENARIOS if any(trial.scenario == name for trial in trials)]


def _list_systems(trials: list[Result]) -> list[str]:
    return [name for name in TITLES if any(trial.system == name for trial in trials)]


def _format_table(rows: Iterable[list[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
