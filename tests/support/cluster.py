"""Real servers, workers and coordinators for tests, all on loopback."""

import json
import signal
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from redis import RedisError
from safetensors.torch import load_file

from gradchord.config.errors import ServiceUnavailableError
from gradchord.config.settings import Settings
from gradchord.coordinator.bucket.datasets import DatasetManifest
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.servers import garage
from gradchord.coordinator.servers.binaries import install_binaries
from gradchord.coordinator.servers.embedded import run_embedded_servers
from gradchord.coordinator.servers.pid_file import PidFile
from gradchord.models.data.order import SampleOrder
from gradchord.tasks.broker import connect_redis, get_control_channel
from gradchord.tasks.shards import concatenate_batches, unpack_shard
from gradchord.tasks.transfer import download_blob
from tests.support.database import query_database, read_committed_positions
from tests.support.processes import BIN, ManagedProcess, build_environment, id_counter, wait_until


class RunProcess(ManagedProcess):
    """`python -m coordinator run` on a LocalCluster's servers."""

    def __init__(self, local_cluster, arguments, results, env, inject_fault):
        self.local_cluster, self.results = local_cluster, results
        home = local_cluster.directory / f"coordinator-{next(id_counter)}"
        command = ["coordinator", "run", "--local-workers=0", "--no-flower", *arguments]
        super().__init__(
            command,
            local_cluster.directory,
            build_environment(home, **local_cluster.server_variables | env),
            inject_fault,
        )

    @property
    def summary(self):
        return json.loads((self.results / "summary.json").read_text())

    @property
    def job_id(self):
        wait_until(lambda: (self.results / "summary.json").exists() or self.process.poll() is not None)
        return self.summary["job_id"]

    @property
    def iteration(self):
        rows = self.local_cluster.execute_sql("SELECT iteration FROM jobs WHERE id = :id", id=self.job_id)
        return rows[0].iteration if rows else 0

    def wait_for_iterations(self, iterations=3):
        """Wait for `iterations` more commits, and assert that the process is still running."""
        target = self.iteration + iterations
        wait_until(lambda: self.process.poll() is not None or self.iteration >= target)
        assert self.process.poll() is None, self.output

    def load_weights(self, name="model"):
        return load_file(self.results / f"{name}.safetensors")

    def get_units(self):
        """The committed units, in commit order."""
        query = (
            "SELECT * FROM work_units WHERE job_id = :id AND worker IS NOT NULL ORDER BY iteration, position"
        )
        return self.local_cluster.execute_sql(query, id=self.job_id)

    def get_committed_positions(self):
        """The position of each committed sample in the concatenation of all epochs."""
        return read_committed_positions(self.local_cluster, self.job_id)

    def load_manifest(self):
        [(fingerprint,)] = self.local_cluster.execute_sql(
            "SELECT dataset FROM jobs WHERE id = :id", id=self.job_id
        )
        return DatasetManifest.load_complete(self.local_cluster.store, fingerprint)

    def load_first_epoch(self, seed):
        """The images, scaled to [-1, 1], and their labels, in the job's sample order."""
        manifest = self.load_manifest()
        order = SampleOrder(seed, manifest.size, manifest.shard_size)
        [(window, _)] = order.iter_windows([(0, manifest.size)])
        urls = [manifest.get_shard_url(self.local_cluster.store, shard) for shard in window.shards]
        pixels, labels = concatenate_batches([unpack_shard(download_blob(url)) for url in urls])
        return pixels[window.get_permutation()] / 127.5 - 1, labels[window.get_permutation()]

    def get_events(self):
        query = "SELECT status, reason FROM job_events WHERE job_id = :id ORDER BY id"
        return self.local_cluster.execute_sql(query, id=self.job_id)


