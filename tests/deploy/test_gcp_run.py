"""A run's scripts, on stubs for the cloud's commands."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

from gradchord.config.embedded_servers import find_free_port
from tests.deploy.stacks import EXTERNAL_COORDINATOR, GCP, IGNORE_DEPRECATIONS, deploy_stack
from tests.deploy.tools import find_tool
from tests.support.processes import ROOT, build_environment, wait_until

INVITE = f"gradchord://{'a' * 32}@127.0.0.1:7443/{'b' * 64}"

pytestmark = IGNORE_DEPRECATIONS


def test_shellcheck():
    subprocess.run([find_tool("shellcheck"), *GCP.glob("*.sh")], check=True)


# Buckets are directories, a VM is a file that holds its status, and SSH is a shell in the directory `host`.
GCLOUD = r"""
echo "gcloud $*" >>"$CLOUD/calls"
[[ -n $BROKEN && $* =~ $BROKEN ]] && exit 1
words=()
for word; do
    case $word in
    --command=*) command=${word#*=} ;;
    --*) ;;
    *) words+=("${word/#gs:\//$CLOUD}") ;;
    esac
done
set -- "${words[@]}"
case $* in
"compute instances list")
    for vm in "$CLOUD"/vms/*; do
        printf '{"name": "%s", "zone": "zones/us-central1-a", "status": "%s"' "${vm##*/}" "$(<"$vm")"
        [[ -e $CLOUD/started ]] && printf ', "lastStartTimestamp": "%s"' "$(<"$CLOUD/started")"
        echo }
    done | paste -sd, | sed 's/.*/[&]/' ;;
"compute instances start"*)
    date +%FT%T.%3N%:z >"$CLOUD/started"
    for vm in "${@:4}"; do
        echo RUNNING >"$CLOUD/vms/$vm"
        [[ $vm == *worker* && -n $BOOT ]] && HOSTNAME=$vm bash "$CLOUD/startup" &>"$CLOUD/$vm.log" &
    done
    [[ $BOOT != briefly ]] || wait ;;
