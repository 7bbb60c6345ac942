"""One run on GCP. `run` does all of it; `finish` cleans up after a `run` that was killed.

The inputs are the variables STACK, KEEP_VM_ALIVE and TRAINING_CONFIG. See docs/cloud.md.
"""

import io
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

GCP_DIRECTORY = Path(__file__).resolve().parent
CHECKOUT = GCP_DIRECTORY.parents[1]
POLL_SECONDS = 20.0
MAX_FAILED_POLLS = 10
"""The number of consecutive polls that may find no coordinator, or no worker."""
COLLECT_SECONDS = 600
"""Reserved from maxHours, to fetch the results before the coordinator's VM is stopped."""
# Without lingering, systemd removes PostgreSQL's shared memory as each SSH session ends.
PREPARE_VM = (
    'sudo loginctl enable-linger "$(id -un)" && { dpkg -s python3.15-venv >/dev/null 2>&1 || '
    "{ sudo add-apt-repository -y ppa:deadsnakes/ppa && "
    "sudo apt-get -o DPkg::Lock::Timeout=300 install -y python3.15-venv; }; }"
)


class DeploymentError(Exception):
    pass


@dataclass
class Run:
    """The state that `finish` requires, saved after each change."""

    id: str
    stack: str
    keep: bool
    start_time: float
    outputs: dict[str, Any] = field(default_factory=dict)
    has_results: bool = False
    invite_version: str = ""
    status: str = "INTERRUPTED"

    @staticmethod
    def get_path() -> Path:
        return Path(os.environ.get("RUNNER_TEMP") or CHECKOUT / "runs", "gcp-run.json")

    def update(self, **fields: Any) -> None:
        vars(self).update(fields)
        self.get_path().parent.mkdir(exist_ok=True)
        (temporary_path := self.get_path().with_suffix(".new")).write_text(json.dumps(asdict(self)))
        temporary_path.replace(self.get_path())


def run_command(*command: str | Path, stdin_bytes: bytes = b"", **options: Any) -> str:
    """Run `command` without a shell, and return its stdout."""
    options = {"stdout": subprocess.PIPE, "timeout": 1800} | options
    try:
        output = subprocess.run(command, input=stdin_bytes, check=True, **options).stdout
    except (subprocess.SubprocessError, OSError) as error:
        raise DeploymentError(str(error)) from None
    return (output or b"").decode(errors="replace").strip()


def run_gcloud(*arguments: str | Path, **options: Any) -> str:
    return run_command(
        "gcloud", *arguments, f"--project={os.environ['GOOGLE_CLOUD_PROJECT']}", "--quiet", **options
    )


def run_ssh(run: Run, command: str, **options: Any) -> str:
    coordinator, flags = run.outputs["coordinator"], ["-T", "-oServerAliveInterval=15", "-oConnectTimeout=30"]
    if vm := coordinator.get("vm"):
        tunnel = f"--zone={run.outputs['zone']}", "--tunnel-through-iap", "--ssh-key-expire-after=1d"
        flags = [f"--ssh-flag={flag}" for flag in flags]
        return run_gcloud("compute", "ssh", vm, *tunnel, *flags, f"--command={command}", **options)
    with TemporaryDirectory() as directory:
        for option, variable in ("IdentityFile", "SSH_KEY"), ("UserKnownHostsFile", "KNOWN_HOSTS"):
            if text := os.environ.get(f"COORDINATOR_{variable}"):
                (path := Path(directory, option)).touch(0o600)
                path.write_text(text + "\n")
                flags.append(f"-o{option}={path}")
        flags += "-oBatchMode=yes", "-oStrictHostKeyChecking=yes"
        return run_command("ssh", *flags, f"ssh://{coordinator['ssh']}", command, **options)


def run_coordinator_step(run: Run, step: str, **options: Any) -> str:
    return run_ssh(run, shlex.join(["bash", f"gradchord-gcp/{run.id}/coordinator.sh", step]), **options)


def list_instances(run: Run) -> list[dict[str, Any]]:
    """By label, so that those of a partially created stack are found too."""
    label = f"--filter=labels.gradchord-stack={run.stack}"
    return list(json.loads(run_gcloud("compute", "instances", "list", label, "--format=json", timeout=120)))


def stop_instances(run: Run, *flags: str, excluded_name: str | None = None) -> None:
    active_vms = [
        vm for vm in list_instances(run) if vm["status"] != "TERMINATED" and vm["name"] != excluded_name
    ]
    for zone in {vm["zone"] for vm in active_vms}:
        names = [vm["name"] for vm in active_vms if vm["zone"] == zone]
        run_gcloud("compute", "instances", "stop", *names, f"--zone={zone.rpartition('/')[2]}", *flags)


@contextmanager
def collect_errors(problems: list[str]) -> Iterator[None]:
    """Print a failure and append it to `problems`, so that the next step still runs."""
    try:
        yield
    except DeploymentError as error:
        print(error, file=sys.stderr)
        problems.append(str(error))


