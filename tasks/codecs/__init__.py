"""Compression codecs for flat vectors."""

from collections.abc import Sequence

import torch

from gradchord.tasks.codecs.blocks import BlockQuantizer, SignQuantizer
from gradchord.tasks.codecs.codec import CastCodec, Codec
from gradchord.tasks.codecs.low_rank import LowRankCodec
from gradchord.tasks.codecs.sparse import SparseCodec
from gradchord.tasks.codecs.top_k import TopKCodec
from gradchord.tasks.messages import SPARSE_CODECS, WireCodec


def make_codecs(shapes: Sequence[torch.Size]) -> dict[WireCodec, Codec]:
    """Create every codec for vectors that concatenate tensors of `shapes`."""
    size = sum(shape.numel() for shape in shapes)
    return {
        "none": CastCodec(size, torch.float32),
        "bf16": CastCodec(size, torch.bfloat16),
        "int8": BlockQuantizer(size, bits=8),
        "int4": BlockQuantizer(size, bits=4),
        "1bit": SignQuantizer(size),
        "topk": TopKCodec(size),
        "powersgd": LowRankCodec(shapes),
        **{name: SparseCodec(size, int(name.removeprefix("sparse"))) for name in SPARSE_CODECS},
    }