"compute instances stop"*) for vm in "${@:4}"; do echo TERMINATED >"$CLOUD/vms/$vm"; done ;;
"compute ssh"*) grep -q RUNNING "$CLOUD/vms/$3" && cd "$CLOUD/host" && exec bash -c "$command" ;;
"secrets versions add"*) cat >"$CLOUD/secret"; echo "projects/1/secrets/$4/versions/3" ;;
"secrets versions access latest") cat "$CLOUD/secret" ;;
"secrets versions destroy 3") rm "$CLOUD/secret" ;;
"storage cat"* | "storage rm"*) "$2" "$3" ;;
"storage rsync"*) mkdir -p "$4"; cp -r "$3/." "$4" ;;
"storage cp -"*) mkdir -p "${4%/*}"; cat >"$4" ;;
"storage cp"*) mkdir -p "${4%/*}"; cp $3 "$4" ;;
*) exit 2 ;;
esac
"""
STUBS = {
    "gcloud": GCLOUD,
    "pulumi": """echo "pulumi $*" >>"$CLOUD/calls"
        [[ -n $BROKEN && "pulumi $*" =~ $BROKEN ]] && exit 1
        [[ $2 != output ]] || cat "$CLOUD/outputs" """,
    "ssh": 'echo "ssh $*" >>"$CLOUD/calls"; cd "$CLOUD/host"; exec bash -c "${!#}"',
    "poweroff": 'echo TERMINATED >"$CLOUD/vms/$HOSTNAME"; touch "$CLOUD/powered-off"',
    "systemd-run": """until [[ $1 == -- ]]; do
            [[ $1 == --property=EnvironmentFile=* ]] && export "$(<"${1##*=}")"
            shift
        done
        GRADCHORD_HOME=$CLOUD/worker-home GRADCHORD_THREADS=1 exec "${@:2}" """,
    **dict.fromkeys(("sudo", "dpkg", "apt-get", "add-apt-repository", "snap", "pip", "python"), "true"),
    "gradchord": f"""case $1 in
        invite) echo '{INVITE}' ;;
        join) echo "$GRADCHORD_INVITE" >"$CLOUD/joined"; exit 2 ;;
        run) cp -- "${{!#}}" "$CLOUD/job"
            [[ $ENDING == refusal ]] && exit 2
            echo "Starting job"
            [[ $ENDING == never ]] && exec sleep 60
            exit "$ENDING" ;;
        esac""",
}


class FakeCloud:
    def __init__(self, directory, monkeypatch, stack, **changes):
        self.directory, self.monkeypatch, provider = directory, monkeypatch, deploy_stack(stack, **changes)
        self.outputs = provider.exports
        for name in "venv/bin", "vms", "host/gradchord-gcp":
            (directory / name).mkdir(parents=True)
        (directory / "host/gradchord-gcp/venv").symlink_to(directory / "venv")
        for name, body in STUBS.items():
            self.write_stub(name, body)
        for vm in provider.list_resources("Instance"):
            (directory / "vms" / vm["name"]).write_text("TERMINATED\n")
            if script := vm["metadata"].get("startup-script"):
                (directory / "startup").write_text(script.replace("/opt/gradchord", str(directory / "venv")))
        (directory / "outputs").write_text(json.dumps(self.outputs))
        (directory / "calls").touch()
        environment = build_environment(
            directory / "unused",
            PATH=f"{directory / 'venv/bin'}:/usr/bin:/bin",
            CLOUD=str(directory),
            RUNNER_TEMP=str(directory),
            GITHUB_STEP_SUMMARY=str(directory / "summary"),
            GOOGLE_CLOUD_PROJECT="example",
            STACK=stack,
            TRAINING_CONFIG="smoke",
            ENDING="0",
        )
        for name in os.environ.keys() - environment.keys():
            monkeypatch.delenv(name)
        self.set(**environment)
        spec = importlib.util.spec_from_file_location("train", GCP / "train.py")
        self.train = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.train)
        self.train.POLL_SECONDS, self.train.MAX_FAILED_POLLS = 0.02, 5

    def write_stub(self, name, body):
        (path := self.directory / "venv/bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        path.chmod(0o755)

    def set(self, **variables):
        for name, value in variables.items():
            self.monkeypatch.setenv(name, value)

    def run(self, build=False, **variables):
        self.set(**variables)
        if not build:
            (wheel := self.directory / "gradchord-0-py3-none-any.whl").touch()
            self.train.build_wheel = lambda *_: wheel
        return self.train.main(["run"])

    def read(self, name):
        return (self.directory / name).read_text()

    @property
    def statuses(self):
        return {path.read_text().strip() for path in (self.directory / "vms").iterdir()}

    @property
    def results(self):
        [directory] = (self.directory / self.outputs["results"]).iterdir()
        return directory

    @property
    def marker(self):
        return json.loads((self.results / "finished.json").read_text())

    def list_processes(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("CLOUD") == str(self.directory)
            and process.pid != os.getpid()
        ]


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    clouds = []

    def cloud(stack="small", **changes):
        clouds.append(FakeCloud(tmp_path, monkeypatch, stack, **changes))
        return clouds[-1]

    yield cloud
    for process in clouds[0].list_processes() if clouds else ():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_scripts_train_a_real_job(cloud):
    gcp = cloud("tiny", port=find_free_port())
    gcp.write_stub("gradchord", f'exec "{Path(sys.executable).with_name("gradchord")}" "$@"')
    gcp.train.POLL_SECONDS, gcp.train.MAX_FAILED_POLLS = 1, 30
    assert gcp.run(build=True, BOOT="yes") == 0
    assert json.loads((gcp.results / "output/summary.json").read_text())["status"] == "COMPLETED"
    for name in "output/model.safetensors", "output/metrics.jsonl", "coordinator.log", "job.log":
        assert (gcp.results / name).stat().st_size
    assert gcp.marker["status"] == "COMPLETED" and gcp.marker["machine_hours"] > 0
    assert "Machine-hours" in gcp.read("summary") and gcp.statuses == {"TERMINATED"}
    wait_until((gcp.directory / "powered-off").exists, 30)
    [log] = (gcp.directory / gcp.outputs["staging"]).glob("logs/*/*.log")
    assert "the job has ended" in log.read_text()
    assert "gradchord://" not in gcp.read("calls") + log.read_text()
    assert "token=" not in (gcp.results / "coordinator.log").read_text()
    assert not (gcp.directory / "secret").exists()


@pytest.mark.parametrize("changes", [{}, EXTERNAL_COORDINATOR], ids=["vm", "elsewhere"])
def test_shell_syntax_in_a_job_is_not_executed(cloud, changes):
    gcp = cloud(**changes)
    touch = f"touch {gcp.directory}/injected"
    job = f"""{{"name": "$({touch}) `{touch}` '; {touch}; '"}}\n"; {touch} #\nEOF"""
    assert gcp.run(TRAINING_CONFIG=job, COORDINATOR_SSH_KEY="a private key") == 0
    assert gcp.read("job") == job and not (gcp.directory / "injected").exists()
    assert not any(word in gcp.read("calls") for word in ("touch", "private key", "gradchord://"))
    assert ("ssh://train@lab.example.org:2222" in gcp.read("calls")) == bool(changes)


