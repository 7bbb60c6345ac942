"""The commands on first use: with no settings, outside the checkout, and with invalid input."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import venv

import psutil
import pytest

from gradchord.config.embedded_servers import EmbeddedServerConfig, find_free_port
from tests.acceptance.job_specs import SHORT_JOB
from tests.acceptance.process_control import has_exited
from tests.support.processes import BIN, ROOT, wait_until

PROJECT = (
    "config",
    "models",
    "tasks",
    "coordinator",
    "gradchord",
    "deploy/entry_points",
    "pyproject.toml",
    "README.md",
    "LICENSE",
)
PASSWORD = "hunter2"


def read_summary(directory):
    [path] = directory.glob("runs/*/summary.json")
    return json.loads(path.read_text())


def copy_project(directory):
    directory.mkdir(exist_ok=True)
    for name in PROJECT:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, directory / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, directory / name)
    return directory


def test_git_install_runs_default_job_beside_conflicting_modules(launch, tmp_path):
    source_directory, venv_directory = copy_project(tmp_path / "source"), tmp_path / "venv"
    git = ["git", "-C", source_directory, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in ["init"], ["add", "--", ".", ":!*.pyc"], ["commit", "--no-gpg-sign", "-m", "Release"]:
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    # pip builds and installs a wheel. The .pth file exposes the dependencies, but not the checkout.
    venv.create(venv_directory, symlinks=True)
    [site_packages] = venv_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = venv_directory / "bin" / "python"
    pip_flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    launch(
        python, "-m", "pip", "install", *pip_flags, f"git+{source_directory.as_uri()}", PYTHONPATH=""
    ).wait()
    shutil.rmtree(source_directory)
    (tmp_path / "config").mkdir()
    for name in "models.py", "config.py", "config/__init__.py":
        (tmp_path / name).write_text("raise SystemExit('imported a module of the user')")

    early_worker = launch(python, "-m", "celery", "-A", "tasks", "worker", "-Q", "pi", PYTHONPATH="")
    early_worker.wait_for_output("Waiting for `python -m coordinator run`")
    run = launch(python, "-m", "coordinator", "run", "--epochs=1", "--local-workers=1", PYTHONPATH="")
    run.wait_for_output("Training on 5,000 images")
    children = psutil.Process(run.process.pid).children(recursive=True)
    assert len(children) >= 3, "expected at least Redis, Postgres and Garage"
    run.wait()

    assert read_summary(tmp_path)["samples_seen"] == 5000
    assert list(tmp_path.glob("runs/*/samples/*.png"))
    assert "Joining job fashion-gan" in early_worker.output
    assert f"http://127.0.0.1:{EmbeddedServerConfig.load(tmp_path / 'home').flower_port}" in run.output
    _, surviving_children = psutil.wait_procs(children, timeout=5)
    assert not surviving_children
    assert "COMPLETED" in launch(venv_directory / "bin" / "gradchord", "status", PYTHONPATH="").wait().output


def test_concurrent_run_is_rejected_and_killed_run_resumes(launch, tmp_path):
    first_run = launch("coordinator", "run", "smoke", "--epochs=1000", "--local-workers=1", "--no-flower")
    wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("runs/*/metrics.jsonl")))
    assert "Another run" in launch("coordinator", "run", "smoke").wait(2).output
    queued_job_id = launch("coordinator", "submit", "smoke").wait().output.partition("Job ")[2].split()[0]
    assert "is cancelled" in launch("coordinator", "cancel", queued_job_id).wait().output
    orphans = psutil.Process(first_run.process.pid).children()
    assert len(orphans) >= 4, "expected at least Redis, Postgres, Garage and the local worker"
    first_run.process.kill()
    first_run.process.wait()

    second_run = launch("coordinator", "run", "--resume", "--local-workers=1", "--no-flower")
    second_run.wait_for_output("joined")
    assert all(map(has_exited, orphans))
    second_run.send_signal(signal.SIGTERM)
    second_run.wait(130)
    assert read_summary(tmp_path)["status"] == "PAUSED"
    assert read_summary(tmp_path)["iterations"] >= 1

    assert "is cancelled" in launch("coordinator", "cancel").wait().output
    assert read_summary(tmp_path)["status"] == "CANCELLED"


def test_honcho_runs_procfile(launch, tmp_path):
    command = (BIN / "honcho", "-d", tmp_path, "-f", ROOT / "Procfile", "start")
    honcho = launch(*command, JOB="smoke", PATH=f"{BIN}:/usr/bin:/bin", FLOWER_PORT=str(find_free_port()))
    honcho.process.wait(200)
    assert read_summary(tmp_path)["status"] == "COMPLETED", honcho.output
    for expected_text in "serves gpu", "serves cpu", "Visit me at http://127.0.0.1":
        assert expected_text in honcho.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--set", "hyperparameters.epoch=3"], "unknown key 'epoch'. Did you mean 'epochs'?"),
        (["run", "--set", "dataset=./missing"], "there is no directory"),
        (["generate", "missing"], "there is no missing/model.safetensors"),
        (["status"], "No job has run yet"),
    ],
    ids=["unknown-key", "missing-dataset", "missing-model", "no-jobs"],
)
def test_user_error_prints_one_line(launch, arguments, message):
    [line] = launch("coordinator", *arguments).wait(2).output.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("server", "settings"),
    [
        ("Redis", {"BROKER_URL": "redis://:{password}@{address}/0"}),
        ("Postgres", {"DATABASE_URL": "postgresql://me:{password}@{address}/jobs"}),
        ("S3", {"S3_ENDPOINT_URL": "http://{address}", "S3_SECRET_ACCESS_KEY": "{password}"}),
    ],
    ids=["redis", "postgres", "s3"],
)
def test_unreachable_server_prints_one_line_without_password(local_cluster, server, settings):
    with socket.socket() as reserved_socket:  # bound but not listening, so connections are refused
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        env = {
            f"GRADCHORD_{name}": template.format(address=address, password=PASSWORD)
            for name, template in settings.items()
        }
        [line] = local_cluster.start(SHORT_JOB, **env).wait(2).output.splitlines()
    assert f"{server} at {address}" in line
    assert PASSWORD not in line


def test_worker_rejects_unknown_queue(launch):
    output = launch(BIN / "celery", "-A", "tasks", "worker", "-Q", "gpus").wait(2).output
    assert output.splitlines() == ["Error: -Q: unknown queue 'gpus'. Did you mean 'gpu'?"]


def test_client_commands_do_not_import_torch():
    names = "backup", "doctor", "job_control", "join", "logs", "membership", "status", "submit", "sweep"
    modules = ["gradchord.coordinator.cli", *(f"gradchord.coordinator.commands.{name}" for name in names)]
    code = f"import sys, {', '.join(modules)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
