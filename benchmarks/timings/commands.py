"""Timing each command in a new interpreter. A read-only command reports the median of three runs."""

import json
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from typer.main import get_command

from benchmarks.timings.seed_data import GENERATED_IMAGES, TINY_JOB, TRIALS, SeededService
from benchmarks.timings.timer import Timer
from gradchord.coordinator.cli import app
from tests.support.processes import BIN, ManagedProcess, build_environment, wait_until

REPEAT_COUNT = 3


def list_names() -> set[str]:
    return {"--help", *get_command(app).commands}


def time_first_commit(service: SeededService, timer: Timer, output: str, condition: str) -> None:
    """Time the default GAN on a directory of photos, with the default workers and Flower."""
    query = "SELECT committed_at FROM iterations JOIN jobs ON id = job_id WHERE output = :output ORDER BY 1"
    start_time = time.time()
    with _run_in_background(
        service, "run", "--set=dataset=photos", "--epochs=1000", f"--output={output}"
    ) as run:
        run.wait_for_output("joined")
        (committed_at,), *_ = wait_until(
            lambda: service.execute_sql(query, output=str(service.directory / output))
        )
        run.send_signal(signal.SIGINT)
        run.wait(130)
    timer.record_duration(
        "run", f"`run`, to its first commit, {condition}", committed_at.timestamp() - start_time
    )


def time_sweep(service: SeededService, timer: Timer) -> None:
    service.ensure_workers(2)
    grid = {"hyperparameters.seed": list(range(TRIALS * service.scale))}
    (service.directory / "seeds.json").write_text(json.dumps({"job": TINY_JOB, "grid": grid}))
    _time_command(service, timer, "sweep FILE", FILE="seeds.json", suffix=", of a tiny job on two workers")
    service.ensure_workers(0)


def time_with_service(service: SeededService, timer: Timer) -> None:
    time_command = partial(
        _time_command, service, timer, JOB=service.job_id, SWEEP=service.sweep_id, NAME="Ada"
    )
    for template in "--help", "token", "status", "status JOB", "status SWEEP", "logs JOB", "members":
        time_command(template, repeat_count=REPEAT_COUNT)
    time_command("members --csv")
    time_command("doctor")
    time_command("approve CODE", CODE=service.execute_sql("SELECT code FROM applicants")[0].code)
    invite = time_command("invite NAME").strip()
    with _run_in_background(
        service, "join", home=service.directory / "member", GRADCHORD_INVITE=invite
    ) as worker:
        timer.time_call("join", "`join`, until it serves", partial(worker.wait_for_output, " serves "))
    time_command("pardon NAME")
    time_command("revoke NAME")
    job_id = time_command("submit FILE", FILE="smoke").split()[1]
    time_command("pause JOB", JOB=job_id)
    service.wait_for_job(job_id, lambda job: job["status"] == "PAUSED")
    time_command("resume JOB", JOB=job_id)
    time_command("cancel JOB", JOB=job_id)
    service.wait_for_job(job_id, lambda job: job["status"] == "CANCELLED")
    time_command("invite --roster FILE --output OUT", FILE="next-class.csv", OUT="more-invites.csv")


def time_without_service(service: SeededService, timer: Timer) -> None:
    time_command = partial(_time_command, service, timer, DIR="first", FILE="backup.zip")
    time_command("status", suffix=", while no coordinator runs")
    time_command("generate DIR --count N", N=GENERATED_IMAGES * service.scale)
    time_command("export DIR")
    time_command("backup FILE")
    time_command("restore FILE", home=service.directory / "restored")
    with _run_in_background(service, "up", *service.flags) as up:
        timer.time_call("up", "`up`, until it is ready", partial(up.wait_for_output, "Ready."))
        up.send_signal(signal.SIGINT)
        up.wait()


def _time_command(
    service: SeededService,
    timer: Timer,
    template: str,
    *,
    suffix: str = "",
    repeat_count: int = 1,
    home: Path | None = None,
    **values: object,
) -> str:
    """Run `template` with its uppercase placeholders replaced by `values`, and return its stdout."""
    arguments = [str(values.get(word, word)) for word in template.split()]
    environment = build_environment(home or service.settings.home)

    def run() -> str:
        command = [BIN / "gradchord", *arguments]
        completed = subprocess.run(
            command, cwd=service.directory, env=environment, capture_output=True, text=True
        )
        assert completed.returncode == 0, (template, completed.stdout, completed.stderr)
        return completed.stdout

    return timer.time_call(arguments[0], f"`{template}`{suffix}", run, repeat_count)


@contextmanager
def _run_in_background(
    service: SeededService, *arguments: str, home: Path | None = None, **env: str
) -> Iterator[ManagedProcess]:
    environment = build_environment(home or service.settings.home, **env)
    process = ManagedProcess([BIN / "gradchord", *arguments], service.directory, environment)
    try:
        yield process
    finally:
        process.kill()
