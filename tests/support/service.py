"""`gradchord up` on dedicated embedded servers, with access to its commands, API and workers."""

import json
import signal
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import urllib3

from gradchord.config.embedded_servers import find_free_port
from gradchord.config.settings import Settings
from gradchord.coordinator.servers.supervisor import supervise_home
from tests.support.database import query_database
from tests.support.processes import ManagedProcess, build_environment, id_counter, wait_until

FINAL_STATUSES = ("COMPLETED", "FAILED", "CANCELLED")


class ServiceProcess:
    def __init__(self, directory, *flags, **env):
        self.directory, self.flags, self.env = directory, flags, env
        self.settings = Settings.model_construct(home=directory / "home")
        self.http = urllib3.PoolManager(retries=False)
        self.workers = []
        self.up_process = None

    def start(self, inject_fault=None):
        self.up_process = self.start_command(
            "up", "--local-workers=0", "--no-flower", *self.flags, inject_fault=inject_fault
        )
        self.up_process.wait_for_output("Ready.")
        return self

    def start_command(self, *arguments, home=None, inject_fault=None, **env):
        environment = build_environment(home or self.settings.home, **self.env | env)
        return ManagedProcess(
            ["coordinator", *map(str, arguments)], self.directory, environment, inject_fault
        )

    def run_json_command(self, *arguments):
        """Run the command with --json, and return its parsed output."""
        return json.loads(self.start_command(*arguments, "--json").wait().output)

    def send_request(self, method, path, body=None, token=None, **headers):
        headers = {"Authorization": f"Bearer {token or self.settings.get_api_token()}"} | headers
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers |= {"Content-Type": "application/json"} if content else {}
        return self.http.request(method, self.settings.get_web_url() + path, body=content, headers=headers)

    def call_api(self, path, body=None, method=None):
        response = self.send_request(method or ("GET" if body is None else "POST"), path, body)
        assert response.status < 300, response.data
        return response.json()

    def submit(self, job):
        return self.call_api("/api/jobs", job)["id"]

    def get_job(self, job_id):
        return self.call_api(f"/api/jobs/{job_id}")

    def wait_for_job(self, job_id, condition, timeout=120):
        def get_matching_job():
            job = self.get_job(job_id)
            assert condition(job) or job["status"] not in FINAL_STATUSES, (job, self.up_process.output)
            return condition(job) and job

        return wait_until(get_matching_job, timeout)

    def wait_for_completion(self, job_id, timeout=120):
        return self.wait_for_job(job_id, lambda job: job["status"] == "COMPLETED", timeout)

    def wait_for_iterations(self, job_id, iterations=3):
        target = self.get_job(job_id)["iteration"] + iterations
        return self.wait_for_job(job_id, lambda job: job["iteration"] >= target)

    def get_throughput(self, job_id, first_iteration):
        """Samples per second, starting at `first_iteration`."""
        timings = [
            point["timing"]
            for point in self.call_api(f"/api/jobs/{job_id}/metrics?start={first_iteration}")["items"]
        ]
        return sum(timing["samples"] for timing in timings) / sum(timing["seconds"] for timing in timings)

    def cancel_all_jobs(self):
        for job in self.call_api("/api/jobs?status=QUEUED&status=RUNNING&status=RECOVERING&limit=200")[
            "items"
        ]:
            self.send_request("DELETE", f"/api/jobs/{job['id']}")
        wait_until(
            lambda: not self.call_api("/api/jobs?status=QUEUED&status=RUNNING&status=RECOVERING")["items"]
        )

    def add_worker(self, *arguments, **env):
        """Start a trusted worker in the owner's home."""
        environment = build_environment(self.settings.home, GRADCHORD_THREADS="1", **env)
        return self._track_worker(
            ManagedProcess(["celery", "-A", "tasks", "worker", *arguments], self.directory, environment)
        )

    def create_invite(self, name, *flags):
        output = self.start_command("invite", *flags, "--", name).wait().output
        return next(word for word in output.split() if "://" in word)

    def add_member(self, invite, *arguments, inject_fault=None, **env):
        env = {"GRADCHORD_INVITE": invite, "GRADCHORD_THREADS": "1"} | env
        environment = build_environment(self.directory / f"member-{next(id_counter)}", **env)
        command = ["celery", "-A", "tasks", "worker", "-Q", "cpu", *arguments]
        return self._track_worker(ManagedProcess(command, self.directory, environment, inject_fault))

    def wait_for_workers(self, worker_count):
        wait_until(lambda: len(self.call_api("/api/cluster/workers")["items"]) == worker_count)

    def ensure_workers(self, worker_count):
        """Keep exactly `worker_count` trusted workers. They are reused across tests."""
        self.workers = [worker for worker in self.workers if worker.process.poll() is None]
        while len(self.workers) > worker_count:
            self.workers.pop().kill()
        while len(self.workers) < worker_count:
            self.add_worker("-Q", "cpu")
        self.wait_for_workers(worker_count)

    def execute_sql(self, query, **values):
        return query_database(self.settings, query, values)

    def close(self):
        for worker in self.workers:
            worker.kill()
        self.http.clear()
        if self.up_process and self.up_process.process.poll() is None:
            self.up_process.send_signal(signal.SIGTERM)
            self.up_process.process.wait(5)
            self.up_process.kill()
        with supervise_home(self.settings.home):  # stops the servers that a killed coordinator left running
            pass

    def _track_worker(self, worker):
        self.workers.append(worker)
        return worker


def get_loopback_flags():
    return "--public=127.0.0.1", f"--port={find_free_port()}"


@contextmanager
def run_service(*flags, directory=None, **env):
    with TemporaryDirectory(prefix="service-") as temporary_directory:
        with closing(ServiceProcess(directory or Path(temporary_directory), *flags, **env)) as cluster:
            yield cluster.start()
        assert "Traceback" not in cluster.up_process.output, cluster.up_process.output
