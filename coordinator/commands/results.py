"""`generate` and `export`, on the output directory of a job or of a sweep."""

from pathlib import Path

from gradchord.config.terminal import escape_line
from gradchord.coordinator.results.export import export_model
from gradchord.coordinator.results.images import save_generated_images


def run_generate(
    model_path: Path, output_directory: Path, image_count: int, seed: int, recipe_path: Path | None
) -> None:
    save_generated_images(model_path, image_count, output_directory, seed, recipe_path)
    print(f"Wrote {image_count:,} images to {escape_line(output_directory)}")


def run_export(model_path: Path, output_directory: Path, recipe_path: Path | None) -> None:
    export_model(model_path, output_directory, recipe_path)
    print(f"Wrote {escape_line(output_directory)}. Its README.md explains how to load the model.")
