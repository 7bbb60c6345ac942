"""The REST and WebSocket API of `up`: streams, artifacts, authorization and input validation."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.members import MemberRepository, Person
from tests.acceptance.job_specs import SHORT_JOB, SYNTHETIC_SAMPLE_COUNT
from tests.acceptance.process_control import restart_coordinator
from tests.support.processes import BIN, wait_until

DEMO_JOB_JSON = (
    b'{"name": "mnist-ddp-demo", "framework": "pytorch", "model": "mlp", "dataset": "synthetic", '
    b'"resources": {"workers": 4, "gpus_per_worker": 0}, '
    b'"distributed": {"strategy": "data_parallel", "backend": "gloo"}, '
    b'"hyperparameters": {"batch_size": 64, "lr": 0.001, "epochs": 2}, '
    b'"checkpointing": {"enabled": true, "every_n_steps": 200, "store": "local"}, '
    b'"compression": {"enabled": false}}'
)


def create_member_secret(service, name):
    invitations = []
    with closing(Database(service.settings.get_database_url())) as database:
        MemberRepository(database).invite_people([Person(name)], invitations.extend, own=False, renew=False)
    [(_, secret)] = invitations
    return secret


def open_stream(service, path, token=None, **options):
    headers = {"Authorization": f"Bearer {token or service.settings.get_api_token()}"}
    url = service.settings.get_web_url().replace("http", "ws") + path
    # A client with a full queue stops reading, and then takes ten seconds to close.
    return connect(url, additional_headers=headers, proxy=None, max_queue=None, **options)


def list_artifact_urls(service, job_id):
    artifacts = service.call_api(f"/api/experiments/{job_id}")["artifacts"]["items"]
    return {artifact["path"]: artifact["url"] for artifact in artifacts}


def test_job_survives_worker_kill_and_stream_resumes_without_gaps(service, hold):
    restart_coordinator(service, hold.install)
    service.ensure_workers(3)
    hold.set_limit(5)
    job_id = service.submit(DEMO_JOB_JSON)
    events = []
    with open_stream(service, f"/api/jobs/{job_id}/stream") as stream:
        while not any(event["type"] == "metric" for event in events):
            events.append(json.loads(stream.recv(60)))
    service.workers.pop().kill()
    [(iteration_at_kill,)] = service.execute_sql("SELECT iteration FROM jobs WHERE id = :id", id=job_id)
    hold.release()
    with open_stream(service, f"/api/jobs/{job_id}/stream?after={events[-1]['cursor']}") as stream:
        events += map(json.loads, stream)

    job = service.wait_for_completion(job_id)
    metric_events = [event for event in events if event["type"] == "metric"]
    assert iteration_at_kill < job["iteration"]
    assert list(dict.fromkeys(event["step"] for event in metric_events)) == list(
        range(1, job["iteration"] + 1)
    )
    assert metric_events[-1]["loss"] < metric_events[0]["loss"]
    assert min(event["throughput"] for event in metric_events) > 0
    assert metric_events[-1]["metrics"]["accuracy"] == job["metrics"]["accuracy"] > 0.9
    statuses = [event["status"] for event in events if event["type"] == "state"]
    assert statuses == ["QUEUED", "RUNNING", "COMPLETED"]
    assert {event["type"] for event in events} == {"metric", "resource", "log", "state"}
    summary = json.loads(Path(job["output"], "summary.json").read_text())
    assert summary["samples_seen"] == 2 * SYNTHETIC_SAMPLE_COUNT

    metrics_path = f"/api/jobs/{job_id}/metrics"
    points = service.call_api(f"{metrics_path}?start=3&end=10")["items"]
    window_means = service.call_api(f"{metrics_path}?start=3&end=10&window=4")["items"]
    assert [point["step"] for point in window_means] == [6, 10]
    assert window_means[0]["loss"] == pytest.approx(sum(point["loss"] for point in points[:4]) / 4)
    sampled_steps = {point["step"] for point in service.call_api(f"{metrics_path}?points=5")["items"]}
    assert {1, job["iteration"]} <= sampled_steps
    log_entries = service.call_api(f"/api/jobs/{job_id}/logs")["items"]
    assert any(
        "Joining job" in entry["message"] and entry["source"].startswith("cpu-") for entry in log_entries
    )
    assert "Joining job mnist-ddp-demo" in service.start_command("logs", job_id).wait().output


def test_only_result_files_are_served_as_artifacts(service):
    service.ensure_workers(1)
    job = service.wait_for_completion(service.submit(SHORT_JOB))
    model_url = list_artifact_urls(service, job["id"])["model.safetensors"]
    assert (
        service.send_request("GET", model_url).data == Path(job["output"], "model.safetensors").read_bytes()
    )
    Path(job["output"], "private.txt").write_text("not a result")
    for path in (
        "private.txt",
        "samples/%2e%2e/private.txt",
        "%2e%2e/%2e%2e/home/servers.json",
        "%2fetc%2fpasswd",
        "%00",
    ):
        assert service.send_request("GET", f"/api/experiments/{job['id']}/artifacts/{path}").status == 404


def test_old_job_serves_no_artifacts_from_reused_output_directory(service, tmp_path):
    service.ensure_workers(1)
    (job_path := tmp_path / "job.json").write_text(json.dumps(SHORT_JOB))
    output_directory = tmp_path / "output"

    def run_job():
        job = service.run_json_command("submit", job_path, f"--output={output_directory}", "--wait")
        assert (job["status"], Path(job["output"])) == ("COMPLETED", output_directory)
        return job["id"]

    old_id = run_job()
    old_urls = list_artifact_urls(service, old_id)
    assert {"model.safetensors", "summary.json"} <= old_urls.keys()
    assert {service.send_request("GET", url).status for url in old_urls.values()} == {200}
    shutil.rmtree(output_directory)
    new_id = run_job()

    assert list_artifact_urls(service, old_id) == {}
    assert {service.send_request("GET", url).status for url in old_urls.values()} == {404}
    new_model_url = list_artifact_urls(service, new_id)["model.safetensors"]
    assert (
        service.send_request("GET", new_model_url).data
        == (output_directory / "model.safetensors").read_bytes()
    )


def test_every_route_requires_token_and_same_origin(service):
    service.ensure_workers(0)
    job_id = service.submit(SHORT_JOB)
    routes = [
        (method.upper(), path.format(id=job_id, run_id=job_id, path="summary.json"))
        for path, methods in service.call_api("/openapi.json")["paths"].items()
        for method in methods
    ]
    assert len(routes) > 18
    count_query = "SELECT count(*), count(wanted) FROM jobs"
    initial_counts = service.execute_sql(count_query)
    for method, path in [*routes, ("GET", "/openapi.json"), ("GET", "/api/welcome")]:
        body = SHORT_JOB if method == "POST" else None
        assert service.send_request(method, path, body, Authorization="").status == 401, path
        assert service.send_request(method, path, body, token="wrong").status == 401, path
        for origin in "http://example.org", "null", "http://127.0.0.1:1":
            assert service.send_request(method, path, body, Origin=origin).status == 403, path
    assert service.execute_sql(count_query) == initial_counts
    for path in f"/api/jobs/{job_id}/stream", "/api/cluster/stream":
        for options in {"token": "wrong"}, {"origin": "http://example.org"}:
            with pytest.raises(InvalidStatus, match="403"), open_stream(service, path, **options):
                pass
    assert service.send_request("GET", "/api/jobs", Origin=service.settings.get_web_url()).status == 200


def test_oversized_and_unstorable_json_is_rejected(service):
    assert service.send_request("POST", "/api/jobs", b" " * 70_000).status == 413
    assert service.send_request("POST", "/api/jobs", b"[" * 60_000).status == 422
    for value in rb'"\u0000"', rb'"\ud800"', b"NaN":
        body = b'{"model": {"name": "mlp", "x": %s}}' % value
        assert service.send_request("POST", "/api/jobs", body).status == 422


def test_member_responses_omit_models_paths_and_destinations(service):
    service.ensure_workers(1)
    secret = create_member_secret(service, "Ada")
    (private_directory := service.directory / "classified").mkdir()
    recipe_source = "from gradchord.models.classifiers import Mlp\nclass Custom(Mlp): pass\n"
    (private_directory / "recipe.py").write_text(recipe_source)
    (private_directory / "script.py").write_text("")
    trial_values = {
        "model": {"name": "classified/recipe.py:Custom", "width": 8},
        "publish.tensorboard": "classified/tensorboard",
        "hyperparameters.lr": 0.01,
    }
    sweep_id = service.call_api("/api/sweeps", {"job": SHORT_JOB, "trials": [trial_values]})["id"]
    completed_id = service.wait_for_completion(
        service.call_api(f"/api/sweeps/{sweep_id}")["trials"][0]["job_id"]
    )["id"]
    script = {"path": "classified/script.py", "arguments": ["classified"], "options": {"key": "classified"}}
    queued_id = service.submit({"script": script, "resources": {"queues": "pi"}})
    dataset = {"source": "classified/missing", "label": "classified"}
    failed_id = service.submit({"dataset": dataset, "init_from": "classified"})
    service.wait_for_job(queued_id, lambda job: job["imported"])
    service.wait_for_job(failed_id, lambda job: job["status"] == "FAILED")

    def fetch_redacted(path, body=None):
        response = service.send_request("POST" if body else "GET", path, body, token=secret)
        assert response.status == 200 and b"classified" not in response.data, response.data
        assert str(service.directory).encode() not in response.data
        return response.json()

    for path in "/api/jobs", "/api/experiments", "/api/sweeps", f"/api/jobs/{failed_id}/logs":
        fetch_redacted(path)
    fetch_redacted("/api/experiments/compare", {"run_ids": [completed_id, queued_id, failed_id]})
    with open_stream(service, "/api/cluster/stream", secret) as stream:
        overview = stream.recv(60)
    assert "classified" not in overview and completed_id in overview
    assert fetch_redacted(f"/api/jobs/{queued_id}")["note"] == "waiting for a worker on pi"
    [trial] = fetch_redacted(f"/api/sweeps/{sweep_id}")["trials"]
    assert trial["values"] == {"model.name": "Custom", "model.width": 8, "hyperparameters.lr": 0.01}
    artifacts = fetch_redacted(f"/api/experiments/{completed_id}")["artifacts"]["items"]
    assert [artifact["path"] for artifact in artifacts] == ["metrics.jsonl", "loss.png"]
    for name in "model.safetensors", "best.safetensors", "summary.json", "samples/%2e%2e/model.safetensors":
        path = f"/api/experiments/{completed_id}/artifacts/{name}"
        assert service.send_request("GET", path).status == 200
        assert service.send_request("GET", path, token=secret).status == 404


def test_schemathesis_finds_no_server_error(service):
    service.ensure_workers(0)
    command = [
        BIN / "schemathesis",
        "run",
        f"{service.settings.get_web_url()}/openapi.json",
        "--checks=not_a_server_error,response_schema_conformance,ignored_auth",
        "--max-examples=20",
        "--seed=0",
        "--phases=examples,coverage,fuzzing",
        "--no-color",
        f"--header=Authorization: Bearer {service.settings.get_api_token()}",
    ]
    result = subprocess.run(command, cwd=service.directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    wait_until(lambda: service.send_request("GET", "/healthz").status == 200)
