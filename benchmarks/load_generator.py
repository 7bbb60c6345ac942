"""Many simulated workers in one process: `python -m benchmarks.load_generator COUNT`.

Each slot has its own name and heartbeat. It computes nothing, and uploads a precomputed update.
"""

import os
import sys
from functools import cache, partial
from queue import SimpleQueue
from threading import Lock
from typing import Any

from celery import Celery

from gradchord.config.job import JobSpec
from gradchord.models.data.order import count_samples
from gradchord.models.flat_model import FlatModel
from gradchord.models.recipe import DataInfo
from gradchord.models.registry import make_recipe
from gradchord.tasks.broker import COMPUTE_TASK, build_celery_settings, get_worker_queue
from gradchord.tasks.codecs import make_codecs
from gradchord.tasks.messages import Heartbeat, MachineInfo, TaskResult, UpdateResult, WorkUnit
from gradchord.tasks.payloads import Payload
from gradchord.tasks.transfer import upload_blob
from gradchord.tasks.worker.heartbeat import HeartbeatSender
from gradchord.tasks.worker.log_buffer import BufferedLogHandler

MACHINE = MachineInfo(host="slots", device="none", gpus=0, cores=1, memory_bytes=0)


def main(slot_count: int, url: str) -> None:
    units: dict[str, WorkUnit | None] = {f"slot-{index}": None for index in range(slot_count)}
    job_fields: dict[str, Any] = {}
    free_slots: SimpleQueue[tuple[str, HeartbeatSender]] = SimpleQueue()
    update_lock = Lock()

    def build_heartbeat(name: str) -> Heartbeat:
        unit = units[name]
        unit_fields = {"unit_id": unit.id, "uploading": True} if unit else {}
        return Heartbeat(name=name, queues=("cpu",), machine=MACHINE, **unit_fields, **job_fields)

    app = Celery("slots")
    app.conf.update(build_celery_settings(url), task_acks_late=True)

    @app.task(name=COMPUTE_TASK)
    def compute_update(message: dict[str, Any]) -> Any:
        (name, sender), unit = free_slots.get(), WorkUnit.model_validate(message)
        units[name] = unit
        job_fields.update(job_id=unit.job_id, iteration=unit.weights.iteration)
        sender.send()
        with update_lock:
            content = _build_update(unit.job, unit.data)
        zero_usage = {"bytes_down": 0, "download_seconds": 0, "compute_seconds": 0, "upload_seconds": 0}
        update = upload_blob(unit.upload_url, content)
        result = UpdateResult(
            samples=count_samples(unit.spans), steps=1, losses={}, codec="int4", update=update, **zero_usage
        )
        units[name] = None
        sender.send()
        free_slots.put((name, sender))
        return TaskResult(unit_id=unit.id, worker=name, outcome=result).model_dump(mode="json")

    for name in units:
        sender = HeartbeatSender(url, name, BufferedLogHandler(), partial(build_heartbeat, name), print)
        sender.start()
        free_slots.put((name, sender))
    queues = ",".join(["cpu", *(get_worker_queue("cpu", name) for name in units)])
    flags = "--pool=threads", f"--concurrency={slot_count}", "--without-mingle"
    app.worker_main(["worker", "-Q", queues, *flags])


@cache
def _build_update(job: JobSpec, data: DataInfo) -> bytes:
    flat_model = FlatModel(make_recipe(job.model, data), seed=0)
    parts = make_codecs(flat_model.shapes)["int4"].encode(flat_model.parameters / 1000)
    return Payload(parts, flat_model.get_buffers()).to_bytes()


if __name__ == "__main__":
    main(int(sys.argv[1]), os.environ["GRADCHORD_BROKER_URL"])
