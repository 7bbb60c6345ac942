"""Creating a sweep, and the jobs of its trials."""

import secrets
from collections.abc import Iterable
from pathlib import Path

from gradchord.config.errors import ConflictError
from gradchord.config.job import JobSpec
from gradchord.config.sweep import SweepSpec, TrialValues, get_code_path
from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.postgres.queries import Trial
from gradchord.coordinator.postgres.sweeps import Sweep, SweepRepository
from gradchord.coordinator.results.output_directory import (
    create_job,
    get_default_directory,
    validate_output_directory,
)
from gradchord.models.code_bundle import CodeBundle


def submit_sweep(
    sweeps: SweepRepository, spec: SweepSpec, base_directory: Path, output: Path | None
) -> Sweep:
    """Store the code with the sweep, so that later edits do not affect its trials."""
    sweep_id, job_specs = secrets.token_hex(4), spec.build_validation_jobs(base_directory)
    code = {
        str(path): CodeBundle.from_entry_file(path) for path in set(map(get_code_path, job_specs)) if path
    }
    output = validate_output_directory(output or get_default_directory(spec.name, sweep_id), sweep_id)
    if any(output.glob("trial-*")):
        raise ConflictError(f"{output} belongs to another sweep. Choose another --output.")
    trial_values = spec.list_trials()  # empty for a search
    trials = _create_trials(output, 1, zip(job_specs, trial_values, strict=bool(trial_values)))
    return sweeps.insert_sweep(sweep_id, spec, base_directory, output, code, trials)


def submit_trials(
    sweeps: SweepRepository, sweep: Sweep, first_number: int, trial_values: list[TrialValues]
) -> None:
    specs = (
        sweep.spec.build_trial(number, values, sweep.folder)
        for number, values in enumerate(trial_values, first_number)
    )
    sweeps.insert_trials(
        sweep, _create_trials(sweep.output, first_number, zip(specs, trial_values, strict=True))
    )


def _create_trials(
    output: Path, first_number: int, trials: Iterable[tuple[JobSpec, TrialValues]]
) -> list[tuple[Job, Trial]]:
    return [
        (create_job(spec, output / f"trial-{number:03}"), Trial(number=number, values=values))
        for number, (spec, values) in enumerate(trials, first_number)
    ]
