"""`run`, with workers and Flower that are started separately by their documented commands."""

import json
import signal

import urllib3
from PIL import Image

from gradchord.config.embedded_servers import EmbeddedServerConfig, find_free_port
from gradchord.tasks.transfer import describe_blob
from tests.acceptance.job_specs import SYNTHETIC_SAMPLE_COUNT
from tests.support.processes import wait_until

CNN_JOB = {"model": {"name": "cnn", "width": 8}, "dataset": "synthetic", "hyperparameters": {"epochs": 4}}
QUEUES = ("gpu", "cpu", "pi")


def test_every_queue_contributes_and_appears_in_flower(local_cluster):
    port, home = find_free_port(), local_cluster.directory / "flower"
    flower = local_cluster.start_celery(
        "flower", f"--port={port}", FLOWER_UNAUTHENTICATED_API="false", home=home
    )
    try:
        flower.wait_for_output("Connected to redis")
        local_cluster.ensure_workers()
        for queue in QUEUES:
            local_cluster.add_worker(queue, queue, fresh=True)
        local_cluster.ensure_workers(*QUEUES)
        run = local_cluster.run_job(CNN_JOB)
        worker_names = {local_cluster.get_worker_name(queue) for queue in QUEUES}

        assert {unit.worker for unit in run.get_units()} == worker_names
        assert {unit.queue for unit in run.get_units()} == set(QUEUES)
        assert run.get_committed_positions() == list(range(4 * SYNTHETIC_SAMPLE_COUNT))
        assert run.summary["metrics"]["accuracy"] > 0.9
        rows = local_cluster.execute_sql(
            "SELECT * FROM workers WHERE name = ANY(:names)", names=list(worker_names)
        )
        assert sum(all((row.host, row.device, row.cores, row.memory_bytes)) for row in rows) == 3
        has_gpu_warning = "No GPU found" in local_cluster.workers["gpu"].output
        assert has_gpu_warning == all(row.device.startswith("cpu") for row in rows)

        password = EmbeddedServerConfig.load(home).flower_password
        assert_flower_shows_workers(f"http://127.0.0.1:{port}", password, worker_names)
    finally:
        flower.kill()


def assert_flower_shows_workers(flower_url, password, worker_names):
    headers = urllib3.make_headers(basic_auth=f"gradchord:{password}")
    with urllib3.PoolManager() as http:

        def fetch_tasks():
            return list(http.request("GET", f"{flower_url}/api/tasks", headers=headers).json().values())

        def fetch_successful_workers(task_name):
            tasks = fetch_tasks()
            return {
                task["worker"] for task in tasks if (task["name"], task["state"]) == (task_name, "SUCCESS")
            }

        assert http.request("GET", f"{flower_url}/workers").status == 401
        wait_until(lambda: fetch_successful_workers("tasks.compute") == worker_names)
        wait_until(lambda: fetch_successful_workers("coordinator.aggregate"))
        assert "Signature" not in json.dumps(fetch_tasks()), "Flower exposes a presigned URL"
        page = http.request("GET", f"{flower_url}/workers?json=1", headers=headers).json()
        assert worker_names <= {worker["hostname"] for worker in page["data"] if worker["status"]}


