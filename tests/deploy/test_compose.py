"""Compose accepts the file, and the commands and variables that it reads from it train a job."""

import json
import re
import shutil
import stat
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg2
import pytest
import urllib3
from ruamel.yaml import YAML

from gradchord.coordinator.servers.binaries import install_binaries
from tests.deploy.containers import Containers, Network
from tests.deploy.hosted import run_postgres
from tests.deploy.sources import DOCKER_CONTEXT
from tests.deploy.tools import find_tool
from tests.support.processes import ROOT, wait_until

PACKAGE_SOURCES = {
    *("config", "coordinator", "gradchord", "models", "tasks", "deploy/entry_points", "deploy/pi/update.py"),
    *("LICENSE", "README.md", "pyproject.toml", "setup.py"),
}


@pytest.fixture
def directory(tmp_path):
    ignore = shutil.ignore_patterns(".env")
    return shutil.copytree(ROOT / "deploy" / "compose", tmp_path / "deploy" / "compose", ignore=ignore)


def make_env(directory):
    return subprocess.run([sys.executable, directory / "make_env.py"], capture_output=True)


def render_config(directory, **env):
    command = [find_tool("docker-compose"), "--profile=*", "config", "--format=json"]
    return subprocess.run(
        command, cwd=directory, env=env | {"HOME": str(directory)}, capture_output=True, text=True
    )


def test_no_default_password_and_only_loopback_ports(directory):
    assert "run make_env.py" in render_config(directory).stderr
    assert make_env(directory).returncode == 0
    secrets = (directory / ".env").read_text()
    assert stat.S_IMODE((directory / ".env").stat().st_mode) == 0o600
    assert make_env(directory).returncode == 0
    assert (directory / ".env").read_text() == secrets

    def get_published_ports(**env):
        checked = render_config(directory, **env)
        assert checked.stderr == ""
        services = json.loads(checked.stdout)["services"].values()
        return {port["target"]: port["host_ip"] for each in services for port in each.get("ports", ())}

    assert set(get_published_ports().values()) == {"127.0.0.1"}
    assert [
        port for port, host in get_published_ports(GATE_ADDRESS="0.0.0.0").items() if host != "127.0.0.1"
    ] == [7443]
    for name, service in json.loads(render_config(directory).stdout)["services"].items():
        assert all(Path(v["source"]).is_file() for v in service.get("volumes", ()) if v["type"] == "bind")
        if "worker" in name:
            assert not re.search("DATABASE|S3|TOKEN", " ".join(service["environment"]))


def test_make_env_adds_the_metrics_token_and_keeps_existing_secrets(directory):
    make_env(directory)
    old_content = re.sub(r"METRICS_TOKEN=.*\n", "", (directory / ".env").read_text()).rstrip()
    (directory / ".env").write_text(old_content)
    assert render_config(directory).returncode == 0
    assert make_env(directory).returncode == 0
    assert re.fullmatch(rf"{old_content}\nMETRICS_TOKEN=\w{{64}}\n", (directory / ".env").read_text())


def test_build_context_and_dockerfile_python_step():
    ignored = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in ignored and set(DOCKER_CONTEXT) == PACKAGE_SOURCES
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "")
    [step] = re.findall(r'^RUN python -c "(.*)"$', dockerfile, re.MULTILINE)
    subprocess.run([sys.executable, "-c", step], cwd=ROOT, check=True)


def test_services_train_with_a_worker_and_a_member(directory, tmp_path):
    make_env(directory)
    secrets = dict(line.split("=") for line in (directory / ".env").read_text().split())
    services = json.loads(render_config(directory, PUBLIC_HOST="127.0.0.1").stdout)["services"]
    network, containers, programs = Network(), Containers(tmp_path), install_binaries(print)
    garage = network.localize((directory / "garage.toml").read_text())
    (tmp_path / "garage.toml").write_text(garage.replace("/var/lib/garage", str(tmp_path)))
    paths = {
        "redis-server": programs / "redis-server",
        "redis-cli": programs / "redis-cli",
        "pg_isready": programs / "pg_isready",
        "/garage": programs / "garage",
        "/etc/garage.toml": tmp_path / "garage.toml",
        "/make_bucket.py": directory / "make_bucket.py",
    }

    def localize(word):
        return str(paths.get(word) or network.localize(word))

    def start(name, *command):
        variables = {key: localize(value) for key, value in services[name]["environment"].items()}
        return containers.start(name, list(map(localize, command or services[name]["command"])), variables)

    def is_healthy(name):
        return start(name, *services[name]["healthcheck"]["test"][1:]).process.wait() == 0

    with ExitStack() as stack:
        postgres_variables = services["postgres"]["environment"]
        login = postgres_variables["POSTGRES_USER"], postgres_variables["POSTGRES_PASSWORD"]
        flags = (
            postgres_variables["POSTGRES_INITDB_ARGS"].split(),
            map(localize, services["postgres"]["command"][1:]),
        )
        stack.enter_context(run_postgres(install_binaries(print), *login, *flags))
        stack.enter_context(closing(containers))
        for name in "redis", "s3", "worker", "flower":
            start(name)
        start("bucket").wait()
        start("bucket").wait()  # as at every `up`
        wait_until(lambda: is_healthy("redis") and is_healthy("postgres"))
        with pytest.raises(psycopg2.OperationalError, match="password"):
            psycopg2.connect(localize("postgresql://gradchord@127.0.0.1:5432/gradchord"))
        assert not is_healthy("coordinator")
        start("coordinator").wait_for_output("Ready.")
        assert is_healthy("coordinator")

        invite = start("coordinator", "gradchord", "invite", "Pi", "--own").wait().output.split()[0]
        containers.start("member", ["gradchord", "join", "-Q", "pi"], {"GRADCHORD_INVITE": invite})
        fixed = "--set=distributed={batches_per_work_unit: 8, num_workunits_per_update: 2}"
        for queue in "cpu", "pi":
            only = f"--set=resources.queues=[{queue}]"
            submit = "gradchord", "submit", "smoke", "--epochs=1", fixed, only, "--wait"
            start("coordinator", *submit).wait(timeout=90)

        [scrape] = YAML(typ="safe").load(directory / "prometheus.yml")["scrape_configs"]
        url = f"http://{scrape['static_configs'][0]['targets'][0]}/metrics"
        [mount] = services["prometheus"]["secrets"]
        assert scrape["authorization"]["credentials_file"] == f"/run/secrets/{mount['source']}"
        variable = json.loads(render_config(directory).stdout)["secrets"][mount["source"]]["environment"]
        headers = {"Authorization": f"Bearer {secrets[variable]}"}
        assert network.get(url.replace("/metrics", "/api/jobs"), headers=headers).status == 403
        metrics = network.get(url, headers=headers).data.decode()
        assert 'gradchord_jobs{status="COMPLETED"} 2' in metrics
        for panel in json.loads((directory / "grafana" / "dashboard.json").read_text())["panels"]:
            assert all(f"# TYPE {target['expr']} " in metrics for target in panel["targets"])

        assert wait_until(lambda: network.get("http://127.0.0.1:5555/")).status == 401
        headers = urllib3.make_headers(basic_auth=f"gradchord:{secrets['FLOWER_PASSWORD']}")
        assert network.get("http://127.0.0.1:5555/", headers=headers).status == 200
