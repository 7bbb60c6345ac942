"""A recipe's model, with its trainable parameters and buffers exposed as flat vectors."""

import threading
from collections import defaultdict
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradchord.config.errors import UserError
from gradchord.models.recipe import Recipe

CPU = torch.device("cpu")
RNG_LOCK = threading.RLock()
"""Held by any thread that runs recipe code, because all jobs in a process share torch's global generator."""


class Buffers(NamedTuple):
    """State that no optimizer updates, such as BatchNorm's running statistics and batch count."""

    floats: Tensor
    integers: Tensor


class BufferAverager:
    """The mean of several workers' buffers, weighted by sample count."""

    def __init__(self, template: Buffers) -> None:
        self._totals = [torch.zeros_like(buffer, dtype=torch.float64) for buffer in template]
        self._sample_count = 0

    def add_buffers(self, buffers: Buffers, sample_count: int) -> None:
        for total, buffer in zip(self._totals, buffers, strict=True):
            total.add_(buffer, alpha=sample_count)
        self._sample_count += sample_count

    def get_mean(self) -> Buffers:
        floats, integers = (total / self._sample_count for total in self._totals)
        return Buffers(floats.float(), integers.round().long())


class FlatModel:
    def __init__(self, recipe: Recipe, seed: int, device: torch.device = CPU) -> None:
        self.recipe = recipe
        self.device = device
        with RNG_LOCK:
            torch.manual_seed(seed)
            # Build on the CPU, where a seed gives the same weights on every machine.
            self.model = recipe.build().float().to(device)
        _check_supported(self.model)
        self._trainable_parameters = [
            parameter for parameter in self.model.parameters() if parameter.requires_grad
        ]
        self.shapes = [parameter.shape for parameter in self._trainable_parameters]
        # Use the strides of a dense copy, because a parameter may be a slice of a larger tensor.
        self._strides = [
            torch.empty_like(parameter, device="meta").stride() for parameter in self._trainable_parameters
        ]
        self.parameters = torch.empty(sum(shape.numel() for shape in self.shapes), device=device)
        """Every trained parameter is a view of this vector."""
        self._views = self.create_views(self.parameters)
        self.rebind_parameters()
        state = self.model.state_dict()
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name in state}
        self._buffer_names = [name for name, buffer in buffers.items() if _can_be_averaged(buffer)]
        self._frozen_names = [
            name for name, value in self.model.named_parameters() if not value.requires_grad
        ]
        self._frozen_names += [name for name in buffers if name not in self._buffer_names]

    def create_views(self, vector: Tensor) -> list[Tensor]:
        """Split `vector` into views with the parameters' shapes and memory formats."""
        chunks = vector.split([shape.numel() for shape in self.shapes])
        return list(map(Tensor.as_strided, chunks, self.shapes, self._strides, strict=True))

    def rebind_parameters(self) -> None:
        """Copy into the flat vector any parameter whose storage was replaced, as by `p.data = ...`."""
        for parameter, view in zip(self._trainable_parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data).detach()

    def bind_gradients(self, vector: Tensor | None) -> None:
        """Make the gradients views of `vector`, so that `backward` accumulates into it. None clears them."""
        views = [None] * len(self._trainable_parameters) if vector is None else self.create_views(vector)
        for parameter, view in zip(self._trainable_parameters, views, strict=True):
            parameter.grad = view

    def check_parameters_unchanged(self) -> None:
        """Raise `UserError` if the set of trainable parameter objects has changed since `build`."""
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if list(map(id, trainable)) != list(map(id, self._trainable_parameters)):
            raise UserError("model: after build(), code may only load weights, not replace or freeze layers.")

    def drop_empty_gradients(self) -> None:
        """Match plain PyTorch, where an unused parameter has no gradient and therefore no weight decay."""
        for parameter in self._trainable_parameters:
            if parameter.grad is not None and not parameter.grad.any():
                parameter.grad = None

    def pack_frozen(self) -> bytes | None:
        state = self.model.state_dict()
        frozen = {name: state[name].cpu().contiguous() for name in self._frozen_names}
        return safetensors.torch.save(frozen) if frozen else None

    def load_frozen(self, content: bytes) -> None:
        state = self.model.state_dict()
        for name, value in safetensors.torch.load(content).items():
            state[name].copy_(value)

    def get_buffers(self) -> Buffers:
        floats, integers = self._group_buffers_by_dtype()
        return Buffers(
            _concatenate_tensors(floats, torch.float32), _concatenate_tensors(integers, torch.int64)
        )

    def get_variance_mask(self) -> Tensor:
        """Return a mask over the float buffers that selects each `running_var` of a normalization layer."""
        buffers = {name: self.model.get_buffer(name) for name in self._buffer_names}
        masks = [
            torch.full_like(buffer, name.rpartition(".")[2] == "running_var")
            for name, buffer in buffers.items()
            if buffer.is_floating_point()
        ]
        return _concatenate_tensors(masks, torch.bool)

    def load(self, parameters: Tensor, buffers: Buffers) -> None:
        self.parameters.copy_(parameters)
        self.load_buffers(buffers)

    def load_buffers(self, buffers: Buffers) -> None:
        for group, vector in zip(self._group_buffers_by_dtype(), buffers, strict=True):
            chunks = vector.to(self.device).split([buffer.numel() for buffer in group]) if group else ()
            for buffer, chunk in zip(group, chunks, strict=True):
                buffer.copy_(chunk.view(buffer.shape))

    def _group_buffers_by_dtype(self) -> tuple[list[Tensor], list[Tensor]]:
        buffers = [self.model.get_buffer(name) for name in self._buffer_names]
        floats = [buffer for buffer in buffers if buffer.is_floating_point()]
        return floats, [buffer for buffer in buffers if not buffer.is_floating_point()]