def test_job_waits_for_worker_then_pauses_and_resumes(local_cluster):
    local_cluster.ensure_workers("cpu", "pi")
    run = local_cluster.start(CNN_JOB | {"resources": {"queues": ["gpu"]}}, "--epochs=1000")
    run.wait_for_output("waiting for a worker on gpu")
    local_cluster.workers["cpu"].wait_for_output("the job uses only gpu workers")
    local_cluster.ensure_workers(*QUEUES)
    run.wait_for_iterations()

    status_output = local_cluster.start_command("status", run.job_id).wait().output
    assert "RUNNING" in status_output
    assert local_cluster.get_worker_name("gpu") in status_output

    run.send_signal(signal.SIGINT)
    paused_summary = run.wait(130).summary
    assert paused_summary["status"] == "PAUSED"
    assert run.get_committed_positions() == sorted(set(run.get_committed_positions()))
    assert len(run.get_committed_positions()) == paused_summary["samples_seen"]
    assert "cannot change its model" in local_cluster.resume(run, "--set=model.width=9").wait(2).output

    epochs = paused_summary["samples_seen"] // SYNTHETIC_SAMPLE_COUNT + 2
    overrides = ["resources.queues=[cpu, pi]", "hyperparameters.batch_size=48", "hyperparameters.lr=1e-3"]
    override_flags = [f"--set={override}" for override in overrides]
    resumed = local_cluster.resume(run, f"--epochs={epochs}", *override_flags).wait()
    assert resumed.summary["job_id"] == paused_summary["job_id"]
    assert resumed.get_committed_positions() == list(range(epochs * SYNTHETIC_SAMPLE_COUNT))
    records = [json.loads(line) for line in (run.results / "metrics.jsonl").read_text().splitlines()]
    assert [record["iteration"] for record in records] == list(range(1, resumed.summary["iterations"] + 1))
    assert records[-1]["batch_size"] == 48
    statuses = [event.status for event in run.get_events()]
    assert statuses == ["QUEUED", "RUNNING", "PAUSED", "QUEUED", "RUNNING", "COMPLETED"]


def test_gan_outputs_compression_and_bucket_cleanup(local_cluster, launch, tmp_path):
    local_cluster.ensure_workers("cpu", "pi")
    (image_directory := tmp_path / "images").mkdir()
    for index in range(32):
        Image.new("RGB", (32, 30), (index * 8, 0, 0)).save(image_directory / f"{index}.JPG")
    (truncated_path := image_directory / "truncated file.png").write_bytes(b"\x89PNG\r\n")
    job = {
        "model": "dcgan",
        "dataset": {"source": str(image_directory)},
        "hyperparameters": {"epochs": 12, "batch_size": 8},
        "checkpointing": {"every_n_steps": 2, "store": "local"},
    }
    run = local_cluster.run_job(job, "--sample-interval=2")

    summary = run.summary
    assert (summary["status"], summary["dataset_size"], summary["samples_seen"]) == ("COMPLETED", 32, 384)
    assert summary["skipped_files"] == [str(truncated_path)]
    assert set(summary["metrics"]) == {"generator_loss", "discriminator_loss", "frechet_distance", "variety"}
    iteration_count = summary["iterations"]
    fp32_size = sum(tensor.numel() * 4 for tensor in run.load_weights().values())
    update_sizes = [unit.result["update"]["size"] for unit in run.get_units()]
    assert summary["bytes_up"] == sum(update_sizes)
    assert max(update_sizes) < fp32_size / 7
    assert 0 < summary["bytes_down"] < 2 * (iteration_count - 1) * fp32_size / 7

    sampled_iterations = {*range(2, iteration_count, 2), iteration_count}
    sample_names = {path.name for path in (run.results / "samples").iterdir()}
    assert sample_names == {f"iteration_{iteration:06}.png" for iteration in sampled_iterations}
    assert 1 <= len(list((run.results / "checkpoints").iterdir())) <= 3
    assert (run.results / "loss.png").stat().st_size
    assert not list(local_cluster.store.list_keys(f"jobs/{run.job_id}/"))
    model_bytes = (run.results / "model.safetensors").read_bytes()
    assert (
        local_cluster.store.get(f"models/{run.job_id}.safetensors", describe_blob(model_bytes)) == model_bytes
    )

    launch("coordinator", "generate", run.results, "--count=70", "--output=generated").wait()
    generated_paths = list((tmp_path / "generated").iterdir())
    assert len({path.read_bytes() for path in generated_paths}) == 70
    with Image.open(generated_paths[0]) as image:
        assert (image.size, image.mode) == ((32, 32), "RGB")