class LocalCluster:
    def __init__(self, settings, processes, directory):
        bucket = settings.get_s3_config()
        self.settings, self.processes, self.directory = settings, processes, directory
        self.server_variables = {
            "GRADCHORD_BROKER_URL": settings.get_broker_url(),
            "GRADCHORD_DATABASE_URL": settings.get_database_url(),
            "GRADCHORD_S3_BUCKET": bucket.name,
            "GRADCHORD_S3_REGION": bucket.region,
            "GRADCHORD_S3_ENDPOINT_URL": bucket.endpoint_url,
            "GRADCHORD_S3_ACCESS_KEY_ID": bucket.access_key_id,
            "GRADCHORD_S3_SECRET_ACCESS_KEY": bucket.secret_access_key,
        }
        self.redis = connect_redis(settings.get_broker_url())
        self.store = ObjectStore(settings)
        self.workers = {}
        self.runs = []

    def execute_sql(self, query, **values):
        return query_database(self.settings, query, values)

    def are_servers_ready(self):
        with suppress(ServiceUnavailableError, RedisError):
            return self.redis.ping() and self.execute_sql("SELECT 1")

    def start_celery(self, *arguments, home=None, fresh=False, inject_fault=None, **env):
        """Its only credential is the broker URL. With `fresh`, it is a new interpreter instead of a fork."""
        broker = {"GRADCHORD_BROKER_URL": self.settings.get_broker_url(), "GRADCHORD_THREADS": "1"}
        environment = build_environment(home or self.directory / "worker", **broker | env)
        return ManagedProcess(
            [BIN / "celery" if fresh else "celery", "-A", "tasks", *arguments],
            self.directory,
            environment,
            inject_fault,
        )

    def add_worker(self, key, queue="cpu", **options):
        self.workers[key] = worker = self.start_celery("worker", "-Q", queue, **options)
        return worker

    def get_worker_name(self, key):
        self.workers[key].wait_for_output(" serves ")
        return self.workers[key].output.partition(" serves ")[0].rpartition(" ")[2]

    def ensure_workers(self, *queues):
        """Keep exactly one live worker on each of `queues`. Workers are reused across tests."""
        for key, worker in list(self.workers.items()):
            if key not in queues or worker.process.poll() is not None:
                self.workers.pop(key).kill()
        for queue in set(queues) - set(self.workers):
            self.add_worker(queue, queue)
        for queue in queues:
            self.workers[queue].send_signal(signal.SIGCONT)
            self.wait_for_worker(queue)

    def wait_for_worker(self, key):
        channel = get_control_channel(self.settings.get_broker_url(), self.get_worker_name(key))
        wait_until(lambda: self.redis.pubsub_numsub(channel)[0][1])

    def start(self, job, *arguments, inject_fault=None, **env):
        name = f"job-{next(id_counter)}"
        (self.directory / f"{name}.json").write_text(json.dumps(job))
        return self.start_run(
            [f"{name}.json", f"--output={name}", *arguments], self.directory / name, env, inject_fault
        )

    def resume(self, run, *arguments, inject_fault=None):
        return self.start_run(["--resume", *arguments], run.results, {}, inject_fault)

    def start_command(self, *arguments):
        return ManagedProcess(
            ["coordinator", *arguments],
            self.directory,
            build_environment(self.directory / "commands", **self.server_variables),
        )

    def run_job(self, job, *arguments):
        return self.start(job, *arguments).wait()

    def get_server_process(self, name):
        return psutil.Process(PidFile.load(self.settings.home).entries[name].pid)

    def kill_server(self, name):
        for process in (server := self.get_server_process(name), *server.children()):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def restart_server(self, name):
        wait_until(lambda: name in self.processes.restart_exited())

    def set_bucket_quota(self, max_bytes):
        """Set Garage's quota for the bucket. None removes it."""

        def call_admin_api(endpoint, **request):
            return garage.call_admin_api(
                install_binaries(print), self.settings.home / "garage", endpoint, request
            )

        bucket = call_admin_api("GetBucketInfo", globalAlias=garage.BUCKET)
        call_admin_api(
            "UpdateBucket", id=bucket["id"], body={"quotas": {"maxSize": max_bytes, "maxObjects": None}}
        )

    def kill_runs(self):
        while self.runs:
            self.runs.pop().kill()

    def close(self):
        self.kill_runs()
        self.ensure_workers()
        self.redis.close()

    def start_run(self, arguments, results, env, inject_fault):
        self.runs.append(RunProcess(self, arguments, results, env, inject_fault))
        return self.runs[-1]


@contextmanager
def open_cluster(directory):
    # Unlike the constructor, model_construct ignores the developer's environment variables.
    settings = Settings.model_construct(home=directory / "servers")
    with (
        run_embedded_servers(settings, print) as processes,
        closing(LocalCluster(settings, processes, directory)) as local_cluster,
    ):
        yield local_cluster


@contextmanager
def open_temporary_cluster():
    with TemporaryDirectory(prefix="cluster-") as directory, open_cluster(Path(directory)) as local_cluster:
        yield local_cluster


def tensors_equal(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)
