import pytest
import torch
from hypothesis import settings as hypothesis_settings

from tests.support.cluster import open_cluster
from tests.support.processes import ManagedProcess, build_environment

pytest_plugins = ["tests.support.no_servers"]

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared_local_cluster(tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("cluster")) as local_cluster:
        yield local_cluster


@pytest.fixture
def local_cluster(shared_local_cluster):
    yield shared_local_cluster
    shared_local_cluster.kill_runs()


@pytest.fixture
def launch(tmp_path):
    """Starts a command in an empty directory, with a new home and default settings."""
    processes = []

    def start_process(*command, **env):
        processes.append(ManagedProcess(command, tmp_path, build_environment(tmp_path / "home", **env)))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
