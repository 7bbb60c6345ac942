"""Serializing updates, deltas and snapshots: a safetensors file of a codec's parts and the exact buffers."""

from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError

from gradchord.models.flat_model import Buffers
from gradchord.tasks.codecs.codec import Codec, Layout, Parts

NO_BUFFERS = Buffers(torch.empty(0), torch.empty(0, dtype=torch.int64))
"""In a payload: the buffers are those of the replica."""


class InvalidPayloadError(ValueError):
    """The payload is malformed, or does not match the model and codec."""


class Payload(NamedTuple):
    parts: Parts
    buffers: Buffers

    def to_bytes(self) -> bytes:
        return safetensors.torch.save({name: tensor.cpu() for name, tensor in self._get_tensors().items()})

    def is_finite(self) -> bool:
        floats = [
            tensor for tensor in self._get_tensors().values() if tensor.is_floating_point() and len(tensor)
        ]
        return all(bound.isfinite() for tensor in floats for bound in tensor.aminmax())

    def _get_tensors(self) -> Parts:
        return {**self.parts, **self.buffers._asdict()}


def get_packed_size(codec: Codec, reference_buffers: Buffers) -> int:
    parts = {name: torch.empty(shape, dtype=dtype) for name, (dtype, shape) in codec.layout.items()}
    return len(Payload(parts, reference_buffers).to_bytes())


def unpack_payload(content: bytes, codec: Codec, reference_buffers: Buffers) -> Payload:
    """Parse untrusted `content`, and validate it against the layout of `codec` and `reference_buffers`."""
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError, KeyError:  # KeyError: a dtype that torch lacks
        raise InvalidPayloadError("the payload is not a safetensors file") from None
    has_buffers = _get_layout(tensors) != codec.layout | _get_layout(NO_BUFFERS._asdict())
    if has_buffers and _get_layout(tensors) != codec.layout | _get_layout(reference_buffers._asdict()):
        raise InvalidPayloadError("the payload's tensors do not match the model")
    buffers = Buffers(*(tensors.pop(name) for name in Buffers._fields))
    if reason := codec.validate_parts(tensors):
        raise InvalidPayloadError(f"the payload is malformed: {reason}")
    payload = Payload(tensors, buffers if has_buffers else reference_buffers)
    if not payload.is_finite():
        raise InvalidPayloadError("the payload contains NaN or infinity")
    return payload


def _get_layout(tensors: Parts) -> Layout:
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
