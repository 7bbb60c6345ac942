"""A script job's state between attempts: its newest archive, and the location of uncollected files."""

from typing import Self

from pydantic import BaseModel

from gradchord.coordinator.bucket.manifests import Manifest
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.tasks.messages import BlobInfo, ScriptResult


class StoredAttempt(BaseModel):
    number: int
    untrusted_member: str | None
    """The member that ran the attempt, or None if the worker is trusted."""
    archive: BlobInfo
    result: ScriptResult


class ScriptState(Manifest):
    FORMAT = 1
    DESCRIPTION = "The state of the script"

    attempt: StoredAttempt | None = None
    leftovers: dict[str, str] = {}
    """Maps each worker directory with uncollected files to the worker that used it last."""

    @classmethod
    def load_or_create(cls, store: ObjectStore, job_id: str) -> Self:
        return cls.load_if_valid(store, get_state_prefix(job_id)) or cls(format=cls.FORMAT)


def get_state_prefix(job_id: str) -> str:
    return f"jobs/{job_id}/script/"


def get_archive_key(job_id: str, attempt_number: int) -> str:
    return f"{get_state_prefix(job_id)}{attempt_number}.zip"
