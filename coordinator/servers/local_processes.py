"""Starting Flower and local workers, with the same commands that users run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.job import ResourceSpec
from gradchord.config.settings import Settings
from gradchord.coordinator.servers.supervisor import ProcessSupervisor, supervise_home
from gradchord.coordinator.signals import raise_interrupt, set_stop_handler
from gradchord.tasks.hardware import detect_queues

CELERY_COMMAND = (sys.executable, "-P", "-m", "celery", "-A", "gradchord.tasks")


@contextmanager
def supervise_children(settings: Settings) -> Iterator[ProcessSupervisor]:
    """Supervise a coordinator's servers, workers and Flower, and stop them on a termination signal."""
    os.environ.pop("CELERY_BROKER_URL", None)  # set for another project, it would override the broker URL
    set_stop_handler(raise_interrupt)
    with supervise_home(settings.home) as supervisor:
        yield supervisor


def start_flower(supervisor: ProcessSupervisor, settings: Settings) -> str:
    """Start Flower, and return its URL and login for display."""
    config = EmbeddedServerConfig.load(settings.home)
    command = [
        *CELERY_COMMAND,
        "flower",
        f"--address={HOST}",
        f"--port={config.flower_port}",
        "--max_tasks=5000",
    ]
    auth_env = {"FLOWER_BASIC_AUTH": f"gradchord:{config.flower_password}"}
    nice_prefix = ["nice"] if os.name == "posix" else []  # Flower must not slow the workers' start-up
    supervisor.start(
        "flower",
        [*nice_prefix, *command],
        env=_build_environment(settings) | auth_env,
        cwd=settings.home,
        grace=0.5,
    )
    password = config.flower_password if sys.stdout.isatty() else f"in {settings.home / 'servers.json'}"
    return f"http://{HOST}:{config.flower_port} (user gradchord, password {password})"


def start_workers(
    supervisor: ProcessSupervisor, settings: Settings, resources: ResourceSpec, count: int | None
) -> int:
    """Start `count` workers, or a default number for this hardware, and return the number started."""
    core_count, queue = (
        torch.get_num_threads(),
        next(candidate for candidate in detect_queues() if candidate in resources.queues),
    )
    torch.set_num_threads(1)  # leave the cores to the workers
    if count is None:
        # Small convolutions gain more from a second process than from a second thread.
        count = 1 if queue != "cpu" or core_count < 2 else 2 if core_count < 16 else 4
        count = min(count, resources.workers or count)
    for number in range(1, count + 1):
        worker_env = {
            "GRADCHORD_THREADS": str(settings.threads or max(1, core_count // count)),
            "GRADCHORD_ALLOW_CODE": "1",
        }
        command = [*CELERY_COMMAND, "worker", "-Q", queue]
        supervisor.start(
            f"worker-{number}",
            command,
            env=_build_environment(settings) | worker_env,
            cwd=settings.home,
            grace=0.3,
        )
    return count


def _build_environment(settings: Settings) -> dict[str, str]:
    return {"GRADCHORD_HOME": str(settings.home)}
