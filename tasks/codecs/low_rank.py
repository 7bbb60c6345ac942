"""Low-rank factorization of each matrix, following PowerSGD (Vogels, Karimireddy and Jaggi, 2019)."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradchord.tasks.codecs.codec import Codec, Parts

RANK = 4
POWER_ITERATIONS = 2
"""PowerSGD runs one, warm-started from its last result. Two from a random start need no worker state."""


class LowRankCodec(Codec):
    needs_feedback = True

    def __init__(self, shapes: Sequence[torch.Size]) -> None:
        self._matrix_shapes = [(shape[0], shape[1:].numel()) if shape else (1, 1) for shape in shapes]
        self._encoded_sizes = [
            min(rows * columns, RANK * (rows + columns)) for rows, columns in self._matrix_shapes
        ]
        self.layout = {"factors": (torch.bfloat16, (sum(self._encoded_sizes),))}

    def encode(self, vector: Tensor, *, unbiased: bool = False) -> Parts:
        factors = []
        for matrix, size in zip(self._iter_matrices(vector), self._encoded_sizes, strict=True):
            if size == matrix.numel():  # the factors would be no smaller than the matrix
                factors.append(matrix.flatten())
                continue
            right = torch.randn(RANK, matrix.shape[1], device=vector.device)
            for _ in range(POWER_ITERATIONS):
                left = torch.linalg.qr((matrix @ right.T).cpu()).Q.to(vector.device)  # MPS has no QR
                right = left.T @ matrix
            factors += [left.flatten(), right.flatten()]
        return {"factors": torch.cat(factors).bfloat16()}

    def decode_into(self, parts: Parts, target: Tensor, weight: float = 1.0) -> None:
        segments = parts["factors"].to(target.device).float().split(self._encoded_sizes)
        for matrix, segment in zip(self._iter_matrices(target), segments, strict=True):
            if len(segment) == matrix.numel():
                matrix.add_(segment.view_as(matrix), alpha=weight)
            else:
                left, right = segment.tensor_split([len(matrix) * RANK])
                matrix.addmm_(left.view(-1, RANK), right.view(RANK, -1), alpha=weight)

    def _iter_matrices(self, vector: Tensor) -> Iterator[Tensor]:
        segments = vector.split([rows * columns for rows, columns in self._matrix_shapes])
        return (segment.view(shape) for segment, shape in zip(segments, self._matrix_shapes, strict=True))
