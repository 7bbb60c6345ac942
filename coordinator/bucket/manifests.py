"""A manifest is written after the objects that it lists, so its presence implies that they are complete."""

from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from gradchord.config.errors import CorruptObjectError
from gradchord.config.formats import check_format_version
from gradchord.coordinator.bucket.object_store import ObjectStore

MANIFEST_NAME = "manifest.json"


class Manifest(BaseModel):
    FORMAT: ClassVar[int]
    """The newest format that this version reads, and the one that it writes."""
    DESCRIPTION: ClassVar[str]
    format: int
    """The only key that is common to all format versions."""

    def save(self, store: ObjectStore, key_prefix: str) -> None:
        store.put(key_prefix + MANIFEST_NAME, self.model_dump_json().encode())
        store.flush()

    @classmethod
    def load(cls, store: ObjectStore, key_prefix: str) -> Self:
        content = store.get_manifest(key_prefix + MANIFEST_NAME)
        try:
            format_version = Manifest.model_validate_json(content).format
            check_format_version(
                f"{cls.DESCRIPTION} at {key_prefix} in the bucket", format_version, cls.FORMAT
            )
            return cls.model_validate_json(content)
        except ValidationError:
            raise CorruptObjectError(f"{key_prefix}{MANIFEST_NAME} cannot be read") from None

    @classmethod
    def load_if_valid(cls, store: ObjectStore, key_prefix: str) -> Self | None:
        """Return None if missing or corrupt. A newer format still raises, so it is never overwritten."""
        try:
            return cls.load(store, key_prefix)
        except CorruptObjectError:
            return None