def build_job_files(training_config: str, tracked_files: list[str]) -> dict[str, str]:
    """`job` holds what follows `gradchord run`."""
    if training_config in tracked_files or training_config in (
        path.stem for path in CHECKOUT.glob("config/presets/*.yaml")
    ):
        return {"job": training_config}
    if training_config.startswith("{") or ": " in training_config:
        return {"job": "training.yaml", "source/training.yaml": training_config}
    raise DeploymentError(
        f"TRAINING_CONFIG: {training_config!r} is not a preset, a file that git tracks, or a job in JSON."
    )


def build_wheel(directory: Path, tracked_files: list[str]) -> Path:
    """Build from a copy of `tracked_files`: setuptools would package stale files of the checkout's build/."""
    source = directory / "source"
    for name in tracked_files:
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (CHECKOUT / name).copy(source / name)
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={directory}", source)
    return next(directory.glob("*.whl"))


def build_archive(wheel: Path, tracked_files: list[str], texts: dict[str, str]) -> bytes:
    """The tracked files go along, as a job may name a recipe or data among them."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as tar:
        tar.add(wheel, wheel.name)
        tar.add(GCP_DIRECTORY / "coordinator.sh", "coordinator.sh")
        for name in tracked_files:
            if (CHECKOUT / name).exists():
                tar.add(CHECKOUT / name, f"source/{name}", recursive=False)
        for name, text in texts.items():
            (entry := tarfile.TarInfo(name)).size = len(text.encode())
            tar.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()


def deploy_stack(run: Run) -> None:
    # The state holds no secret, so its passphrase may be empty.
    env = {"PULUMI_CONFIG_PASSPHRASE": "", "PULUMI_PYTHON_CMD": sys.executable} | dict(os.environ)

    def run_pulumi(*arguments: str, **options: Any) -> str:
        return run_command(
            "pulumi",
            *arguments,
            f"--stack={run.stack}",
            "--non-interactive",
            cwd=GCP_DIRECTORY,
            env=env,
            **options,
        )

    run_pulumi("stack", "select", "--create")
    stop_instances(
        run
    )  # any that were kept alive must boot again, for the new code and a full allowance of hours
    run_pulumi("up", "--yes", "--refresh", "--skip-preview", stdout=None)
    run.update(outputs=json.loads(run_pulumi("stack", "output", "--json")))


def start_coordinator(run: Run) -> None:
    if vm := run.outputs["coordinator"].get("vm"):
        run_gcloud("compute", "instances", "start", vm, f"--zone={run.outputs['zone']}")
        for _ in range(MAX_FAILED_POLLS):
            with collect_errors([]):
                run_ssh(run, PREPARE_VM, stdout=None)
                return
            time.sleep(POLL_SECONDS)
        raise DeploymentError(f"{vm} cannot be prepared over SSH.")


def run_training(run: Run, wheel: Path, tracked_files: list[str], job: dict[str, str]) -> None:
    outputs, coordinator = run.outputs, run.outputs["coordinator"]
    seconds = int(outputs["max_seconds"]) - COLLECT_SECONDS
    deadline = time.monotonic() + seconds
    start_coordinator(run)
    settings = {"settings": f"{coordinator['host']} {int(coordinator['port'])} {seconds}\n"}
    directory = shlex.quote(f"gradchord-gcp/{run.id}")
    unpack = f"umask 077 && mkdir -p {directory} && tar -xmf - --no-same-owner -C {directory}"
    run_ssh(run, unpack, stdin_bytes=build_archive(wheel, tracked_files, job | settings))
    run.update(has_results=True)
    invite = run_coordinator_step(run, "start").rpartition("\n")[2]

    add = "secrets", "versions", "add", outputs["secret"], "--data-file=-", "--format=value(name)"
    run.update(invite_version=run_gcloud(*add, stdin_bytes=invite.encode()).rpartition("/")[2])
    run_gcloud("storage", "cp", wheel, f"gs://{outputs['staging']}/{wheel.name}")
    order = f"{run.id} {json.dumps(run.keep)} {wheel.name}\n"
    run_gcloud("storage", "cp", "-", f"gs://{outputs['staging']}/order", stdin_bytes=order.encode())
    with collect_errors([]):  # a zone may be short of GPUs, and the job can do with fewer
        run_gcloud("compute", "instances", "start", *outputs["workers"], f"--zone={outputs['zone']}")
    wait_for_job(run, deadline)


def wait_for_job(run: Run, deadline: float) -> None:
    failed_polls, state = 0, "running"
    while state == "running":
        if time.monotonic() > deadline:
            raise DeploymentError("The job did not end within the stack's maxHours.")
        if (failed_polls := failed_polls + 1) > MAX_FAILED_POLLS:
            raise DeploymentError("No worker is running, or the coordinator does not answer.")
        time.sleep(POLL_SECONDS)
        with collect_errors([]):
            state, _, last_line = run_coordinator_step(run, "poll", timeout=120).partition("\n")
            count = sum(
                vm["name"] in run.outputs["workers"] and vm["status"] == "RUNNING"
                for vm in list_instances(run)
            )
            print(f"[{count} workers on] {last_line}", flush=True)
            failed_polls = 0 if count else failed_polls
    if state != "0":
        raise DeploymentError(f"The job did not complete (exit status: {state}). See coordinator.log.")


def compute_machine_hours(vms: list[dict[str, Any]], since: float, now: float) -> dict[str, float]:
    """From Compute Engine's own record of each VM's latest start and stop."""
    hours = {}
    for vm in vms:
        started, stopped = (
            datetime.fromisoformat(vm[key]).timestamp() if key in vm else 0
            for key in ("lastStartTimestamp", "lastStopTimestamp")
        )
        if started >= since:
            hours[vm["name"]] = round(((stopped if stopped >= started else now) - started) / 3600, 3)
    return hours


def finish_run(run: Run) -> bool:
    """Attempt each step even if an earlier one failed. The GPUs stop first, as they cost the most."""
    problems: list[str] = []
    outputs, hours = run.outputs, {}
    results_url = f"gs://{outputs['results']}/{run.id}" if outputs else None
    if not run.keep:
        with collect_errors([]):
            stop_instances(run, "--async", excluded_name=outputs.get("coordinator", {}).get("vm"))
    if run.has_results:
        with collect_errors(problems), TemporaryDirectory() as directory:
            (results := Path(directory, "results")).mkdir()
            with (archive := Path(directory, "results.tar")).open("wb") as file:
                run_coordinator_step(run, "collect", stdout=file)
            run_command("tar", "-xf", archive, "-C", results)
            run_gcloud("storage", "rsync", results, f"{results_url}", "--recursive")
            run.update(has_results=False)
    is_final_state = run.keep
    if not run.keep:
        with collect_errors(problems):
            stop_instances(run)
            is_final_state = True
    if run.invite_version:
        with collect_errors([]):  # a worker that boots without an order powers off
            run_gcloud("storage", "rm", f"gs://{outputs['staging']}/order")
        with collect_errors([]):  # a worker that never booted left no log
            run_gcloud(
                "storage", "cp", f"gs://{outputs['staging']}/logs/{run.id}/*", f"{results_url}/workers/"
            )
        with collect_errors([]):  # the invite has ended with its job, but each version is billed
            run_gcloud("secrets", "versions", "destroy", run.invite_version, f"--secret={outputs['secret']}")
    with collect_errors(problems):
        hours = compute_machine_hours(list_instances(run), run.start_time, time.time())
    total = round(sum(hours.values()), 3)
    if results_url:
        marker = {"status": run.status, "problems": problems, "machine_hours": total, "machines": hours}
        with collect_errors(problems):
            run_gcloud(
                "storage",
                "cp",
                "-",
                f"{results_url}/finished.json",
                stdin_bytes=json.dumps(marker, indent=2).encode(),
            )
    vm_status = (
        "left running until maxHours" if run.keep else "stopped" if is_final_state else "MAY STILL BE RUNNING"
    )
    lines = [f"{run.status} on {run.stack}", f"Results: {results_url or 'none'}", f"VMs: {vm_status}"]
    lines += f"Machine-hours: {total:.2f}", *(f"{name}: {vm_hours:.2f}" for name, vm_hours in hours.items())
    print(report := "".join(f"- {line}\n" for line in lines))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        Path(summary).write_text(report)
    if not problems:
        run.get_path().unlink()
    return not problems


def run_all() -> bool:
    stack, keep = os.environ.get("STACK", ""), os.environ.get("KEEP_VM_ALIVE") or "false"
    stacks = sorted(path.name.split(".")[1] for path in GCP_DIRECTORY.glob("Pulumi.*.yaml"))
    if stack not in stacks:
        raise DeploymentError(f"STACK should be one of {', '.join(stacks)}.")
    if keep not in ("true", "false"):
        raise DeploymentError("KEEP_VM_ALIVE should be true or false.")
    tracked_files = run_command("git", "ls-files", "-z", cwd=CHECKOUT).split("\0")[:-1]
    job = build_job_files(os.environ.get("TRAINING_CONFIG", "").strip(), tracked_files)
    run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    with TemporaryDirectory() as directory:
        wheel = build_wheel(Path(directory), tracked_files)
        (run := Run(run_id, stack, keep == "true", time.time())).update()
        try:
            deploy_stack(run)
            run_training(run, wheel, tracked_files, job)
            run.update(status="COMPLETED")
        except DeploymentError:
            run.update(status="FAILED")
            raise
        finally:
            is_clean = finish_run(run)
    return is_clean


def main(arguments: list[str]) -> int:
    try:
        if not os.environ.get("GOOGLE_CLOUD_PROJECT"):
            raise DeploymentError("Set GOOGLE_CLOUD_PROJECT.")
        if arguments == ["run"]:
            return 0 if run_all() else 1
        if arguments == ["finish"]:
            return (
                0
                if not Run.get_path().exists() or finish_run(Run(**json.loads(Run.get_path().read_text())))
                else 1
            )
        raise DeploymentError(__doc__)
    except DeploymentError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