def _check_supported(model: nn.Module) -> None:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not trainable:
        raise UserError("model: it has no parameters to train.")
    for name, parameter in trainable.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise UserError(f"model: {name} is lazy. Call the model on one batch before build() returns it.")
        if parameter.is_complex():
            raise UserError(
                f"model: {name} is complex. Store it as real pairs, and use torch.view_as_complex."
            )


def _can_be_averaged(buffer: Tensor) -> bool:
    """Complex or non-finite buffers, such as an attention mask of -inf, are treated as constants."""
    return not buffer.is_complex() and bool(buffer.isfinite().all())


def _concatenate_tensors(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    chunks = [tensor.flatten().to(dtype) for tensor in tensors]
    return torch.cat(chunks).cpu() if chunks else torch.empty(0, dtype=dtype)


class OptimizerGroup:
    """A recipe's optimizers, under one learning rate, with state that can be stored as plain tensors."""

    def __init__(self, flat_model: FlatModel) -> None:
        self.by_loss: dict[str, Optimizer] = flat_model.recipe.optimizers(flat_model.model)
        parameter_ids = [
            id(parameter)
            for optimizer in self.by_loss.values()
            for parameter in get_optimizer_parameters(optimizer)
        ]
        if len(set(parameter_ids)) < len(parameter_ids):
            raise UserError(
                "model: a parameter is in two optimizers, so each would step it on both losses. Assign "
                "it to one, and add the other term to that optimizer's loss."
            )
        self._lr_ratios = [group["lr"] / flat_model.recipe.lr for group in self.get_param_groups()]
        self._max_norm = flat_model.recipe.max_grad_norm

    def clip_gradients(self, optimizer: Optimizer) -> None:
        if self._max_norm:
            torch.nn.utils.clip_grad_norm_(get_optimizer_parameters(optimizer), self._max_norm)

    def set_lr(self, lr: float) -> None:
        for group, ratio in zip(self.get_param_groups(), self._lr_ratios, strict=True):
            group["lr"] = lr * ratio

    def get_param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.by_loss.values() for group in optimizer.param_groups]

    def reset(self) -> None:
        for optimizer in self.by_loss.values():
            optimizer.state.clear()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state, keyed `loss/parameter/slot`. It is valid until the next step.

        The key of a Python scalar ends in `#`.
        """
        state = {}
        for name, optimizer in self.by_loss.items():
            for index, slots in optimizer.state_dict()["state"].items():
                for slot, value in slots.items():
                    if isinstance(value, Tensor):
                        state[f"{name}/{index}/{slot}"] = value.cpu().contiguous()
                    elif value is not None:
                        dtype = torch.int64 if isinstance(value, int) else torch.float64
                        state[f"{name}/{index}/{slot}#"] = torch.tensor(value, dtype=dtype)
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, optimizer in self.by_loss.items():
            slots: dict[int, dict[str, object]] = defaultdict(dict)
            parameters = get_optimizer_parameters(optimizer)
            for key, value in state.items():
                loss_name, index, slot = key.rsplit("/", 2)
                if loss_name != name:
                    continue
                # Fused optimizers index raw memory, so each slot needs its parameter's strides.
                parameter = parameters[int(index)]
                matches_parameter = value.shape == parameter.shape and value.dtype == parameter.dtype
                value = torch.empty_like(parameter if matches_parameter else value).copy_(value)
                slots[int(index)][slot.removesuffix("#")] = value.item() if slot.endswith("#") else value
            optimizer.load_state_dict(
                {"state": slots, "param_groups": optimizer.state_dict()["param_groups"]}
            )


def get_optimizer_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
