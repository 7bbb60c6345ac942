"""Detecting the hardware queue for this machine."""

from pathlib import Path

from gradchord.config.job import Queue
from gradchord.models.devices import get_best_device

DEVICE_MODEL_PATH = Path("/proc/device-tree/model")


def detect_queues() -> tuple[Queue, ...]:
    """Return all queues, in order of preference."""
    if get_best_device().type != "cpu":
        return "gpu", "cpu", "pi"
    is_pi = DEVICE_MODEL_PATH.exists() and b"Raspberry Pi" in DEVICE_MODEL_PATH.read_bytes()
    return ("pi", "cpu", "gpu") if is_pi else ("cpu", "pi", "gpu")
