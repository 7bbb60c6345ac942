"""The codec interface, the cast codec, and chunking for block codecs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

Parts = dict[str, Tensor]
Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]


class Codec(ABC):
    layout: Layout
    """The dtype and shape of each encoded tensor."""
    needs_feedback = False
    """Whether the compression error is large enough to require error feedback."""

    @abstractmethod
    def encode(self, vector: Tensor, *, unbiased: bool = False) -> Parts:
        """With `unbiased`, a quantizer rounds stochastically, so that its errors cancel in a mean."""

    @abstractmethod
    def decode_into(self, parts: Parts, target: Tensor, weight: float = 1.0) -> None:
        """Add the decoded vector, times `weight`, to `target`."""

    def validate_parts(self, parts: Parts) -> str | None:
        """For untrusted `parts` with the right layout, return the reason why they cannot be decoded."""
        return None


class CastCodec(Codec):
    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.layout = {"values": (dtype, (size,))}
        self._dtype = dtype

    def encode(self, vector: Tensor, *, unbiased: bool = False) -> Parts:
        return {"values": vector.to(self._dtype)}  # with 8 or more bits, the rounding bias is negligible

    def decode_into(self, parts: Parts, target: Tensor, weight: float = 1.0) -> None:
        target.add_(parts["values"].to(target.device), alpha=weight)


def iter_chunks(vector: Tensor, block_size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield (block indices, view) pairs, sized to fit the CPU cache or to need few GPU kernel launches."""
    blocks_per_chunk = (2**17 if vector.is_cpu else 2**23) // block_size
    for index, chunk in enumerate(torch.split(vector, blocks_per_chunk * block_size)):
        yield slice(index * blocks_per_chunk, (index + 1) * blocks_per_chunk), chunk


def reshape_to_blocks(chunk: Tensor, block_size: int) -> Tensor:
    return (pad(chunk, (0, -len(chunk) % block_size)) if len(chunk) % block_size else chunk).view(
        -1, block_size
    )
