"""Block quantization: a few bits per value, and one bf16 scale per block of 128 values."""

from functools import cache, reduce

import numpy as np
import torch
from torch import Tensor

from gradchord.tasks.codecs.codec import Codec, Parts, iter_chunks, reshape_to_blocks

BLOCK_SIZE = 128
MIN_SCALE = 1e-30  # above the subnormal numbers, which some devices flush to zero


class BlockQuantizer(Codec):
    """Quantizes to signed integers. Decoding is bit-identical on every device."""

    def __init__(self, size: int, bits: int) -> None:
        block_count = -(-size // BLOCK_SIZE)
        self.layout = {
            "codes": (torch.uint8, (block_count, BLOCK_SIZE * bits // 8)),
            "scales": (torch.bfloat16, (block_count, 1)),
        }
        self._bits = bits
        self._zero_point = 2 ** (bits - 1) - 1.0

    def encode(self, vector: Tensor, *, unbiased: bool = False) -> Parts:
        codes, scales, noise = [], [], None
        for _, chunk_values in iter_chunks(vector, BLOCK_SIZE):
            blocks = reshape_to_blocks(chunk_values, BLOCK_SIZE)
            if noise is None:  # all chunks reuse the same noise, which is expensive to generate
                noise = torch.rand_like(blocks) if unbiased else torch.full_like(blocks, 0.5)
            levels, scale = self._quantize_blocks(blocks, noise[: len(blocks)])
            codes.append(self._pack_levels(levels.to(torch.uint8)))
            scales.append(scale)
        return {"codes": torch.cat(codes), "scales": torch.cat(scales)}

    def decode_into(self, parts: Parts, target: Tensor, weight: float = 1.0) -> None:
        for rows, chunk_values in iter_chunks(target, BLOCK_SIZE):
            codes, scales = (parts[name][rows].to(target.device) for name in ("codes", "scales"))
            values = self._dequantize_blocks(self._unpack_levels(codes), scales)
            chunk_values.add_(values.view(-1)[: len(chunk_values)], alpha=weight)

    def _quantize_blocks(self, blocks: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        # The 0.5% margin keeps the largest value in range when the cast to bf16 rounds the scale down.
        scale = _cast_scale(blocks.abs().amax(1, keepdim=True) * (1.005 / self._zero_point))
        levels = torch.addcdiv(noise, blocks, scale.float().clamp_(min=MIN_SCALE))
        return levels.add_(self._zero_point).clamp_(0, 2 * self._zero_point), scale

    def _dequantize_blocks(self, levels: Tensor, scales: Tensor) -> Tensor:
        # The product of two 8-bit significands is exact in float32.
        return levels.float().sub_(self._zero_point).mul_(scales.float())

    def _pack_levels(self, levels: Tensor) -> Tensor:
        packed, *others = levels.chunk(8 // self._bits, dim=1)
        for index, other in enumerate(others, start=1):
            packed = packed.add(other, alpha=1 << index * self._bits)
        return packed

    def _unpack_levels(self, codes: Tensor) -> Tensor:
        mask = 2**self._bits - 1
        return torch.cat([codes >> shift & mask for shift in range(0, 8, self._bits)], dim=1)


class SignQuantizer(BlockQuantizer):
    """One bit per value, following DRIVE (Vargaftik and others, 2021).

    Each block is rotated to equalize its magnitudes, and its signs are scaled to give an unbiased estimate.
    Error feedback would delay part of each update by an iteration, which harms a GAN more than the noise.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size, bits=1)
        self._zero_point = 0.5

    def _quantize_blocks(self, blocks: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        rotated = blocks @ _get_rotation_matrix(blocks.device)
        squared_norm, l1_norm = rotated.square().sum(1, keepdim=True), rotated.abs().sum(1, keepdim=True)
        return rotated > 0, _cast_scale(2 * squared_norm / l1_norm.clamp_(min=MIN_SCALE))

    def _dequantize_blocks(self, levels: Tensor, scales: Tensor) -> Tensor:
        return super()._dequantize_blocks(levels, scales) @ _get_rotation_matrix(levels.device).T


@cache
def _get_rotation_matrix(device: torch.device) -> Tensor:
    """Return a normalized Hadamard matrix with pseudorandomly negated rows."""
    hadamard: Tensor = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 7) / BLOCK_SIZE**0.5
    signs = np.random.RandomState(0).choice([-1, 1], (BLOCK_SIZE, 1))  # stable across NumPy versions
    return (hadamard * torch.from_numpy(signs)).to(device)


def _cast_scale(scale: Tensor) -> Tensor:
    return scale.masked_fill_(scale < MIN_SCALE, 0).bfloat16()
