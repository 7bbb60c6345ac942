"""Sample grids, single generated images, and the loss plot."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
lazy from matplotlib.figure import Figure

from gradchord.config.errors import UserError
from gradchord.coordinator.domain.records import IterationRecord
from gradchord.coordinator.results.model_file import get_model_path, load_model
from gradchord.models.evaluation import generate_images
from gradchord.models.recipe import Recipe, to_pixels

GRID_SIDE = 8
GENERATION_BATCH_SIZE = 64
MAX_FRAMES = 60


def render_sample_grid(recipe: Recipe, model: nn.Module) -> bytes | None:
    """The seed is fixed, so that grids from different iterations are comparable."""
    images = generate_images(recipe, model, GRID_SIDE**2, torch.Generator().manual_seed(0))
    if images is None:
        return None
    return _encode_png(torch.cat([torch.cat(tuple(row), dim=2) for row in images.split(GRID_SIDE)], dim=1))


def save_generated_images(
    model_directory: Path, count: int, output_directory: Path, seed: int, recipe_file: Path | None
) -> None:
    recipe, model, _ = load_model(get_model_path(model_directory), recipe_file)
    paths = [output_directory / f"{seed}_{index:06}.png" for index in range(count)]
    if existing_path := next(filter(Path.exists, paths), None):
        raise UserError(f"{existing_path} already exists. Choose another --output or --seed.")
    generator = torch.Generator().manual_seed(seed)
    for batch_start in range(0, count, GENERATION_BATCH_SIZE):
        images = generate_images(recipe, model, GENERATION_BATCH_SIZE, generator)
        if images is None:
            raise UserError(
                f"the model in {model_directory} does not generate images. Its recipe has no sample()."
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        for path, image in zip(
            paths[batch_start : batch_start + GENERATION_BATCH_SIZE], images, strict=False
        ):
            path.write_bytes(_encode_png(image))


def save_animation(path: Path, grid_paths: list[Path]) -> None:
    """Write the sample grids as an animation of at most MAX_FRAMES frames."""
    if grid_paths:
        frames = []
        for grid_path in grid_paths[:: -math.ceil(len(grid_paths) / MAX_FRAMES)][::-1]:
            with Image.open(grid_path) as image:
                frames.append(image.convert("RGB"))
        frames += frames[-1:] * 10  # Pillow merges identical frames into one with a longer duration
        frames[0].save(path, save_all=True, append_images=frames[1:], duration=150, loop=0)


def render_plot(records: Iterable[IterationRecord]) -> bytes | None:
    """Plot all losses in one chart, and each other metric in a separate chart."""
    charts: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for name, value in record.metrics.items():
            charts["loss" if name.endswith("loss") else name][name].append((record.samples_seen, value))
    if not charts:
        return None
    figure = Figure(figsize=(5 * len(charts), 3.6), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(charts), squeeze=False)[0], charts.items(), strict=True
    ):
        for name, points in curves.items():
            axes.plot(*zip(*points, strict=True), label=name, marker="." if len(points) < 40 else "")
        axes.set(title=title, xlabel="samples seen")
        axes.locator_params("x", nbins=5)
        axes.grid(alpha=0.3)
        if len(curves) > 1:
            axes.legend()
    figure.savefig(content := io.BytesIO(), format="png")
    return content.getvalue()


def _encode_png(image: Tensor) -> bytes:
    Image.fromarray(to_pixels(image).permute(1, 2, 0).squeeze(2).numpy()).save(content := io.BytesIO(), "PNG")
    return content.getvalue()
