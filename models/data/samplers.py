"""The samplers other than `shuffled`. With each, an epoch still visits every sample exactly once."""

import torch
from torch import Tensor

HARD_EXAMPLE_FRACTION = 0.5
INITIAL_EASY_FRACTION = 0.25


def stratify_indices(labels: Tensor) -> Tensor:
    """Return a permutation that spreads each class evenly and preserves the order within it."""
    by_class = labels.argsort(stable=True)
    _, counts = labels[by_class].unique_consecutive(return_counts=True)
    positions = torch.cat(
        [(torch.arange(count, dtype=torch.float64) + 0.5) / count for count in counts.tolist()]
    )
    return by_class[positions.argsort(stable=True)]


def get_training_fraction(sampler: str, progress: float) -> float:
    """Return the fraction of each batch to train on. `easy_to_hard` reaches 1 halfway through the job."""
    if sampler == "easy_to_hard":
        return min(1.0, INITIAL_EASY_FRACTION + 2 * progress * (1 - INITIAL_EASY_FRACTION))
    return HARD_EXAMPLE_FRACTION if sampler == "hard_examples" else 1.0


def select_by_loss(sampler: str, losses: Tensor, fraction: float) -> Tensor:
    count = min(len(losses), max(2, round(fraction * len(losses))))
    return losses.topk(count, largest=sampler == "hard_examples").indices
