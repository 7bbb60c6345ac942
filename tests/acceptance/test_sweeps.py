"""Sweeps of training jobs and of scripts."""

import csv
import json
import signal
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from tests.acceptance.job_hold import hold_rounds
from tests.acceptance.job_specs import SHORT_JOB, SYNTHETIC_SAMPLE_COUNT
from tests.acceptance.process_control import has_exited, restart_coordinator
from tests.support.cluster import tensors_equal
from tests.support.processes import wait_until
from tests.support.service import ServiceProcess

JOB = SHORT_JOB | {"hyperparameters": {"epochs": 4}}
SCRIPT_SOURCE = """
import argparse, json, os, pathlib, sys, time
from arithmetic import square

parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
parser.add_argument("--note", default="")
parser.add_argument("--pidfile", help="the attempt that creates this file hangs")
options = parser.parse_args()
if options.pidfile and not (pid_path := pathlib.Path(options.pidfile)).exists():
    pid_path.write_text(str(os.getpid()))
    time.sleep(200)
print("secrets:", [name for name in os.environ if name.startswith("GRADCHORD")])
print(json.dumps({"error": square(options.x - 2)}))
pathlib.Path("out").mkdir()
pathlib.Path("out/note.txt").write_text(options.note)
sys.exit("x is too large" if options.x > 5 else 0)
"""
RECIPE_SOURCE = """
from gradchord.models.classifiers import Mlp

class DecayMlp(Mlp):
    class Options(Mlp.Options):
        decay: float = 0.5
"""


@pytest.fixture
def script_name(service):
    (service.directory / "train.py").write_text(SCRIPT_SOURCE)
    (service.directory / "arithmetic.py").write_text("def square(x):\n    return x * x\n")
    return "train.py"


def write_sweep_file(service, name, sweep):
    (service.directory / name).write_text(json.dumps(sweep))
    return name


def wait_for_sweep(service, sweep_id):
    wait_until(lambda: service.call_api(f"/api/sweeps/{sweep_id}")["status"] == "COMPLETED")


def hold_later_trials(unrestricted_count):
    """Let this many trials complete, and hold every later one after its first iteration."""
    started_states = []

    def is_held(state, workers):
        if workers and state not in started_states:
            started_states.append(state)
        return state in started_states[unrestricted_count:] and state.last_commit.iteration >= 1

    hold_rounds(is_held)


def test_killed_sweep_resumes_without_repeating_work(tmp_path):
    with closing(ServiceProcess(tmp_path)) as service:
        grid = {"hyperparameters": {"lr": [1e-6, 1e-2]}, "model.width": [4, 16, 32]}
        sweep_file = write_sweep_file(service, "grid.json", {"job": JOB, "grid": grid})
        command = ("sweep", sweep_file, "--output=out", "--no-flower", "--local-workers=0")
        workers = [service.add_worker("-Q", "cpu") for _ in range(2)]
        killed_sweep = service.start_command(*command, inject_fault=partial(hold_later_trials, 3))
        wait_until(lambda: killed_sweep.output.count("is COMPLETED") >= 2)
        killed_sweep.send_signal(signal.SIGKILL)
        killed_sweep.wait(-signal.SIGKILL)
        completed_ids = {
            row.id for row in service.execute_sql("SELECT id FROM jobs WHERE status = 'COMPLETED'")
        }
        commits_query = "SELECT job_id, iteration, committed_at FROM iterations"
        commits_before_kill = service.execute_sql(commits_query)
        assert 2 <= len(completed_ids) <= 3

        resumed_output = service.start_command(*command).wait().output
        assert "Continuing sweep" in resumed_output
        assert all(f"Job {job_id}" not in resumed_output for job_id in completed_ids)
        assert all(worker.process.poll() is None for worker in workers)
        output_directory = tmp_path / "out"
        rows = list(csv.DictReader((output_directory / "ranking.csv").read_text("utf-8-sig").splitlines()))
        assert [row["hyperparameters.lr"] for row in rows] == ["0.01"] * 3 + ["1e-06"] * 3
        accuracies = [float(row["accuracy"]) for row in rows]
        assert accuracies == sorted(accuracies, reverse=True)
        best_model_path = output_directory / f"trial-{int(rows[0]['trial']):03}" / "model.safetensors"
        assert (output_directory / "model.safetensors").read_bytes() == best_model_path.read_bytes()

        service.start()
        job_ids = {row.id for row in service.execute_sql("SELECT id FROM jobs")}
        assert all(f"Job {job_id}" in resumed_output for job_id in job_ids - completed_ids)
        assert set(commits_before_kill) <= set(service.execute_sql(commits_query))
        sample_counts = service.execute_sql("SELECT DISTINCT sum(samples) FROM work_units GROUP BY job_id")
        assert sample_counts == [(4 * SYNTHETIC_SAMPLE_COUNT,)]
        assert service.execute_sql("SELECT max(workers) FROM iterations") == [(1,)]


