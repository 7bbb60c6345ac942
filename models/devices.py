"""Selection of the compute device and its fastest precision."""

import ctypes
import platform
from collections.abc import Sequence

import torch

from gradchord.config.errors import UserError, suggest_name
from gradchord.config.job import JobSpec, Precision


def get_best_device() -> torch.device:
    return find_devices(None, prefer_gpu=True)[0]


def find_devices(names: str | None, *, prefer_gpu: bool) -> list[torch.device]:
    """Return the comma-separated `names`; otherwise all GPUs if `prefer_gpu`; otherwise the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    gpus += ["mps"] if torch.backends.mps.is_available() else []
    selected_names = names.replace(",", " ").split() if names else gpus if prefer_gpu else []
    for name in selected_names:
        if name not in (*gpus, "cpu"):
            raise UserError(f"GRADCHORD_DEVICES: there is no '{name}'. {suggest_name(name, [*gpus, 'cpu'])}")
    return [torch.device(name) for name in selected_names or ["cpu"]]


def describe_devices(devices: Sequence[torch.device]) -> str:
    device, count_prefix = devices[0], f"{len(devices)} x " if len(devices) > 1 else ""
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{count_prefix}{device.type} ({model})"


def keep_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the OS, which causes page faults on every batch."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(m_trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 32 << 20)


def is_out_of_memory(error: Exception) -> bool:
    # Only the CUDA allocator raises a dedicated exception type.
    markers = ("DefaultCPUAllocator", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        marker in str(error) for marker in markers
    )


def choose_precision(job: JobSpec, device: torch.device) -> Precision:
    """Choose by hardware capability, not by benchmark, so that identical devices get the same precision."""
    if job.hyperparameters.precision != "auto":
        return job.hyperparameters.precision
    if job.mode.exchanges_gradients and job.mode.update_codec == "none":
        return "fp32"  # the job requires exact gradients
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 and not job.mode.exchanges_gradients else "fp32"
    if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        return "bf16"
    return "fp32"
