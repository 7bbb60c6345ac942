"""`make run` and `make test` set up a machine. PATH contains only stubs, so nothing is installed."""

import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.deploy.tools import find_tool
from tests.support.processes import ROOT

COMMANDS = ("chromium", "curl", "git", "setpriv", "systemd-analyze")
INSTALL = "install -y --no-install-recommends"

# Its venv holds copies of itself under the names of the programs that the Makefile runs.
PYTHON = """case "$*" in
  *"import ensurepip"*) exit "${ENSUREPIP_STATUS:-0}" ;;
  *"sys.version_info <"*) exit "${VERSION_STATUS:-0}" ;;
  *-venv*) echo python3.15-venv ;;
  "-m venv "*)
    mkdir -p "$3/bin"
    for name in python pip ruff mypy lint-imports pytest; do cp "$0" "$3/bin/$name"; done ;;
esac"""


class Machine:
    def __init__(self, directory):
        self.directory, self.bin = directory, directory / "bin"
        self.bin.mkdir()
        for name in "bash", "cat", "cp", "dirname", "env", "make", "mkdir", "touch":
            (self.bin / name).symlink_to(shutil.which(name))
        self.add_command("python3", PYTHON)
        self.add_command("id", 'echo "${USER_ID:-0}"')
        self.add_command("sudo", 'exec "$@"')
        self.add_command("installed-program")
        copies = "; ".join(f'cp "$PATH/installed-program" "$PATH/{name}"' for name in COMMANDS)
        self.add_command("apt-get", f'case "$*" in *install*) {copies} ;; esac')

    def add_command(self, name, script=""):
        (self.bin / name).write_text(f'#!/bin/sh\necho "${{0##*/}} $*" >>"$CALLS"\n{script}\n')
        (self.bin / name).chmod(0o755)

    def run(self, *command, **variables):
        """Return the completed process, and the command lines of the stubs that it ran."""
        (calls := self.directory / "calls").write_text("")
        env = {"PATH": str(self.bin), "CALLS": str(calls), "VENV": str(self.directory / "venv")} | variables
        process = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        return process, calls.read_text()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("user_id", ["0", "1000"])
@pytest.mark.parametrize("command", [("make", "test"), (".ci/run",)], ids=" ".join)
def test_make_test_installs_the_missing_packages_once(machine, command, user_id):
    machine.add_command("git")
    process, calls = machine.run(*command, USER_ID=user_id)
    assert process.returncode == 0, process.stderr
    steps = f"{INSTALL} chromium curl systemd util-linux\n", "pip install", "tests.deploy.tools", "\npytest"
    assert sorted(steps, key=calls.index) == list(steps)
    assert ("sudo " in calls) == (user_id != "0")

    process, calls = machine.run(*command, USER_ID=user_id)
    assert process.returncode == 0 and "\npytest" in calls
    assert "apt-get" not in calls and "pip install" not in calls


@pytest.mark.parametrize(
    ("name", "script", "cause"),
    [
        ("apt-get", None, "no apt-get"),
        ("sudo", None, "requires root or sudo"),
        ("sudo", "exit 1", "apt-get install failed"),
        ("apt-get", "exit 0", "chromium is not on PATH"),
    ],
)
def test_make_test_lists_the_packages_that_it_cannot_install(machine, name, script, cause):
    (machine.bin / name).unlink()
    if script:
        machine.add_command(name, script)
    process, calls = machine.run("make", "test", USER_ID="1000")
    assert process.returncode != 0 and "\npytest" not in calls
    assert cause in process.stderr and "systemd (for the command systemd-analyze)" in process.stderr


def test_make_run_needs_no_system_package(machine):
    process, calls = machine.run("make", "run", USER_ID="1000")
    assert process.returncode == 0 and "python -m coordinator run" in calls
    assert "apt-get" not in calls


def test_make_run_installs_debians_separate_venv_package(machine):
    process, calls = machine.run("make", "run", ENSUREPIP_STATUS="1")
    assert process.returncode == 0, process.stderr
    assert calls.index(f"{INSTALL} python3.15-venv") < calls.index("-m venv")


def test_make_run_refuses_an_older_python_before_creating_a_venv(machine):
    process, calls = machine.run("make", "run", VERSION_STATUS="1")
    assert process.returncode != 0 and "requires Python 3.15" in process.stderr
    assert "-m venv" not in calls


def test_shellcheck_passes():
    subprocess.run(
        [find_tool("shellcheck"), ROOT / "deploy/ensure-packages.sh", ROOT / ".ci/run"], check=True
    )


def test_every_dependency_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    requirements = [Requirement(line) for group in groups for line in group]
    unbounded = {each.name for each in requirements if "<" not in str(each.specifier)}
    assert unbounded == {project["name"]}
