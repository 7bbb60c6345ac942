"""A byte-level GPT, trained from scratch on plain text."""

import math
from collections.abc import Iterable
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, relu, rms_norm, scaled_dot_product_attention
from torch.optim import Optimizer

from gradchord.config.base import StrictModel
from gradchord.config.errors import UserError
from gradchord.models.data.text import Sequences, read_sequences
from gradchord.models.muon import Muon
from gradchord.models.recipe import Batch, DataInfo, Recipe

VOCABULARY_SIZE = 256
HEAD_SIZE = 32
EMBEDDING_LR_FACTOR = 8
SAMPLING_TEMPERATURE = 0.8
SAMPLE_BYTES = 300


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width, bias=False)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.contract = nn.Linear(4 * width, width, bias=False)
        for layer in self.attention_output, self.contract:  # each block starts as the identity
            nn.init.zeros_(layer.weight)

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        heads = (
            self.query_key_value(_apply_rms_norm(hidden))
            .unflatten(2, (3, -1, HEAD_SIZE))
            .permute(2, 0, 3, 1, 4)
        )
        query, key = _rotate_pairs(_apply_rms_norm(heads[:2]), *rotation)
        attended = scaled_dot_product_attention(query, key, heads[2], is_causal=True)
        hidden = hidden + self.attention_output(attended.transpose(1, 2).flatten(2))
        expanded = relu(self.expand(_apply_rms_norm(hidden)))
        return hidden + self.contract(expanded * expanded)  # type: ignore[no-any-return]


class Transformer(nn.Module):
    """Maps byte values of the shape (batch, length) to the logits of each next byte."""

    cosines: Tensor
    sines: Tensor

    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY_SIZE, bias=False)
        nn.init.zeros_(self.head.weight)
        # Rotary position embeddings (Su and others, 2021). On the meta device, these operators import sympy.
        frequencies = 1000 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device="cpu")
        angles = torch.outer(torch.arange(context, device="cpu"), frequencies)
        self.register_buffer("cosines", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sines", torch.cat([-angles.sin(), angles.sin()], 1), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, length = self.embedding(tokens), tokens.shape[1]
        for block in self.blocks:
            hidden = block(hidden, (self.cosines[:length], self.sines[:length]))
        logits: Tensor = self.head(_apply_rms_norm(hidden))
        return logits


class Gpt(Recipe):
    class Options(StrictModel):
        width: int = Field(128, ge=HEAD_SIZE, le=8192, multiple_of=HEAD_SIZE)
        depth: int = Field(4, ge=1, le=64)
        context: int = Field(128, ge=2, le=8192)

    batch_size = 16
    lr = 3e-3
    goal = ("min", "bits_per_byte")

    def __init__(self, data: DataInfo, options: Options) -> None:
        super().__init__(data, options)
        if (data.kind, data.shape) != ("integer", (options.context + 1,)):
            raise UserError("dataset: gpt needs a text file, or a directory or an archive of text files.")

    @classmethod
    def read(cls, path: Path, options: Options) -> tuple[Sequences, Sequences]:
        return read_sequences(path, options.context + 1)

    def build(self) -> nn.Module:
        return Transformer(self.options.width, self.options.depth, self.options.context)

    def loss(self, model: Transformer, inputs: Tensor, targets: Tensor) -> Tensor:
        """Each sample is `context` + 1 consecutive bytes."""
        return cross_entropy(model(inputs[:, :-1]).flatten(0, 1).float(), inputs[:, 1:].flatten())

    def optimizer(self, model: Transformer) -> Optimizer:
        groups = [
            {"params": model.blocks.parameters(), "orthogonal": True},
            {"params": model.embedding.parameters(), "lr": self.lr * EMBEDDING_LR_FACTOR},
            {"params": model.head.parameters()},
        ]
        return Muon(groups, self.lr, (0.9, 0.99))

    def schedule(self, progress: float) -> float:
        return min(0.1 + progress * 30, 1.0, 0.02 + (1 - progress) * 1.5)

    def evaluate(self, model: Transformer, batches: Iterable[Batch]) -> dict[str, float]:
        loss = super().evaluate(model, batches)["held_out_loss"]
        return {"bits_per_byte": loss / math.log(2), "held_out_loss": loss}

    def sample_text(self, model: Transformer, generator: torch.Generator) -> str:
        tokens = torch.tensor([[ord("\n")]])
        for _ in range(SAMPLE_BYTES):
            logits = model(tokens[:, -self.options.context :])[:, -1] / SAMPLING_TEMPERATURE
            tokens = torch.cat([tokens, torch.multinomial(logits.softmax(1), 1, generator=generator)], 1)
        return bytes(tokens[0, 1:].tolist()).decode(errors="replace")

    def deployable(self, model: Transformer) -> tuple[nn.Module, Tensor]:
        return model, torch.zeros(2, self.options.context, dtype=torch.int64)


def _apply_rms_norm(hidden: Tensor) -> Tensor:
    return rms_norm(hidden, hidden.shape[-1:])


def _rotate_pairs(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    return torch.addcmul(heads * cosines, heads.roll(HEAD_SIZE // 2, -1), sines).to(heads.dtype)
