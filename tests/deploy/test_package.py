"""The installed package works without the checkout, and beside a user's modules of the same names."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.deploy.sources import commit_all, copy_sources
from tests.support.processes import ROOT

PACKAGE_DATA = "config/presets", "coordinator/web/static", "models/data/fashion"
USER_SCRIPT = """
import config, tasks, models.network
from gradchord import Recipe
print(config.OWNER, tasks.OWNER, models.network.OWNER, Recipe.__module__)
"""


def run_pip(python, *arguments):
    command = [python, "-I", "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def environment(request, tmp_path_factory):
    """A virtual environment that has gradchord installed, and reuses the dependencies of this one."""
    directory = tmp_path_factory.mktemp("package")
    source, environment = copy_sources(directory / "source"), directory / "environment"
    venv.create(environment, symlinks=True)
    [site_packages] = environment.glob("lib/*/site-packages")
    # Python ignores the .pth files of a directory added this way, so the editable install is not visible.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if request.param == "wheel":
        run_pip(sys.executable, "wheel", f"--wheel-dir={directory}", source)
        [requirement] = directory.glob("*.whl")
    else:
        commit_all(source)
        requirement = f"git+{source.as_uri()}"
    run_pip(environment / "bin/python", "install", "--ignore-installed", requirement)
    shutil.rmtree(source)
    return environment


def write_user_modules(directory, has_init=True):
    (directory / "models").mkdir()
    for name in "config.py", "tasks.py", "models/network.py":
        (directory / name).write_text("OWNER = 'user'")
    if has_init:
        (directory / "models/__init__.py").touch()


def read_status(output_directory):
    return json.loads((output_directory / "summary.json").read_text())["status"]


def test_package_contains_its_data_files_and_no_updater(environment):
    [package] = environment.glob("lib/*/site-packages/gradchord")
    for directory in PACKAGE_DATA:
        expected = [path.relative_to(ROOT) for path in (ROOT / directory).rglob("*") if path.is_file()]
        assert expected and [path for path in expected if not Path(package, path).exists()] == []
    assert not (environment / "update.py").exists()


def test_entry_points_train_with_a_separate_worker(environment, launch, tmp_path):
    python = environment / "bin/python"
    worker = launch(python, "-m", "celery", "-A", "tasks", "worker", "-Q", "cpu", PYTHONPATH="")
    flags = "--epochs=1", "--local-workers=0", "--no-flower", "--output=results"
    launch(python, "-m", "coordinator", "run", "smoke", *flags, PYTHONPATH="").wait()
    assert read_status(tmp_path / "results") == "COMPLETED" and "Joining job" in worker.output


@pytest.mark.parametrize("has_init", [True, False], ids=["regular package", "namespace package"])
def test_script_imports_its_own_modules_and_gradchord(environment, launch, tmp_path, has_init):
    write_user_modules(tmp_path, has_init)
    (tmp_path / "script.py").write_text(USER_SCRIPT)
    output = launch(environment / "bin/python", "script.py", PYTHONPATH="").wait().output
    assert output.split() == ["user", "user", "user", "gradchord.models.recipe"]


def test_run_trains_beside_the_users_modules(environment, launch, tmp_path):
    write_user_modules(tmp_path)
    flags = "--epochs=1", "--local-workers=1", "--output=results"
    launch(environment / "bin/gradchord", "run", "smoke", *flags, PYTHONPATH="").wait()
    assert read_status(tmp_path / "results") == "COMPLETED"
