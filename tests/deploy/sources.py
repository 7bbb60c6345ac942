"""Copies of the files that the package is built from."""

import shutil
import subprocess

from tests.support.processes import ROOT

DOCKER_CONTEXT = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] == "!"]


def copy_sources(directory):
    """Copy only the Docker build context, so that a build from the copy also tests .dockerignore."""
    for name in DOCKER_CONTEXT:
        (target := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, target)
    return directory


def run_git(directory, *arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
    subprocess.run(["git", "-C", directory, *identity, *arguments], check=True, capture_output=True)


def commit_all(directory):
    for arguments in ["init"], ["add", "--all"], ["commit", "--message=Release"]:
        run_git(directory, *arguments)
