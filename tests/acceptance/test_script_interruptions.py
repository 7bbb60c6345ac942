"""A script's files and log survive pauses, cancellation, signals and crashes."""

import json
import re
import signal
import time
from pathlib import Path

import pytest

from gradchord.coordinator.bucket.presign import UrlSigner
from gradchord.coordinator.service.scheduler import SCHEDULING_SECONDS
from gradchord.tasks import broker
from tests.acceptance.job_specs import SHORT_JOB
from tests.acceptance.process_control import restart_coordinator
from tests.support.processes import wait_until

URL_LIFETIME_SECONDS = 6
# Each attempt appends to starts.txt, and then waits until the file named by its argument exists.
CHECKPOINTING_SCRIPT = """
import json, pathlib, signal, sys, time

def save_checkpoint(*_):
    pathlib.Path("checkpoint.txt").write_text("saved on SIGTERM")
    sys.exit(0)

signal.signal(signal.SIGTERM, save_checkpoint)
with open("starts.txt", "a") as starts:
    starts.write("x")
start_count = len(pathlib.Path("starts.txt").read_text())
print(json.dumps({"start_count": start_count}))
while not pathlib.Path(sys.argv[1]).exists():
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def shared_service(shared_gateway_service):
    return shared_gateway_service


class ScriptJob:
    def __init__(self, service, tmp_path, source=CHECKPOINTING_SCRIPT, **script_keys):
        self.service, self.exit_flag_path = service, tmp_path / "exit"
        (path := tmp_path / "train.py").write_text(f"# {tmp_path.name}\n{source}")
        script = {"path": str(path), "arguments": [str(self.exit_flag_path)], **script_keys}
        self.id = service.submit({"script": script})
        self.output_directory = Path(service.get_job(self.id)["output"])

    def get_log(self):
        rows = self.service.execute_sql("SELECT message FROM logs WHERE job_id = :id ORDER BY id", id=self.id)
        return [message for (message,) in rows]

    def wait_for_start(self, start_count=1):
        wait_until(lambda: json.dumps({"start_count": start_count}) in self.get_log(), 60)

    def wait_for_status(self, status):
        return self.service.wait_for_job(self.id, lambda job: job["status"] == status)

    def send_command(self, name):
        self.service.start_command(name, self.id).wait()

    def run_to_completion(self):
        self.exit_flag_path.touch()
        return self.wait_for_status("COMPLETED")

    def read_output(self, name):
        return (self.output_directory / name).read_text()

    def list_retained_directories(self):
        return list((self.service.settings.home / "leftovers").glob(f"{self.id}*/"))


@pytest.mark.parametrize(("command", "status"), [("pause", "PAUSED"), ("cancel", "CANCELLED")])
def test_stop_request_saves_files(service, tmp_path, command, status):
    service.ensure_workers(1)
    job = ScriptJob(service, tmp_path)
    job.wait_for_start()
    job.send_command(command)
    job.wait_for_status(status)
    assert job.read_output("files/starts.txt") == "x"
    assert job.read_output("files/checkpoint.txt") == "saved on SIGTERM"
    assert json.loads(job.read_output("summary.json"))["status"] == status
    wait_until(lambda: not job.list_retained_directories())


def test_resume_restores_files_and_keeps_earlier_attempt(service, tmp_path):
    service.ensure_workers(1)
    job = ScriptJob(service, tmp_path)
    job.wait_for_start()
    job.send_command("pause")
    job.wait_for_status("PAUSED")
    job.send_command("resume")
    assert job.run_to_completion()["metrics"] == {"start_count": 2}
    assert job.read_output("files/starts.txt") == "xx"
    assert job.read_output("attempts/1/files/starts.txt") == "x"
    assert job.read_output("attempts/1/output.txt") == '{"start_count": 1}\n'


def test_coordinator_shutdown_saves_files(service, tmp_path):
    service.ensure_workers(1)
    job = ScriptJob(service, tmp_path)
    job.wait_for_start()
    service.up_process.send_signal(signal.SIGTERM)
    service.up_process.wait()
    was_saved = (job.output_directory / "files/starts.txt").exists()
    service.start()
    assert was_saved
    assert job.run_to_completion()["metrics"] == {"start_count": 2}


def test_exit_during_coordinator_outage_is_not_rerun(service, tmp_path):
    service.ensure_workers(1)
    job = ScriptJob(service, tmp_path)
    job.wait_for_start()
    service.up_process.send_signal(signal.SIGKILL)
    service.up_process.process.wait()
    job.exit_flag_path.touch()
    service.start()
    assert job.wait_for_status("COMPLETED")["metrics"] == {"start_count": 1}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_worker_shutdown_uploads_files(service, tmp_path, signal_number):
    service.ensure_workers(1)
    job = ScriptJob(service, tmp_path)
    job.wait_for_start()
    service.workers[0].send_signal(signal_number)
    service.workers[0].process.wait(60)
    assert job.read_output("files/checkpoint.txt") == "saved on SIGTERM"
    assert not job.list_retained_directories()
    service.ensure_workers(1)
    assert job.run_to_completion()["metrics"] == {"start_count": 2}


def test_killed_worker_files_are_reported_and_reused(service, tmp_path):
    service.ensure_workers(1)
    job = ScriptJob(service, tmp_path)
    job.wait_for_start()
    service.workers[0].send_signal(signal.SIGKILL)
    service.workers[0].process.wait()  # ensure_workers replaces only a worker that has exited
    warning = service.wait_for_job(job.id, lambda job: job["warning"], 30)["warning"]
    [directory] = job.list_retained_directories()
    assert str(directory / "files") in warning
    assert (directory / "files/starts.txt").read_text() == "x"
    service.ensure_workers(1)
    completed_job = job.run_to_completion()
    assert (completed_job["metrics"], completed_job["warning"]) == ({"start_count": 2}, None)


def test_exit_on_unreachable_worker_is_not_rerun(service, tmp_path):
    service.ensure_workers(1)
    job = ScriptJob(service, tmp_path)
    job.wait_for_start()
    service.workers[0].send_signal(signal.SIGSTOP)
    job.exit_flag_path.touch()
    job.wait_for_status("RECOVERING")
    service.workers[0].send_signal(signal.SIGCONT)
    completed_job = job.wait_for_status("COMPLETED")
    assert (completed_job["metrics"], completed_job["warning"]) == ({"start_count": 1}, None)


def test_files_survive_redis_flush(service, tmp_path):
    service.ensure_workers(1)
    job = ScriptJob(service, tmp_path)
    job.wait_for_start()
    with broker.connect_redis(service.settings.get_broker_url()) as redis:
        redis.flushall()
    job.wait_for_start(2)
    job.run_to_completion()
    assert job.read_output("files/starts.txt") == "xx"


def test_failed_script_log_is_complete_and_isolated(service, tmp_path):
    service.ensure_workers(1)
    failing_job = ScriptJob(
        service, tmp_path, "for index in range(800): print('line', index)\nraise KeyError('last')"
    )
    (next_directory := tmp_path / "next").mkdir()
    next_job = ScriptJob(service, next_directory)
    next_job.wait_for_start()
    wait_until(lambda: "KeyError: 'last'" in failing_job.get_log(), 20)
    numbered_lines = [line for line in failing_job.get_log() if line.startswith("line ")]
    assert numbered_lines == [f"line {index}" for index in range(800)]
    assert not [line for line in next_job.get_log() if line.startswith(("line ", "KeyError"))]


def test_every_log_line_is_stored_or_counted_as_dropped(service, tmp_path):
    service.ensure_workers(1)
    job = ScriptJob(
        service, tmp_path, "for index in range(30_000): print('line', index)\nraise KeyError('last')"
    )
    wait_until(lambda: "KeyError: 'last'" in job.get_log(), 60)
    next_index = 0
    for line in job.get_log():
        if marker := re.match(r"\[([\d,]+) lines? dropped: ", line):
            next_index += int(marker[1].replace(",", ""))
        elif line.startswith("line "):
            assert line == f"line {next_index}"
            next_index += 1
    assert next_index == 30_000


def shorten_url_lifetimes():
    """Ignore the requested lifetime, as temporary credentials do."""
    sign_url = UrlSigner.sign_url

    def sign_short_lived_url(self, method, key, headers, _):
        return sign_url(self, method, key, headers, URL_LIFETIME_SECONDS)

    UrlSigner.sign_url = sign_short_lived_url


def test_member_script_outlives_presigned_urls(service, tmp_path):
    service.ensure_workers(0)
    restart_coordinator(service, shorten_url_lifetimes)
    service.add_member(service.create_invite("Ada"), GRADCHORD_ALLOW_CODE="1")
    job = ScriptJob(service, tmp_path, on_members=True)
    job.wait_for_start()
    time.sleep(URL_LIFETIME_SECONDS + 1)
    job.run_to_completion()
    assert job.read_output("files/starts.txt") == "x"
    assert service.execute_sql("SELECT count(*) FROM work_units WHERE job_id = :id", id=job.id) == [(1,)]
    restart_coordinator(service)


def test_member_files_are_not_restored_on_other_workers(service, tmp_path):
    service.ensure_workers(0)
    service.add_member(service.create_invite("Bo"), GRADCHORD_ALLOW_CODE="1")
    job = ScriptJob(service, tmp_path, on_members=True)
    job.wait_for_start()
    job.send_command("pause")
    job.wait_for_status("PAUSED")
    service.ensure_workers(0)
    service.ensure_workers(1)
    job.send_command("resume")
    assert job.run_to_completion()["metrics"] == {"start_count": 1}
    assert job.read_output("attempts/1/files/checkpoint.txt") == "saved on SIGTERM"


def test_higher_priority_job_does_not_preempt_a_script(service, tmp_path):
    service.ensure_workers(1)
    script_job = ScriptJob(service, tmp_path)
    script_job.wait_for_start()
    priority_id = service.submit(SHORT_JOB | {"priority": 1})
    time.sleep(10 * SCHEDULING_SECONDS)
    assert service.get_job(priority_id)["status"] == "QUEUED"

    assert script_job.run_to_completion()["metrics"] == {"start_count": 1}
    service.wait_for_completion(priority_id)
