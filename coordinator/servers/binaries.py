"""Installing the server binaries from conda-forge, into a cache that all of a user's homes share.

Each installation is an immutable conda prefix, because another home's servers may be running from it.
"""

import asyncio
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
lazy import rattler

from gradchord.config.errors import GradchordError, UserError
from gradchord.config.files import write_atomically


def parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


@dataclass(frozen=True)
class Package:
    """A conda-forge package, with a version from `minimum` up to but excluding `limit`."""

    name: str
    minimum: str
    limit: str

    def __str__(self) -> str:
        return f"{self.name} >={self.minimum},<{self.limit}"

    def allows_version(self, version: str) -> bool:
        return parse_version(self.minimum) <= parse_version(version) < parse_version(self.limit)


# Raise a limit only after testing the release: Garage changes its admin API in minor releases, and a
# PostgreSQL data directory opens only in the major version that created it.
GARAGE = Package("garage", "2.2", "2.7")
POSTGRESQL = Package("postgresql", "18", "19")
REDIS = Package("redis-server", "8.8", "8.9")
SERVERS = (GARAGE, POSTGRESQL, REDIS)

EXTERNAL_SERVERS_HINT = (
    "name your own servers in GRADCHORD_BROKER_URL, GRADCHORD_DATABASE_URL and GRADCHORD_S3_BUCKET"
)


class InstallationError(GradchordError):
    """conda-forge is unreachable, or has no version in the requested range."""

    def __init__(self, packages: Sequence[Package], cause: str) -> None:
        super().__init__(
            f"Cannot install the embedded servers from conda-forge: {cause}\n"
            f"Installing {'; '.join(map(str, packages))} needs the internet. "
            f"Try again with it, or {EXTERNAL_SERVERS_HINT}."
        )
        self.cause = cause


def install_binaries(
    notify: Callable[[str], None], packages: Sequence[Package] = SERVERS, *, upgrade: bool = False
) -> Path:
    """Return the `bin` directory of the newest cached prefix that satisfies `packages`, or install one.

    With `upgrade`, first install the newest allowed versions on conda-forge, unless they are cached.
    """
    if platform.system() == "Windows":
        names = [package.name for package in packages]
        alternative = f", or {EXTERNAL_SERVERS_HINT}" if GARAGE.name in names else ""
        raise UserError(f"{', '.join(names)} cannot be installed on Windows. Use WSL2{alternative}.")
    cache = _get_cache_directory()
    if upgrade or not _find_prefixes(packages):
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / "install.lock"):
                if upgrade or not _find_prefixes(packages):
                    _install_newest(notify, packages)
        except OSError as error:
            raise GradchordError(
                f"Cannot install the embedded servers in {cache}: {error.strerror}. "
                f"Set XDG_CACHE_HOME to another directory, or {EXTERNAL_SERVERS_HINT}."
            ) from error
    prefixes = _find_prefixes(packages)
    return max(prefixes, key=lambda prefix: list(map(parse_version, prefixes[prefix]))) / "bin"


def get_prefix(versions: Mapping[str, str]) -> Path:
    """Return the path of the prefix for these package names and versions."""
    suffix = "-".join(name + version for name, version in versions.items())
    return _get_cache_directory() / f"{sys.platform}-{platform.machine()}-{suffix}"


def read_installed_versions(prefix: Path) -> dict[str, str]:
    """Read conda's NAME-VERSION-BUILD.json file names. `garage --version` prints only a commit hash."""
    records = (path.stem.rsplit("-", 2) for path in prefix.glob("conda-meta/*-*-*.json"))
    return {name: version for name, version, _ in records}


def _get_cache_directory() -> Path:
    return user_cache_path("gradchord", appauthor=False) / "programs"


def _find_prefixes(packages: Sequence[Package]) -> dict[Path, list[str]]:
    """Map each complete prefix that satisfies `packages` to its versions of them."""
    prefixes = {}
    for prefix in filter(_is_complete, sorted(_get_cache_directory().glob(f"{get_prefix({}).name}*"))):
        installed = read_installed_versions(prefix)
        if all(package.allows_version(installed.get(package.name, "")) for package in packages):
            prefixes[prefix] = [installed[package.name] for package in packages]
    return prefixes


def _is_complete(prefix: Path) -> bool:
    # The binaries embed their prefix path, so a moved cache must be reinstalled.
    marker = prefix / "complete"
    return marker.exists() and marker.read_bytes() == bytes(prefix)


def _install_newest(notify: Callable[[str], None], packages: Sequence[Package]) -> None:
    downloads = _get_cache_directory() / "downloads"

    async def solve_and_link() -> Path | None:
        client = rattler.Client.default_client(timeout=600)
        records = await rattler.solve(
            ["conda-forge"],
            list(map(str, packages)),
            gateway=rattler.Gateway(cache_dir=downloads / "index", client=client),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        solved = {record.name.normalized: str(record.version) for record in records}
        versions = {package.name: solved[package.name] for package in packages}
        if list(versions.values()) in _find_prefixes(packages).values():
            return None
        prefix = get_prefix(versions)
        shutil.rmtree(prefix, ignore_errors=True)  # left incomplete by an interrupted installation
        await rattler.install(records, prefix, downloads / "packages", show_progress=False, client=client)
        return prefix

    notify(f"Installing {', '.join(package.name for package in packages)} from conda-forge (once).")
    shutil.rmtree(downloads, ignore_errors=True)
    try:
        prefix = asyncio.run(solve_and_link())
    except Exception as error:  # rattler's errors share no base class
        raise InstallationError(packages, " ".join(str(error).rpartition("Caused by:")[2].split())) from error
    shutil.rmtree(downloads, ignore_errors=True)
    if prefix:
        os.sync()  # otherwise a power failure could persist the marker but not the binaries
        write_atomically(prefix / "complete", bytes(prefix))