def test_job_file_is_uploaded_with_its_recipe(cloud):
    gcp = cloud()
    gcp.write_stub("gradchord", '[[ $1 != run ]] || cp "${!#}" examples/vae.py "$CLOUD"; echo Starting job')
    assert gcp.run(TRAINING_CONFIG="examples/vae.yaml") == 0
    for name in "vae.yaml", "vae.py":
        assert gcp.read(name) == (ROOT / "examples" / name).read_text()


def test_invalid_inputs_are_rejected_before_startup(cloud):
    gcp = cloud()
    valid_inputs = {"STACK": "small", "KEEP_VM_ALIVE": "false", "TRAINING_CONFIG": "smoke"}
    for name in valid_inputs:
        for raw_value in "tiny; true", "$(true)", "--help", "../main/README.md", "/etc/hostname":
            assert gcp.run(**valid_inputs | {name: raw_value}) == 1
    assert gcp.read("calls") == ""


@pytest.mark.parametrize(
    ("variables", "status", "workers_start"),
    [
        ({"ENDING": "1"}, "FAILED", True),
        ({"ENDING": "refusal"}, "FAILED", False),
        ({"ENDING": "never", "BROKEN": "instances start .*worker"}, "FAILED", True),
        ({"ENDING": "never", "BOOT": "briefly"}, "FAILED", True),
        ({"BROKEN": "compute ssh"}, "FAILED", False),
        ({"BROKEN": "storage rsync"}, "COMPLETED", True),
    ],
    ids=["job fails", "job is refused", "no GPUs to be had", "workers fail", "no SSH", "upload fails"],
)
def test_vms_are_stopped_after_a_failure(cloud, variables, status, workers_start):
    gcp = cloud()
    assert gcp.run(**variables) == 1
    assert gcp.statuses == {"TERMINATED"} and gcp.marker["status"] == status
    assert bool(gcp.marker["problems"]) == (status == "COMPLETED")
    assert ("start gradchord-small-worker" in gcp.read("calls")) == workers_start
    if "BOOT" in variables:
        assert gcp.read("joined").strip() == INVITE and len(list(gcp.results.glob("workers/*"))) == 3
    wait_until(lambda: not gcp.list_processes(), 5)


def test_vms_are_stopped_when_pulumi_fails(cloud):
    gcp = cloud()
    (gcp.directory / "vms/gradchord-small-worker-2").write_text("RUNNING")
    assert gcp.run(BROKEN="pulumi stack select") == 1
    assert gcp.statuses == {"TERMINATED"}


def test_job_is_stopped_before_the_time_limit(cloud):
    gcp = cloud()
    gcp.train.COLLECT_SECONDS = 5 * 3600 - 1
    assert gcp.run(ENDING="never") == 1
    assert gcp.statuses == {"TERMINATED"} and (gcp.results / "coordinator.log").exists()


def test_finish_cleans_up_after_a_killed_run(cloud):
    gcp = cloud()
    gcp.set(ENDING="never")
    with subprocess.Popen([sys.executable, GCP / "train.py", "run"]) as process:
        try:
            wait_until(lambda: gcp.statuses == {"RUNNING"}, 30)
        finally:
            process.send_signal(signal.SIGKILL)
    assert gcp.train.main(["finish"]) == 0
    assert gcp.statuses == {"TERMINATED"} and gcp.marker["status"] == "INTERRUPTED"
    wait_until(lambda: not gcp.list_processes(), 5)
    calls = gcp.read("calls")
    assert gcp.train.main(["finish"]) == 0 and gcp.read("calls") == calls


def test_vms_are_kept_alive_on_request(cloud):
    gcp = cloud("tiny")
    assert gcp.run(KEEP_VM_ALIVE="true", BOOT="briefly") == 0
    wait_until(lambda: not gcp.list_processes(), 5)
    assert gcp.statuses == {"RUNNING"} and gcp.read("joined").strip() == INVITE


def test_machine_hours_count_only_this_run(cloud):
    format_timestamp = "2027-01-04T0{}:00.000-08:00".format
    spans = {"done": ("2:00", "3:30"), "on": ("2:00", "1:00"), "old": ("0:10", "1:00")}
    vms = [
        {
            "name": name,
            "lastStartTimestamp": format_timestamp(start),
            "lastStopTimestamp": format_timestamp(end),
        }
        for name, (start, end) in spans.items()
    ]
    since, now = (datetime(2027, 1, 4, hour, tzinfo=UTC).timestamp() for hour in (10, 12))
    assert cloud("tiny").train.compute_machine_hours([*vms, {"name": "new"}], since, now) == {
        "done": 1.5,
        "on": 2,
    }
