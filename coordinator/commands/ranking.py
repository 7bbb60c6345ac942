"""A sweep's ranked table, as `sweep` and `status` show it."""

import json

from gradchord.config.terminal import escape_line, escape_message
from gradchord.coordinator.commands.display import print_table
from gradchord.coordinator.postgres.queries import JobView
from gradchord.coordinator.postgres.sweeps import Sweep
from gradchord.coordinator.results.output_directory import MODEL_FILE


def show_ranking(sweep: Sweep, ranking: list[JobView], *, as_json: bool) -> None:
    best = sweep.find_best(ranking)
    if as_json:
        trials = [job.model_dump(mode="json") for job in ranking]
        print(
            json.dumps(sweep.model_dump(mode="json") | {"best": best and best.id, "trials": trials}, indent=2)
        )
        return
    parameter_paths = list({path: None for job in ranking if job.trial for path in job.trial.values})
    headers = "trial", "job", *parameter_paths, sweep.goal[1] if sweep.goal else "", "status"
    print_table(headers, (_format_row(sweep, job, parameter_paths) for job in ranking))
    failures = {job.note: job for job in reversed(ranking) if job.status == "FAILED"}
    for note, job in list(failures.items())[:3]:
        print(escape_message(f"Job {job.id} failed: {note}"))
    state = "unfinished" if sweep.status == "RUNNING" else sweep.status.lower()
    lines = [f"Sweep {sweep.id} ({sweep.spec.name}) is {state}. Its results are in {sweep.output}"]
    metric_names = sorted({name for job in ranking for name in job.metrics})
    if best and sweep.status == "COMPLETED":
        model = sweep.output / MODEL_FILE
        lines.append(f"The best model is {model}" if model.exists() else f"The best trial is {best.output}")
    elif metric_names and sweep.status == "COMPLETED":
        lines.append(
            f"No completed trial has the metric {sweep.goal and sweep.goal[1]}. "
            f"There are: {', '.join(metric_names)}"
        )
    print(*map(escape_line, lines), sep="\n")


def _format_row(sweep: Sweep, job: JobView, parameter_paths: list[str]) -> list[object]:
    assert job.trial
    cells = (
        job.trial.number,
        job.id,
        *map(job.trial.values.get, parameter_paths),
        sweep.get_score(job),
        job.outcome,
    )
    return [f"{cell:.4g}" if isinstance(cell, float) else "" if cell is None else cell for cell in cells]
