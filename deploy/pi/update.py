"""Installs the coordinator's version of gradchord, from the git repository in UPDATE_FROM.

The coordinator chooses only among that repository's tags. The exit status is for systemd's ExecCondition.
The wheel that it builds contains that version's update.py (see setup.py), which replaces this file.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from gradchord.config.errors import GradchordError, ServiceUnavailableError
from gradchord.config.settings import Settings
from gradchord.coordinator.commands.join import load_invite
from gradchord.tasks.gateway import GatewayClient
from gradchord.tasks.version import VERSION

UPDATED, UNCHANGED, FAILED = 0, 1, 255
RELEASE_PATTERN = re.compile(r"\d{1,4}\.\d{1,4}\.\d{1,4}((a|b|rc)\d{1,4})?", re.ASCII)


def fetch_coordinator_version() -> str | None:
    if not (invite := load_invite(Settings.load())):
        return None
    gateway = GatewayClient(invite)
    try:
        return gateway.fetch_session().version
    except ServiceUnavailableError:
        return gateway.fetch_session().version if gateway.rediscover_address() else None


def install_version(source: str, version: str) -> None:
    if not RELEASE_PATTERN.fullmatch(version):
        raise GradchordError(f"The coordinator's version, {version[:40]!r}, is not a release number.")
    with TemporaryDirectory() as directory:
        run_pip("wheel", "--no-deps", "--wheel-dir", directory, f"{source}@refs/tags/v{version}")
        # With any other version, this would install and restart the worker again on every run.
        if not (wheel := next(Path(directory).glob(f"gradchord-{version}-*.whl"), None)):
            raise GradchordError(f"The tag v{version} does not contain gradchord {version}.")
        with ZipFile(wheel) as archive:
            if f"gradchord-{version}.data/data/update.py" not in archive.namelist():
                raise GradchordError(
                    f"Installing v{version} would disable updates, because its wheel has no update.py. "
                    "Run that version's deploy/pi/setup.sh instead."
                )
        run_pip("install", str(wheel))


def run_pip(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet"]).returncode != 0:
        raise GradchordError(f"`pip {arguments[0]}` failed, so gradchord stays at {VERSION}.")


def main() -> int:
    try:
        source = os.environ.get("UPDATE_FROM")
        if not source or (version := fetch_coordinator_version()) is None or version == VERSION:
            return UNCHANGED
        install_version(source, version)
    except GradchordError as error:
        print(f"Error: {error}", file=sys.stderr)
        return FAILED
    print(f"Updated gradchord from {VERSION} to {version}.")
    return UPDATED


if __name__ == "__main__":
    sys.exit(main())