def test_trial_is_bit_identical_after_worker_kill(service, hold):
    restart_coordinator(service, hold.install)
    service.ensure_workers(2)
    hold.set_limit(3)
    job = JOB | {"distributed": {"batches_per_work_unit": 16, "num_workunits_per_update": 1}}
    sweep_id = service.call_api("/api/sweeps", {"job": job, "trials": [{"priority": 1}, {}]})["id"]
    job_id = service.call_api(f"/api/sweeps/{sweep_id}")["trials"][0]["job_id"]
    query = "SELECT DISTINCT worker FROM work_units WHERE job_id = :id AND worker IS NOT NULL"
    [(worker_name,)] = wait_until(lambda: service.execute_sql(query, id=job_id))
    next(worker for worker in service.workers if worker_name in worker.output).kill()
    hold.release()
    wait_for_sweep(service, sweep_id)

    assert len(service.execute_sql(query, id=job_id)) == 2
    trials = service.run_json_command("status", sweep_id)["trials"]
    assert tensors_equal(*(load_file(Path(trial["output"], "model.safetensors")) for trial in trials))


def test_search_stops_poor_trials_early(service):
    service.ensure_workers(2)
    space = {"hyperparameters.lr": {"low": 1e-6, "high": 1e-2, "log": True}, "model.width": [16, 32]}
    job = JOB | {"hyperparameters": {"epochs": 12}}
    sweep = {"job": job, "search": {"trials": 10, "space": space}, "minimize": "held_out_loss"}
    sweep_file = write_sweep_file(service, "search.json", sweep)
    output = service.start_command("sweep", sweep_file, "--output=search").wait().output
    trials = json.loads((service.directory / "search" / "summary.json").read_text())["trials"]
    stopped_trials = [trial for trial in trials if trial["status"] == "STOPPED EARLY"]
    assert len({trial["hyperparameters.lr"] for trial in trials}) == 10
    assert stopped_trials and "STOPPED EARLY" in output
    assert min(trial["held_out_loss"] for trial in stopped_trials) > trials[0]["held_out_loss"]


def test_script_trials_return_output_metrics_files_and_status(service, script_name):
    service.ensure_workers(2)
    job = {"script": {"path": script_name, "options": {"note": "-a; $(b) é"}}}
    sweep = {"job": job, "grid": {"script.options.x": [0, 9, 2.5]}, "minimize": "error"}
    sweep_file, output_directory = (
        write_sweep_file(service, "scripts.json", sweep),
        service.directory / "scripts",
    )
    output = service.start_command("sweep", sweep_file, "--output=scripts").wait().output
    trials = json.loads((output_directory / "summary.json").read_text())["trials"]
    ranking = [(trial["trial"], trial["status"], trial["error"]) for trial in trials]
    assert ranking == [(3, "COMPLETED", 0.25), (1, "COMPLETED", 4), (2, "FAILED", 49)]
    assert "the script exited with 1" in output
    assert (output_directory / "trial-003/files/out/note.txt").read_text() == "-a; $(b) é"
    failed_output = (output_directory / "trial-002/output.txt").read_text()
    assert failed_output == 'secrets: []\n{"error": 49.0}\nx is too large\n'
    wait_until(lambda: "x is too large" in service.start_command("logs", trials[2]["job_id"]).wait().output)


def test_script_restarts_only_on_workers_allowing_code(service, script_name):
    service.ensure_workers(0)
    service.add_worker("-Q", "cpu", GRADCHORD_ALLOW_CODE="0")
    pid_path = service.directory / "script.pid"
    job_id = service.submit({"script": {"path": script_name, "options": {"x": 2, "pidfile": str(pid_path)}}})
    service.wait_for_job(job_id, lambda job: "GRADCHORD_ALLOW_CODE" in job["note"])
    worker = service.add_worker("-Q", "cpu")
    script_process = psutil.Process(int(wait_until(lambda: pid_path.exists() and pid_path.read_text())))
    worker.send_signal(signal.SIGKILL)
    wait_until(lambda: has_exited(script_process))
    service.add_worker("-Q", "cpu")
    assert service.wait_for_completion(job_id)["metrics"] == {"error": 0}


def test_search_snapshots_code_and_samples_declared_types(service):
    service.ensure_workers(0)
    (recipe_path := service.directory / "recipe.py").write_text(RECIPE_SOURCE)
    space = {
        "model.decay": {"low": 0, "high": 1},
        "model.width": {"low": 4.0, "high": 9.0},
        "aggregation.spot_checks": {"low": 0, "high": 1},
    }
    job = SHORT_JOB | {"model": "recipe.py:DecayMlp"}
    sweep_id = service.call_api("/api/sweeps", {"job": job, "search": {"trials": 3, "space": space}})["id"]
    recipe_path.write_text("raise SystemExit('edited after submission')")
    service.ensure_workers(1)
    wait_for_sweep(service, sweep_id)

    sweep = service.run_json_command("status", sweep_id)
    assert sweep["goal"] == ["max", "accuracy"]
    assert [job["status"] for job in sweep["trials"]] == ["COMPLETED"] * 3
    for values in (job["trial"]["values"] for job in sweep["trials"]):
        assert 0 < values["model.decay"] < 1 and 0 < values["aggregation.spot_checks"] < 1
        assert type(values["model.width"]) is int
    service.start_command("export", sweep["output"], "--output=exported").wait()
    assert (service.directory / "exported/code/recipe.py").read_text() == RECIPE_SOURCE


def test_coordinator_options_are_rejected_while_service_runs(service):
    sweep_file = write_sweep_file(service, "single.json", {"job": JOB, "trials": [{}]})
    for option in "--no-flower", "--local-workers=1", "--lan":
        assert "A coordinator is up" in service.start_command("sweep", sweep_file, option).wait(2).output
