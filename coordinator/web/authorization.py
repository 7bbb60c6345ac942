"""The authenticated principal, and what members may see. Anything not listed as public is owner-only."""

import time
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.records import ACTIVE_STATUSES
from gradchord.coordinator.postgres.members import Credit, Member
from gradchord.coordinator.postgres.queries import JobView, Trial
from gradchord.coordinator.results.output_directory import RESULT_NAMES
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.coordinator.workers.state import explain_wait
from gradchord.tasks.broker import get_member_handle

ANY_MEMBER = Member("any member", handle="", digest="", own=False)
PUBLIC_RESULTS = ("metrics.jsonl", "loss.png", "samples")
PUBLIC_KEYS = (
    *("name", "framework", "priority", "sample_interval", "evaluations"),
    *("hyperparameters", "distributed", "resources", "checkpointing", "compression"),
)
PUBLIC_NUMERIC_SECTIONS = ("model", "dataset")
"""Sections in which only numbers are public, because their strings may be paths."""


@dataclass(frozen=True)
class Principal:
    member: Member | None
    """None for the owner."""
    registry: WorkerRegistry = field(compare=False)

    @property
    def stream_principal(self) -> Self:
        """Members share stream messages, which therefore contain only what every member may see."""
        return replace(self, member=ANY_MEMBER) if self.member else self

    @property
    def readable_results(self) -> tuple[str, ...]:
        """The entries of an output directory that this principal may read."""
        return PUBLIC_RESULTS if self.member else RESULT_NAMES

    def redact_job(self, job: JobView) -> JobView:
        if self.member is None:
            return job
        trial = job.trial and job.trial.model_copy(update={"values": self.redact_trial_values(job.trial)})
        public_fields = {
            "spec": _filter_public_keys(job.spec),
            "trial": trial,
            "note": self._explain_wait(job),
        }
        return job.model_copy(update=public_fields | {"output": "", "workers": []})

    def redact_trial_values(self, trial: Trial) -> dict[str, Any]:
        return _filter_public_keys(trial.values) if self.member else trial.values

    def redact_credit(self, row: Credit) -> Credit:
        """Members see each other's contributions, but not personal data or verification failures."""
        redacted_fields = {"student_id": "", "email": "", "status": "", "reason": "", "rejected_units": 0}
        return (
            row.model_copy(update=redacted_fields)
            if self.member and self.member.handle != row.handle
            else row
        )

    def can_read_source(self, source: str) -> bool:
        """Return whether this principal may see log lines from `source`, a worker or the coordinator."""
        return self.member is None or get_member_handle(source) == self.member.handle

    def _explain_wait(self, job: JobView) -> str:
        """Explain why the job has no worker. Its stored note may contain a path or another member's error."""
        if job.status not in ACTIVE_STATUSES or not job.imported:
            return ""
        if any(worker.job_id == job.id for worker in self.registry.workers.values()):
            return ""
        return explain_wait(JobSpec.parse(job.spec), self.registry.list_available(time.monotonic()))


def _filter_public_keys(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the public subset of a job's keys, which may be nested or dotted."""
    public_fields: dict[str, Any] = {}
    for key, value in settings.items():
        section = (path := prefix + key).partition(".")[0]
        if section in PUBLIC_KEYS or (section in PUBLIC_NUMERIC_SECTIONS and isinstance(value, int | float)):
            public_fields[key] = value
        elif path in ("model", "model.name") and isinstance(value, str):
            public_fields[key] = value.rpartition(":")[2]
        elif isinstance(value, dict) and section in (*PUBLIC_NUMERIC_SECTIONS, "script"):
            public_fields[key] = _filter_public_keys(value, f"{path}.")
    return public_fields
