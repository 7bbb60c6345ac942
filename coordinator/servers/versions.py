"""Selecting server binaries that are at least as new as those that wrote a home's data."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from gradchord.config.errors import GradchordError, UserError
from gradchord.config.files import write_atomically
from gradchord.coordinator.servers.binaries import (
    GARAGE,
    POSTGRESQL,
    SERVERS,
    InstallationError,
    Package,
    get_prefix,
    install_binaries,
    parse_version,
    read_installed_versions,
)

VERSION_FILE = "version"
"""In a server's directory: the newest version of the server that has opened it."""

DATA_PATHS = {GARAGE: "meta", POSTGRESQL: "data/PG_VERSION"}
"""In a server's directory: a path that exists once the server has written data."""

UNRECORDED_PREFIX = {"garage": "2", "postgresql": "18", "redis-server": "8"}
"""Names the prefix of gradchord 0.1.0, which wrote no VERSION_FILE."""


def select_binaries(notify: Callable[[str], None], directories: Mapping[Package, Path]) -> Path:
    """Return a `bin` directory whose servers may open `directories`, and record their versions there."""
    existing_directories = {
        package: path for package, path in directories.items() if (path / DATA_PATHS[package]).exists()
    }
    minimums = {
        package: _get_minimum_version(package, directory)
        for package, directory in existing_directories.items()
    }
    packages = [replace(package, minimum=minimums.get(package, package.minimum)) for package in SERVERS]
    # Data without a version may come from another machine, so only the newest release is safe for it.
    unrecorded = [
        path / VERSION_FILE for path in existing_directories.values() if not (path / VERSION_FILE).exists()
    ]
    try:
        bin_directory = install_binaries(notify, packages, upgrade=bool(unrecorded))
    except InstallationError as error:
        if not existing_directories:
            raise
        raise GradchordError(_describe_failure(error, minimums, unrecorded)) from error

    # Recorded before the servers start, because a server may migrate its data as soon as it opens it.
    installed = read_installed_versions(bin_directory.parent)
    for package, directory in directories.items():
        version, path = installed[package.name], directory / VERSION_FILE
        if not path.exists() or version != minimums.get(package):
            directory.mkdir(mode=0o700, exist_ok=True)
            write_atomically(path, f"{version}\n".encode())
    return bin_directory


def _get_minimum_version(package: Package, directory: Path) -> str:
    path = directory / VERSION_FILE
    if path.exists():
        version = path.read_text(errors="replace").strip()
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)*", version):
            raise UserError(
                f"{path} does not contain a version number. "
                f"Delete it to open the data with the newest supported {package.name}."
            )
    else:
        version = read_installed_versions(get_prefix(UNRECORDED_PREFIX)).get(package.name, package.minimum)
    if parse_version(version) >= parse_version(package.limit):
        raise UserError(
            f"{directory} was written by {package.name} {version}, but this gradchord supports {package}. "
            "Upgrade gradchord, or set another GRADCHORD_HOME."
        )
    return max(version, package.minimum, key=parse_version)


def _describe_failure(
    error: InstallationError, minimums: Mapping[Package, str], unrecorded: list[Path]
) -> str:
    required = " and ".join(f"{package.name} {version} or later" for package, version in minimums.items())
    message = f"The data in GRADCHORD_HOME requires {required}, and conda-forge failed: {error.cause}\n"
    if not unrecorded:
        return message + "The data is unchanged. Try again when those versions can be downloaded."
    return message + (
        "The data does not record which server versions wrote it, so the newest are required once. "
        f"Try again with the internet, or write each version to {' and '.join(map(str, unrecorded))}."
    )
