"""A sweep's output directory: its ranking and the best trial's model."""

import logging
from pathlib import Path

from gradchord.config.errors import CorruptObjectError
from gradchord.config.files import format_csv, write_atomically
from gradchord.coordinator.bucket.checkpoints import get_model_key
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.postgres.queries import JobView
from gradchord.coordinator.postgres.sweeps import Sweep
from gradchord.coordinator.results.output_directory import MODEL_FILE, OutputDirectory, find_conflict

log = logging.getLogger("gradchord")


def save_ranking(
    sweep: Sweep, ranking: list[JobView], output_directory: OutputDirectory, store: ObjectStore
) -> None:
    rows = [_build_ranking_row(job) for job in ranking]
    columns = list({column: None for row in rows for column in row})
    table = format_csv(columns, (map(row.get, columns) for row in rows))
    write_atomically(output_directory.claim() / "ranking.csv", table)
    best = sweep.find_best(ranking)
    if best and not best.spec.get("script"):
        _copy_model(best, output_directory, store)
    output_directory.write_summary({"goal": sweep.goal, "best": best and best.id, "trials": rows})


def _copy_model(trial: JobView, output_directory: OutputDirectory, store: ObjectStore) -> None:
    """From the trial's directory if the trial still owns it, or else from the bucket."""
    model_path = Path(trial.output, MODEL_FILE)
    if model_path.exists() and not find_conflict(model_path.parent, trial.id):
        content = model_path.read_bytes()
        write_atomically(output_directory.claim() / MODEL_FILE, content)
        return
    try:
        store.get_file(get_model_key(trial.id), output_directory.claim() / MODEL_FILE)
    except CorruptObjectError:
        log.warning(
            "The model of the best trial, job %s, is neither in %s nor in the bucket.", trial.id, trial.output
        )


def _build_ranking_row(job: JobView) -> dict[str, object]:
    assert job.trial
    identity = {"trial": job.trial.number, "job_id": job.id, "status": job.outcome}
    return identity | job.trial.values | job.metrics | identity
