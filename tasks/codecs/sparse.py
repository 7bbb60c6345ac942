"""The largest values of each chunk, at two bits each, with Elias-Fano coded indices.

The size depends only on the vector's length and the density, so an upload URL can be signed for it.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradchord.tasks.codecs.codec import Codec, Parts, iter_chunks, reshape_to_blocks

CHUNK_BITS = 10
CHUNK_SIZE = 1 << CHUNK_BITS
MAGNITUDE_MASK = 0x7FFFFFFF & -CHUNK_SIZE
"""The bits of a float32 without its sign and the end of its mantissa, which then holds the column."""


class SparseCodec(Codec):
    """Keeps `kept_count` of each 1,024 values. A value is a sign, and one of its chunk's two magnitudes.

    Decoding looks values up and computes none, so every device gets the same bits.
    """

    needs_feedback = True

    def __init__(self, size: int, kept_count: int) -> None:
        self._kept_count = kept_count
        self._chunk_count = -(-size // CHUNK_SIZE)
        self._entry_count = self._chunk_count * kept_count
        self._low_bits = (CHUNK_SIZE // kept_count).bit_length() - 1
        self._unary_length = self._entry_count + (self._chunk_count * CHUNK_SIZE >> self._low_bits)
        self.layout = {
            # An index's high bits are a unary gap. Its low bits, sign and magnitude class are bit planes.
            "gaps": (torch.uint8, (-(-self._unary_length // 8),)),
            "planes": (torch.uint8, (self._low_bits + 2, -(-self._entry_count // 8))),
            "scales": (torch.bfloat16, (self._chunk_count, 2)),
        }

    def encode(self, vector: Tensor, *, unbiased: bool = False) -> Parts:
        selected = [
            self._select_largest(reshape_to_blocks(piece, CHUNK_SIZE))
            for _, piece in iter_chunks(vector, CHUNK_SIZE)
        ]
        columns, values = (torch.cat(pieces) for pieces in zip(*selected, strict=True))
        magnitudes = values.abs()
        is_large = magnitudes > magnitudes.mean(1, keepdim=True)
        large_counts, large_sums = is_large.sum(1), (magnitudes * is_large).sum(1)
        small_means = (magnitudes.sum(1) - large_sums) / (self._kept_count - large_counts).clamp(min=1)
        scales = torch.stack([small_means, large_sums / large_counts.clamp(min=1)], 1)
        scales.masked_fill_(scales < 1e-30, 0)  # some devices flush subnormal numbers

        offsets = np.arange(self._chunk_count)[:, None] << CHUNK_BITS
        indices = (columns.cpu().numpy() + offsets).ravel()
        gaps = np.zeros(self._unary_length, bool)
        gaps[(indices >> self._low_bits) + np.arange(self._entry_count)] = True
        low_bits = indices.astype(np.uint16)
        planes = [(low_bits >> bit & 1).astype(bool) for bit in range(self._low_bits)]
        planes += [flags.cpu().numpy().ravel() for flags in (is_large, values < 0)]
        return {
            "gaps": torch.from_numpy(np.packbits(gaps)),
            "planes": torch.from_numpy(np.packbits(planes, axis=1)),
            "scales": scales.bfloat16().cpu(),
        }

    def decode_into(self, parts: Parts, target: Tensor, weight: float = 1.0) -> None:
        """Takes time in proportion to the kept values, not to the length of `target`."""
        indices, planes = self._decode_indices(parts)
        scales = parts["scales"].float()
        classes = torch.from_numpy(planes[-2] + 2 * planes[-1]).view(-1, self._kept_count).long()
        values = torch.cat([scales, -scales], 1).gather(1, classes).view(-1)
        count = int(np.searchsorted(indices, len(target)))  # the last chunk may select padding
        target.index_add_(
            0,
            torch.from_numpy(indices[:count]).to(target.device),
            (values[:count] * weight).to(target.device),
        )

    def validate_parts(self, parts: Parts) -> str | None:
        if (count := int(np.bitwise_count(parts["gaps"].numpy()).sum())) != self._entry_count:
            return f"it has {count} indices; expected {self._entry_count}"
        indices, _ = self._decode_indices(parts)
        return None if (np.diff(indices) > 0).all() else "its indices are not strictly increasing"

    def _select_largest(self, chunks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sorted columns and the values. Keys are unique, so there are no ties to break."""
        keys = chunks.view(torch.int32) & MAGNITUDE_MASK
        keys |= torch.arange(CHUNK_SIZE, dtype=torch.int32, device=chunks.device)
        if chunks.is_cpu:  # NumPy's SIMD selection is several times faster than `topk`
            (array := keys.numpy()).partition(-self._kept_count)
            columns = torch.from_numpy(np.sort(array[:, -self._kept_count :] & CHUNK_SIZE - 1))
        else:
            columns = (keys.topk(self._kept_count, sorted=False).values & CHUNK_SIZE - 1).sort().values
        return columns, chunks.gather(1, columns.long())

    def _decode_indices(self, parts: Parts) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        planes = np.unpackbits(parts["planes"].numpy(), axis=1, count=self._entry_count)
        indices = np.flatnonzero(np.unpackbits(parts["gaps"].numpy()).view(bool))
        indices -= np.arange(self._entry_count)
        indices <<= self._low_bits
        low_bits = np.zeros(self._entry_count, np.uint16)
        for bit in range(self._low_bits):
            low_bits |= planes[bit].astype(np.uint16) << bit
        return indices + low_bits, planes
