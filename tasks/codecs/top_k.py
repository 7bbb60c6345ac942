"""Top-k sparsification by block. Selection within short blocks is fast, and each index fits in one byte."""

import torch
from torch import Tensor

from gradchord.tasks.codecs.codec import Codec, Parts, iter_chunks, reshape_to_blocks

BLOCK_SIZE = 256
VALUES_PER_BLOCK = 4
INDICES_KEY = "places"
"""The tensor's name in stored payloads."""


class TopKCodec(Codec):
    needs_feedback = True

    def __init__(self, size: int) -> None:
        shape = (-(-size // BLOCK_SIZE), VALUES_PER_BLOCK)
        self.layout = {INDICES_KEY: (torch.uint8, shape), "values": (torch.bfloat16, shape)}

    def encode(self, vector: Tensor, *, unbiased: bool = False) -> Parts:
        indices, values = [], []
        for _, chunk in iter_chunks(vector, BLOCK_SIZE):
            blocks = reshape_to_blocks(chunk, BLOCK_SIZE)
            indices.append(blocks.abs().topk(VALUES_PER_BLOCK, sorted=False).indices)
            values.append(blocks.gather(1, indices[-1]))
        return {INDICES_KEY: torch.cat(indices).to(torch.uint8), "values": torch.cat(values).bfloat16()}

    def decode_into(self, parts: Parts, target: Tensor, weight: float = 1.0) -> None:
        for rows, chunk in iter_chunks(target, BLOCK_SIZE):
            indices, values = (parts[name][rows].to(target.device) for name in (INDICES_KEY, "values"))
            blocks = chunk.new_zeros(len(indices), BLOCK_SIZE).scatter_add_(1, indices.long(), values.float())
            chunk.add_(blocks.view(-1)[: len(chunk)], alpha=weight)
