"""The version check for stored formats, which docs/formats.md lists."""

from gradchord.config.errors import UserError


class UnsupportedFormatError(UserError):
    """The stored format requires a later release."""


def check_format_version(description: str, stored_version: int, supported_version: int) -> None:
    if stored_version > supported_version:
        raise UnsupportedFormatError(
            f"{description} was written by a newer gradchord: its format is {stored_version}, "
            f"and this release supports up to {supported_version}. Upgrade gradchord to open it."
        )
