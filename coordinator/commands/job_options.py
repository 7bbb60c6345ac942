"""Building a new job, or updating an unfinished one, from the options of `run` or `submit`."""

from dataclasses import dataclass, replace
from pathlib import Path

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.config.loading import DEFAULT_PRESET, apply_overrides, load_job, read_job
from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.results.output_directory import (
    copy_best_model,
    create_job,
    validate_output_directory,
)


@dataclass(frozen=True)
class JobOptions:
    file_or_preset: str | None
    assignments: list[str]
    output: Path | None

    def create_job(self) -> Job:
        return create_job(self._build_spec(), self.output)

    def apply_to_job(self, job: Job | None) -> Job:
        if job is None:
            raise UserError("--resume: there is no unfinished job.")
        if self.file_or_preset:
            spec = load_job(self.file_or_preset, self.assignments)
        else:
            spec = apply_overrides(job.spec.model_dump(mode="json"), self.assignments)
        before, after = _get_immutable_fields(job.spec), _get_immutable_fields(spec)
        if changed_keys := [key for key in before if before[key] != after[key]]:
            raise UserError(
                f"--resume: job {job.id} ({job.spec.name}) cannot change its {' or '.join(changed_keys)}. "
                "Keep the original value, or start a new job without --resume."
            )
        epochs, has_epochs_override = (
            job.spec.hyperparameters.epochs,
            any("epochs" in text for text in self.assignments),
        )
        if (
            spec.hyperparameters.epochs < epochs and not has_epochs_override
        ):  # that could complete the job irreversibly
            raise UserError(
                f"--resume: job {job.id} has {epochs} epochs, and {self.file_or_preset} has fewer. "
                "Specify the number with --epochs."
            )
        output = validate_output_directory(self.output, job.id) if self.output else job.output
        copy_best_model(job, output)
        return replace(job, spec=spec, output=output)

    def _build_spec(self) -> JobSpec:
        """The default preset does not apply if the overrides select another model, dataset or script."""
        if not self.file_or_preset:
            overridden, default = apply_overrides({}, self.assignments), JobSpec()
            if overridden.script:
                return apply_overrides({"name": Path(overridden.script.path).stem[:100]}, self.assignments)
            if (overridden.model.name, overridden.dataset.source) != (
                default.model.name,
                default.dataset.source,
            ):
                return apply_overrides(
                    {"name": overridden.model.name.rpartition(":")[2][:100]}, self.assignments
                )
        document = read_job(self.file_or_preset or DEFAULT_PRESET, Path())
        if document.keys() & {"grid", "search", "trials"}:
            raise UserError(f"{self.file_or_preset} is a sweep. Use `gradchord sweep {self.file_or_preset}`.")
        return apply_overrides(document, self.assignments)


def _get_immutable_fields(spec: JobSpec) -> dict[str, object]:
    """Return the fields on which the stored weights, the updates and the sample order depend."""
    return {
        "model": spec.model,
        "dataset": spec.dataset,
        "hyperparameters.seed": spec.hyperparameters.seed,
        "distributed.strategy": spec.distributed.strategy,
        "script.path": spec.script and spec.script.path,
        "init_from": spec.init_from,
        "aggregation.method": spec.aggregation.method,
        "compression": spec.mode.delta_codec,
    }
