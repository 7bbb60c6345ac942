"""Rejects a model that cannot fit in the coordinator's memory, before its weights are allocated."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from gradchord.config.errors import UserError
from gradchord.models.recipe import Recipe
from gradchord.models.registry import BUILT_IN_RECIPES

CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
"""A container's memory limit, under cgroup v2 and v1."""
FROZEN_PARAMETER_BYTES = 8
"""Two float32 copies: in the model that is trained, and in the one that is evaluated."""
TRAINED_PARAMETER_BYTES = 16
"""Two more: in the copy of the workers' weights, and in the sum of their updates."""


def get_memory_limit() -> int:
    """An upper bound in bytes. Free memory would make the same job pass at one time and fail at another."""
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # the file is absent, or contains "max"
            limits.append(int(Path(path).read_text()))
    with suppress(AttributeError):  # only Linux and FreeBSD have RLIMIT_AS
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def check_parameters_fit(parameters: Iterable[nn.Parameter]) -> None:
    parameter_count = required_bytes = 0
    for parameter in parameters:
        parameter_count += (count := parameter.numel())
        required_bytes += count * (
            TRAINED_PARAMETER_BYTES if parameter.requires_grad else FROZEN_PARAMETER_BYTES
        )
    if required_bytes > (limit_bytes := get_memory_limit()):
        raise _create_error(f"{parameter_count:,}", required_bytes, limit_bytes)


@contextmanager
def limit_model_memory(recipe: Recipe) -> Iterator[None]:
    """Wrap the call of `recipe.build()` in this, while holding `RNG_LOCK`: the hook is process-wide.

    A built-in model is first measured on the meta device. Any other `build` may read files or tensor values,
    so its parameters are counted as layers register them, which is before their memory is initialized.
    """
    if any(type(recipe).build is built_in.build for built_in in BUILT_IN_RECIPES.values()):
        with torch.device("meta"), _SkipInitialization():
            check_parameters_fit(recipe.build().parameters())
    limit_bytes, parameter_count = get_memory_limit(), 0
    live_parameters = WeakValueDictionary[int, nn.Parameter]()

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal parameter_count
        if is_lazy(parameter) or parameter.is_meta:
            return
        live_parameters[id(parameter)] = parameter
        parameter_count += parameter.numel()
        # `build` may still freeze any parameter, so each counts as frozen.
        if parameter_count * FROZEN_PARAMETER_BYTES > limit_bytes:
            parameter_count = sum(map(torch.numel, live_parameters.values()))  # without tied or deleted ones
            if (required_bytes := parameter_count * FROZEN_PARAMETER_BYTES) > limit_bytes:
                raise _create_error(f"at least {parameter_count:,}", required_bytes, limit_bytes)

    with register_module_parameter_registration_hook(count_parameter):
        yield


class _SkipInitialization(TorchFunctionMode):
    """Skips random initializers, whose meta kernels import sympy, which would delay each start."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__.endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _create_error(parameter_count: str, required_bytes: int, limit_bytes: int) -> UserError:
    return UserError(
        f"model: it has {parameter_count} parameters, which need at least {required_bytes / 1e9:,.1f} GB of "
        f"memory; this machine's limit is {limit_bytes / 1e9:,.1f} GB. Reduce the model's size options, "
        "such as width or depth, or dataset.image_size."
    )
