"""Workers with several devices, and with too little memory."""

import psutil

from tests.acceptance.job_specs import SYNTHETIC_SAMPLE_COUNT
from tests.acceptance.process_control import has_exited
from tests.support.processes import wait_until


def test_two_devices_upload_one_update(local_cluster):
    local_cluster.ensure_workers()
    worker = local_cluster.add_worker("two_devices", GRADCHORD_DEVICES="cpu,cpu")
    job = {"model": "mlp", "dataset": "synthetic", "compression": {"method": "topk"}}
    run = local_cluster.run_job(job, "--set=hyperparameters.batch_size=32")
    total_samples = 5 * SYNTHETIC_SAMPLE_COUNT
    assert "on 2 x cpu" in worker.output
    assert run.get_committed_positions() == list(range(total_samples))
    assert len(run.get_units()) == run.summary["iterations"]
    assert run.summary["steps"] < 0.55 * total_samples / 32
    assert run.summary["metrics"]["accuracy"] > 0.85

    device_processes = psutil.Process(worker.process.pid).children()
    assert device_processes
    assert not any(map(has_exited, device_processes))
    worker.process.kill()
    wait_until(lambda: all(map(has_exited, device_processes)))


def test_out_of_memory_splits_batch(local_cluster):
    local_cluster.ensure_workers()
    worker = local_cluster.add_worker("low_memory")
    local_cluster.wait_for_worker("low_memory")
    process = psutil.Process(worker.process.pid)
    memory_limit = process.memory_info().data + 500_000_000
    process.rlimit(psutil.RLIMIT_DATA, (memory_limit, memory_limit))
    hyperparameters = {"batch_size": 4096, "epochs": 1, "precision": "fp32"}
    model = {"name": "mlp", "width": 16_000, "depth": 1}
    run = local_cluster.run_job({"model": model, "dataset": "synthetic", "hyperparameters": hyperparameters})
    assert "Out of memory" in worker.output
    assert (run.summary["samples_seen"], run.summary["steps"]) == (SYNTHETIC_SAMPLE_COUNT, 2)
