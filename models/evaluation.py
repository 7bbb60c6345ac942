"""Calls to a recipe's `evaluate`, `sample` and `sample_text` hooks, with validation of their results."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gradchord.config.errors import UserError
from gradchord.models.code_bundle import wrap_user_errors
from gradchord.models.recipe import Batch, Recipe


@torch.no_grad()
def evaluate_model(recipe: Recipe, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
    """Return the recipe's metrics, omitting NaN and infinite values."""
    with wrap_user_errors("model: evaluate() failed"):
        metrics = recipe.evaluate(model, batches)
    try:
        return {str(name): float(value) for name, value in metrics.items() if math.isfinite(value)}
    except AttributeError, TypeError, ValueError, RuntimeError:
        raise UserError(
            f"model: evaluate() should return a dict of single numbers, got {metrics!r:.80}"
        ) from None


@torch.no_grad()
def generate_images(
    recipe: Recipe, model: nn.Module, count: int, generator: torch.Generator
) -> Tensor | None:
    with wrap_user_errors("model: sample() failed"):
        images = recipe.sample(model, count, generator)
    shape = tuple(getattr(images, "shape", ()))
    if images is not None and not (len(shape) == 4 and shape[:2] in ((count, 1), (count, 3))):
        raise UserError(
            f"model: sample() should return the shape ({count}, 1 or 3, height, width), got {shape}."
        )
    return images


@torch.no_grad()
def generate_text(recipe: Recipe, model: nn.Module) -> str | None:
    """The seed is fixed, so that samples from different iterations are comparable."""
    with wrap_user_errors("model: sample_text() failed"):
        text = recipe.sample_text(model, torch.Generator().manual_seed(0))
    if not isinstance(text, str | None):
        raise UserError(f"model: sample_text() should return a str, got {text!r:.80}")
    return text
