"""setup.sh installs into a temporary directory, and its units' commands run as plain processes."""

import re
import runpy
import shutil
import signal
import stat
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from platformdirs import user_cache_path

from gradchord.config.errors import GradchordError
from gradchord.tasks.version import VERSION
from tests.deploy.sources import commit_all, copy_sources, run_git
from tests.deploy.tools import find_tool
from tests.support.processes import BIN, ROOT, ManagedProcess, build_environment
from tests.support.service import get_loopback_flags, run_service

SETUP = ROOT / "deploy" / "pi" / "setup.sh"
OLD_VERSION = "0.0.1"


class Pi:
    def __init__(self, root):
        self.root, self.venv, self.units = root, root / "opt/gradchord", root / "etc/systemd/system"
        self.programs = []
        # The script reuses an existing virtual environment. This one links to the tests' dependencies.
        venv.create(self.venv, symlinks=True)
        [packages] = self.venv.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def launch(self, command, directory, **variables):
        # pip reads "0" here as "no isolation".
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PYTHONPATH": ""}
        quick = {"PIP_NO_DEPS": "1", "GRADCHORD_THREADS": "1"}
        env = build_environment("", **offline | quick | variables)
        env["PATH"] = f"{BIN}:{env['PATH']}"
        self.programs.append(ManagedProcess(command, directory, env))
        return self.programs[-1]

    def setup(self, *arguments):
        return self.launch([SETUP, "--root", self.root, *arguments], self.root)

    def start(self, unit, key="ExecStart"):
        lines = (self.units / f"gradchord-{unit}.service").read_text().splitlines()
        unit = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
        assignments = [*unit["Environment"].split(), *Path(unit["EnvironmentFile"]).read_text().splitlines()]
        variables = dict(each.split("=", 1) for each in assignments)
        command = re.sub(r"\$(\w+)", lambda name: variables[name[1]], unit[key]).split()
        (directory := Path(unit.get("WorkingDirectory", self.root))).mkdir(parents=True, exist_ok=True)
        # The servers' programs are installed there already.
        return self.launch(command, directory, XDG_CACHE_HOME=str(user_cache_path()), **variables)

    def update(self):
        return self.start("update", "ExecCondition")

    def verify_units(self):
        process = subprocess.run(
            ["systemd-analyze", "verify", *self.units.iterdir()], capture_output=True, text=True
        )
        assert process.returncode == 0 and "gradchord" not in process.stderr, process.stderr


@pytest.fixture
def pi(tmp_path):
    yield (pi := Pi(tmp_path / "root"))
    for program in pi.programs:
        program.kill()


def tag_release(source, version):
    path = source / "tasks" / "version.py"
    path.write_text(re.sub(r'VERSION = ".*"', f'VERSION = "{version}"', path.read_text()))
    commit_all(source)
    run_git(source, "tag", "--force", f"v{VERSION}")


@pytest.mark.timeout(600)  # it builds four wheels
def test_pi_installs_updates_and_trains_in_under_1_gb(pi, tmp_path):
    source = copy_sources(tmp_path / "source")
    tag_release(source, OLD_VERSION)
    with run_service(*get_loopback_flags()) as cluster:
        (tmp_path / "invite").write_text(invite := cluster.create_invite("Pi", "--own"))
        origin = f"git+{source.as_uri()}"
        setup = pi.setup("--source", source, "--invite-file", tmp_path / "invite", "--update-from", origin)
        assert invite not in setup.wait().output
        assert not [*source.glob("build"), *source.glob("*.egg-info")]
        assert stat.S_IMODE((pi.root / "etc/gradchord/worker.env").stat().st_mode) == 0o600
        pi.verify_units()

        assert f"does not contain gradchord {VERSION}" in pi.update().wait(255).output
        (source / "setup.py").unlink()  # as in 0.1.0
        tag_release(source, VERSION)
        assert "would disable updates" in pi.update().wait(255).output
        shutil.copy(ROOT / "setup.py", source)
        (updater := source / "deploy/pi/update.py").write_text(updater.read_text() + "# Changed.\n")
        tag_release(source, VERSION)
        assert f"from {OLD_VERSION} to {VERSION}" in pi.update().wait().output
        assert (pi.venv / "update.py").read_text() == updater.read_text()
        shutil.rmtree(source)
        assert pi.update().wait(1).output == ""

        worker = pi.start("worker")
        cluster.start_command("submit", "--epochs=1", "--wait").wait()
        [credit] = cluster.run_json_command("members")
        assert credit["samples"] == 5000
        assert "serves pi" in worker.output
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.process.pid}/status").read_text())[1])
        print(f"The worker's peak resident memory: {peak * 1024 / 1e6:.0f} MB")
        assert peak * 1024 < 1e9

        cluster.start_command("revoke", "Pi").wait()
        worker.wait_for_output("does not accept this invite")
        pi.start("worker").wait(2)  # its systemd unit does not restart on this status


def test_coordinator_unit_starts_and_stops(pi):
    flags = *get_loopback_flags(), "--local-workers=0", "--no-flower"
    pi.setup("--source", copy_sources(pi.root / "source"), "--coordinator", *flags).wait()
    pi.verify_units()
    (coordinator := pi.start("coordinator")).wait_for_output("Ready.")
    assert "Open at:      127.0.0.1" in coordinator.output
    coordinator.send_signal(signal.SIGTERM)
    coordinator.wait()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--source", "gradchord"], "is not a checkout"),
        (["--source"], "needs a value"),
        (["--update-from", "gradchord"], "takes git+https"),
        (["--invite-file", SETUP], "exactly one invite"),
        (["--allow-code", "--coordinator"], "are for a worker"),
        (["--coordinator", "--public", "a\nb"], "may contain only"),
    ],
)
def test_invalid_arguments_are_rejected_before_installation(pi, arguments, message):
    assert message in pi.setup(*arguments).wait(2).output
    assert not (pi.root / "etc").exists() and not (pi.venv / "pip.conf").exists()


@pytest.mark.parametrize("version", ["main", "1.0.0#subdirectory=x", "1.0.0\n", "../1.0.0", "\u0661.0.0", ""])
def test_only_a_release_version_is_installed(version, tmp_path):
    install = runpy.run_path(str(SETUP.with_name("update.py")))["install_version"]
    with pytest.raises(GradchordError, match="not a release number"):
        install(f"git+{tmp_path.as_uri()}", version)


def test_shellcheck_passes():
    subprocess.run([find_tool("shellcheck"), SETUP], check=True)
