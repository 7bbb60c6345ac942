"""Publishing through each destination's real client, read back with the destination's own tools."""

import json
import signal
import socket
import subprocess
import threading
from base64 import b64decode
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.torch import load

from gradchord.config.errors import INTERRUPTED_EXIT_STATUS, UserError
from gradchord.config.job import JobSpec
from gradchord.coordinator.domain.records import IterationRecord, Job
from gradchord.coordinator.results.output_directory import OutputDirectory
from gradchord.coordinator.results.publishing import destinations, publisher
from gradchord.coordinator.results.publishing.destinations import MlFlow
from gradchord.coordinator.results.publishing.publisher import PublisherThread, redact_secrets
from gradchord.models.recipe import Tuning
from tests.support.cluster import tensors_equal
from tests.support.processes import wait_until

HUB_TOKEN = "hf_NotARealToken123"
JOB = {"model": {"name": "mlp", "width": 8}, "dataset": "synthetic", "hyperparameters": {"epochs": 2}}

ignore_client_warnings = pytest.mark.filterwarnings("ignore")


class FakeHubHandler(BaseHTTPRequestHandler):
    """The endpoints that `create_repo` and `upload_folder` call, without large-file storage."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repository_url, response = f"http://{self.headers['Host']}/me/model", {}
        assert self.headers["Authorization"] == f"Bearer {HUB_TOKEN}"
        if self.path.endswith("/create"):
            self.server.create_request, response = json.loads(body), {"url": repository_url}
        elif "/preupload/" in self.path:
            upload_options = {"uploadMode": "regular", "shouldIgnore": False}
            response = {
                "files": [{"path": file["path"], **upload_options} for file in json.loads(body)["files"]]
            }
        elif "/commit/" in self.path:
            self.server.commit_count += 1
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files |= {file["path"]: b64decode(file["content"]) for file in files}
            response = {"commitUrl": f"{repository_url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_json(response)

    def do_GET(self):
        tags = ["gradchord"] if b"gradchord" in self.server.files.get("README.md", b"") else []
        files = [{"rfilename": name} for name in self.server.files]
        self.send_json({"id": "me/model", "private": self.server.is_private, "tags": tags, "siblings": files})

    def send_json(self, response):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())


@pytest.fixture(autouse=True)
def offline_clients(monkeypatch, tmp_path_factory):
    """Subprocesses inherit these variables."""
    variables = {
        "HF_HOME": str(tmp_path_factory.mktemp("huggingface")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.files, server.is_private, server.commit_count = {}, True, 0
        server.client_env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": HUB_TOKEN}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_hub_repository_of_another_model_is_not_overwritten(local_cluster, hub):
    hub.files["README.md"] = b"Another model"
    local_cluster.ensure_workers("cpu", "pi")
    run = local_cluster.start(JOB | {"publish": {"hub": "me/model"}}, **hub.client_env)
    run.wait_for_output("holds another model")
    assert hub.files == {"README.md": b"Another model"}


def test_public_hub_repository_requires_hub_public(local_cluster, hub):
    hub.is_private = False
    local_cluster.ensure_workers("cpu", "pi")
    run = local_cluster.start(JOB | {"publish": {"hub": "me/model"}}, **hub.client_env)
    run.wait_for_output("me/model is public")
    local_cluster.kill_runs()
    assert not hub.files
    local_cluster.start(JOB | {"publish": {"hub": "me/model", "hub_public": True}}, **hub.client_env).wait()
    assert "model.safetensors" in hub.files


@ignore_client_warnings
def test_concurrent_jobs_have_separate_wandb_runs(tmp_path, monkeypatch):
    for name in "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    import wandb

    spec = JobSpec.parse({"publish": {"wandb": "tests"}})

    def create_thread(job_id):
        records = [IterationRecord(1, tuning=Tuning(8, 0.1), metrics={f"loss_of_{job_id}": 1.0})]
        job, output_directory = Job(job_id, spec, "", tmp_path), OutputDirectory(tmp_path / job_id, job_id)
        return PublisherThread("wandb", job, output_directory, lambda start: iter(records))

    final_statuses = {"finished": "COMPLETED", "abandoned": None}
    threads = {job_id: create_thread(job_id) for job_id in final_statuses}
    try:
        for thread in threads.values():
            thread.enqueue_iteration(1)
        wait_until(lambda: all(thread._destination for thread in threads.values()))
        for job_id, thread in threads.items():
            thread.request_stop(final_statuses[job_id])
            thread.join()
        assert wandb.setup().most_recent_active_run is None
    finally:
        wandb.teardown()
    for job_id in threads:
        [run_path] = tmp_path.glob(f"{job_id}/wandb/offline-run-*/run-{job_id}.wandb")
        logged_job_ids = {each for each in threads if f"loss_of_{each}".encode() in run_path.read_bytes()}
        assert logged_job_ids == {job_id}


@ignore_client_warnings
def test_deleted_mlflow_experiment_error_names_restore_command(tmp_path):
    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri := f"sqlite:///{tmp_path}/mlflow.db")
    client.delete_experiment(experiment_id := client.create_experiment("gradchord", str(tmp_path)))
    with pytest.raises(UserError, match=f"mlflow experiments restore -x {experiment_id}"):
        MlFlow(tracking_uri, Job("job", JobSpec(), "", tmp_path), OutputDirectory(tmp_path, "job"))


@ignore_client_warnings
def test_all_destinations_receive_results_and_token_is_not_stored(local_cluster, hub, tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def run_git(*arguments):
        return subprocess.run(["git", "-C", tmp_path, *arguments], check=True, capture_output=True).stdout

    run_git("init", "--bare", ".")
    tracking_uri = f"sqlite:///{tmp_path}/mlflow.db"
    publish = {
        "hub": "me/model",
        "git": str(tmp_path),
        "mlflow": tracking_uri,
        "wandb": "tests",
        "tensorboard": str(tmp_path / "tensorboard"),
        "every_n_iterations": 2,
    }
    local_cluster.ensure_workers("cpu", "pi")
    run = local_cluster.start(JOB | {"publish": publish}, **hub.client_env).wait()
    assert "failed" not in run.output
    losses = [json.loads(line)["loss"] for line in (run.results / "metrics.jsonl").read_text().splitlines()]

    assert hub.create_request.get("private") or hub.create_request["visibility"] == "private"
    assert tensors_equal(load(hub.files["model.safetensors"]), run.load_weights())
    assert tensors_equal(
        load(run_git("show", f"gradchord/{run.job_id}:model.safetensors")), run.load_weights()
    )

    client = MlflowClient(tracking_uri)
    [mlflow_run] = client.search_runs([client.get_experiment_by_name("gradchord").experiment_id])
    assert mlflow_run.info.status == "FINISHED"
    assert mlflow_run.data.metrics["accuracy"] == run.summary["metrics"]["accuracy"]
    mlflow_losses = client.get_metric_history(mlflow_run.info.run_id, "loss")
    assert {metric.step: metric.value for metric in mlflow_losses} == dict(enumerate(losses, 1))
    events = EventAccumulator(str(tmp_path / "tensorboard" / run.job_id)).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses)
    [wandb_run_path] = run.results.glob(f"wandb/offline-run-*/run-{run.job_id}.wandb")
    assert b"accuracy" in wandb_run_path.read_bytes()

    job_row = local_cluster.execute_sql("SELECT * FROM jobs WHERE id = :id", id=run.job_id)
    assert HUB_TOKEN not in repr(job_row) + run.output
    assert not any(
        HUB_TOKEN.encode() in path.read_bytes() for path in run.results.rglob("*") if path.is_file()
    )


def test_unresponsive_destination_does_not_block_training(local_cluster):
    local_cluster.ensure_workers("cpu", "pi")
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        git_url = f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}/model.git"
        job = JOB | {"publish": {"git": git_url, "every_n_iterations": 1}}
        run = local_cluster.start(job, "--epochs=100000", no_proxy="*")
        unresponsive_server.settimeout(60)
        with unresponsive_server.accept()[0]:
            run.wait_for_iterations()
    run.wait_for_output("publish.git failed")
    run.wait_for_iterations()


def test_secrets_are_redacted_from_errors(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123abcd")
    error = OSError(f"key 0123abcd, {HUB_TOKEN} at https://me:pw@host/path?signature=xyz")
    assert redact_secrets(error) == "key ***, *** at https://***@host/path?***"


@pytest.mark.parametrize(
    "git_url",
    ["https://token@host/a.git", "https://me:ab/cd@host/a.git", "https://host/?token=1", "--upload-pack=x"],
)
def test_url_with_secret_is_rejected_and_not_echoed(git_url):
    with pytest.raises(UserError, match="must not contain a password or token") as error_info:
        JobSpec.parse({"publish": {"git": git_url}})
    assert git_url not in str(error_info.value)
    assert JobSpec.parse({"publish": {"git": "ssh://git@host:22/a.git"}}).publish.git


@ignore_client_warnings
def test_metrics_are_published_exactly_once_across_crash(local_cluster, tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def read_tensorboard_steps():
        events = EventAccumulator(str(tmp_path / run.job_id), {"scalars": 0}).Reload()
        return [event.step for event in events.Scalars("loss")] if "loss" in events.Tags()["scalars"] else []

    def read_mlflow_steps():
        experiment = client.get_experiment_by_name("gradchord")
        mlflow_runs = client.search_runs([experiment.experiment_id]) if experiment else []
        histories = (client.get_metric_history(mlflow_run.info.run_id, "loss") for mlflow_run in mlflow_runs)
        return sorted(metric.step for history in histories for metric in history)

    client = MlflowClient(tracking_uri := f"sqlite:///{tmp_path}/mlflow.db")
    local_cluster.ensure_workers("cpu")
    job = JOB | {"publish": {"tensorboard": str(tmp_path), "mlflow": tracking_uri}}
    run = local_cluster.start(job, "--epochs=10000")
    wait_until(lambda: (tmp_path / run.job_id).exists() and read_tensorboard_steps() and read_mlflow_steps())
    wait_until(lambda: run.iteration > read_tensorboard_steps()[-1] + 1)
    run.kill()

    resumed = local_cluster.resume(run)
    resumed.wait_for_iterations()
    resumed.send_signal(signal.SIGINT)
    resumed.wait(INTERRUPTED_EXIT_STATUS)
    expected_steps = list(range(1, resumed.iteration + 1))
    assert read_tensorboard_steps() == expected_steps
    assert read_mlflow_steps() == expected_steps


def set_hub_push_interval(seconds):
    """Independent of the machine's speed: the publisher polls often, and the interval exceeds the test."""
    publisher.SEND_INTERVAL_SECONDS = 0.01
    destinations.Hub.push_interval_seconds = seconds


def test_hub_pushes_are_rate_limited_except_final_model(local_cluster, hub):
    local_cluster.ensure_workers("cpu")
    job = JOB | {"publish": {"hub": "me/model", "every_n_iterations": 1}}
    run = local_cluster.start(
        job, "--epochs=10000", inject_fault=partial(set_hub_push_interval, 3600), **hub.client_env
    )
    wait_until(lambda: hub.commit_count)
    run.wait_for_iterations(20)
    run.send_signal(signal.SIGINT)
    run.wait(INTERRUPTED_EXIT_STATUS)
    assert hub.commit_count == 2
    assert tensors_equal(load(hub.files["model.safetensors"]), run.load_weights())
