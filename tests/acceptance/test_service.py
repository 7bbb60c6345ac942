"""The job queue of `up`: scheduling, job control, restarts, and limits on stored rows."""

import signal
from contextlib import closing
from pathlib import Path

from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.log_store import MAX_RETAINED_LINES, LogStore
from gradchord.coordinator.postgres.members import MAX_RETAINED_FINDINGS, Finding, MemberRepository, Person
from tests.acceptance.job_specs import ENDLESS_JOB, SHORT_JOB


def test_jobs_are_scheduled_by_priority_and_worker_quota(service):
    service.ensure_workers(2)
    single_worker_job = ENDLESS_JOB | {"resources": {"workers": 1}}
    first_id, second_id = service.submit(single_worker_job), service.submit(single_worker_job)
    service.wait_for_iterations(first_id)
    service.wait_for_iterations(second_id)
    third_id = service.submit(ENDLESS_JOB)
    service.wait_for_job(third_id, lambda job: "waiting for its turn" in job["note"])
    assigned_job_ids = [str(worker["job_id"]) for worker in service.call_api("/api/cluster/workers")["items"]]
    assert sorted(assigned_job_ids) == sorted([first_id, second_id])

    priority_job = service.run_json_command(
        "submit", "smoke", "--priority=1", "--set=resources.workers=1", "--wait"
    )
    assert priority_job["status"] == "COMPLETED"
    third_job = service.get_job(third_id)
    assert (third_job["status"], third_job["iteration"]) == ("QUEUED", 0)
    assert "Specify an ID" in service.start_command("pause").wait(2).output

    assert service.run_json_command("pause", first_id)["id"] == first_id
    paused_job = service.wait_for_job(first_id, lambda job: job["status"] == "PAUSED")
    service.wait_for_iterations(third_id)
    service.run_json_command("cancel", second_id)
    service.run_json_command("resume", first_id)
    assert service.wait_for_iterations(first_id)["iteration"] > paused_job["iteration"]
    cancelled_job = service.wait_for_job(second_id, lambda job: job["status"] == "CANCELLED")
    assert Path(cancelled_job["output"], "model.safetensors").exists()
    assert service.send_request("POST", f"/api/jobs/{second_id}/resume").status == 409
    assert [job["id"] for job in service.run_json_command("status")["jobs"][:2]] == [first_id, third_id]

    comparison = service.call_api("/api/experiments/compare", {"run_ids": [second_id, third_id]})
    assert comparison["differing"] == ["resources.workers"]
    assert all(run["curve"] for run in comparison["runs"])
    prometheus_text = service.send_request("GET", "/metrics").data.decode()
    assert 'gradchord_worker_demand{queue="cpu"} 2.0' in prometheus_text  # ceil((1 + 4) / 3 queues)
    assert f'gradchord_job_iteration{{job_id="{first_id}",name="job"}}' in prometheus_text


def test_unschedulable_job_reports_reason_and_blocks_no_other(service):
    service.ensure_workers(2)
    for resources, note in (
        ({"gpus_per_worker": 2}, "needs 2 GPUs"),
        ({"memory_gb": 9000}, "9000 GB of memory"),
    ):
        job_id = service.submit(SHORT_JOB | {"resources": resources})
        service.wait_for_job(job_id, lambda job, note=note: note in job["note"])
    service.wait_for_completion(service.submit(SHORT_JOB))
    assert "needs 2 GPUs" in service.start_command("status").wait().output


def test_invalid_job_is_rejected_or_fails_in_isolation(service):
    response = service.send_request("POST", "/api/jobs", {"hyperparameters": {"epoch": 3}})
    assert response.status == 422
    assert response.json() == {"detail": "hyperparameters: unknown key 'epoch'. Did you mean 'epochs'?"}
    failed_job = service.wait_for_job(
        service.submit({"dataset": "./missing"}), lambda job: job["status"] == "FAILED"
    )
    assert "there is no directory" in failed_job["note"]
    assert "unknown model 'mpl'" in service.start_command("submit", "--set=model=mpl").wait(2).output


def test_jobs_resume_after_sigterm_and_sigkill(service):
    service.ensure_workers(2)
    job_id = service.submit(ENDLESS_JOB)
    for signal_number, exit_status in (signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL):
        service.wait_for_iterations(job_id)
        service.up_process.send_signal(signal_number)
        service.up_process.wait(exit_status)
        assert "no coordinator is running it" in service.run_json_command("status", job_id)["note"]
        service.start()
    service.wait_for_iterations(job_id)


def test_log_lines_are_limited_per_source(service):
    with closing(Database(service.settings.get_database_url())) as database:
        log_store = LogStore(database)
        for source, line_count in (
            ("coordinator", 1),
            ("worker", MAX_RETAINED_LINES),
            ("worker", 2),
            ("worker", 3),
        ):
            for index in range(line_count):
                log_store.add_entry("verbose-job", source, "INFO", str(index))
            log_store.save()
        coordinator_entry, marker, *worker_entries = log_store.read("verbose-job", 0, 2 * MAX_RETAINED_LINES)
    assert coordinator_entry.source == "coordinator"
    assert marker.message.startswith("[5 lines dropped: ")
    assert (worker_entries[0].message, len(worker_entries)) == ("5", MAX_RETAINED_LINES)


def test_only_passed_findings_are_limited(service):
    service.ensure_workers(0)
    job_id, iterations = service.submit(SHORT_JOB), range(MAX_RETAINED_FINDINGS + 5)
    findings = [
        Finding("bo", job_id, iteration, kind) for iteration in iterations for kind in ("rejected", "passed")
    ]
    with closing(Database(service.settings.get_database_url())) as database:
        members = MemberRepository(database)
        members.invite_people([Person("Bo")], lambda _: None, own=False, renew=False)
        members.record_findings(findings)
    rows = service.execute_sql(
        "SELECT kind, min(iteration), count(*) FROM findings GROUP BY kind ORDER BY kind"
    )
    assert rows == [("passed", 5, MAX_RETAINED_FINDINGS), ("rejected", 0, len(iterations))]
