"""The app behind `celery -A tasks worker` and `celery -A tasks flower`."""

import os
import sys
from functools import cached_property
from typing import Any

from celery import Celery, Task
from celery.exceptions import Ignore

from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.errors import UserError
from gradchord.config.settings import Settings, check_broker_url
from gradchord.tasks.broker import COMPUTE_TASK, SCRIPT_TASK, build_celery_settings, build_member_settings
from gradchord.tasks.celery_internals import bind_worker_class
from gradchord.tasks.gateway import MemberSession, get_gateway

FLOWER_USER = "gradchord"


class App(Celery):
    settings: Settings
    """Includes the `--broker` override."""
    member_session: MemberSession | None = None
    """Set if GRADCHORD_INVITE is."""

    @cached_property
    def Worker(self) -> Any:
        # Spin-waiting threads starve the machine's other workers. OpenMP reads this once, as torch loads.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        # Referenced by name, so that Flower never imports torch.
        return bind_worker_class(self, "gradchord.tasks.worker.startup:WorkerController")


def _parse_broker_url(broker_url: str) -> str:
    try:
        return check_broker_url(broker_url)
    except ValueError as error:
        raise UserError(f"--broker or CELERY_BROKER_URL: {error}") from None


def _secure_flower(settings: Settings) -> None:
    """By default Flower listens on all interfaces without a password. Its own options take precedence."""
    os.environ.setdefault("FLOWER_ADDRESS", HOST)
    if "FLOWER_BASIC_AUTH" not in os.environ:
        password = EmbeddedServerConfig.load(settings.home).flower_password
        os.environ["FLOWER_BASIC_AUTH"] = f"{FLOWER_USER}:{password}"
        print(
            f"Flower's user is {FLOWER_USER}; its password is flower_password in {settings.home}/servers.json"
        )


app = App("gradchord")
try:
    settings = Settings.load()
    # `celery --broker` sets this variable, which takes precedence over GRADCHORD_BROKER_URL.
    broker_url = os.environ.get("CELERY_BROKER_URL")
    app.settings = (
        settings.model_copy(update={"broker_url": _parse_broker_url(broker_url)}) if broker_url else settings
    )
    if gateway := get_gateway():
        if broker_url:
            raise UserError(
                "GRADCHORD_INVITE names the cluster, so leave out --broker and CELERY_BROKER_URL."
            )
        app.member_session = gateway.wait_for_session()
        app.conf.update(build_member_settings(app.member_session.broker_url))
    else:
        app.conf.update(build_celery_settings(app.settings.get_broker_url()))
    if "flower" in sys.argv:
        _secure_flower(settings)
except UserError as error:
    print(f"Error: {error}", file=sys.stderr)
    raise SystemExit(error.exit_status) from None

app.conf.update(
    worker_pool="threads",  # prefork fails with CUDA and on Windows; solo sends no events during a unit
    task_acks_late=True,  # a busy worker must not prefetch a second unit
    worker_log_format="%(asctime)s %(message)s",
)


@app.task(name=COMPUTE_TASK, bind=True, shared=False)
def compute_unit(task: Task, unit: dict[str, Any]) -> Any:
    if result := app.worker.execute_task(task.request.id, unit):
        return result.model_dump(mode="json")
    raise Ignore  # the unit continues in the background, and the coordinator completes its chord part


@app.task(name=SCRIPT_TASK, bind=True, shared=False)
def run_script_unit(task: Task, unit: dict[str, Any]) -> Any:
    return app.worker.execute_task(task.request.id, unit, is_script=True).model_dump(mode="json")
