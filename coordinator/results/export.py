"""Exporting a job's results as a directory that does not depend on gradchord."""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from gradchord.config.errors import UserError
from gradchord.coordinator.results.images import save_animation
from gradchord.coordinator.results.model_file import (
    LoadedModel,
    ModelMetadata,
    get_model_path,
    load_model,
    read_model_metadata,
)
from gradchord.coordinator.results.output_directory import MODEL_FILE, sort_by_iteration

PROGRAM_FILE = "model.pt2"

log = logging.getLogger("gradchord")


def export_model(source: Path, output_directory: Path, recipe_file: Path | None) -> None:
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise UserError(f"--output: {output_directory} already exists. Choose a new or empty directory.")
    loaded = load_model(weights_path := get_model_path(_find_best_trial(source) or source), recipe_file)
    with _create_with_rollback(output_directory):
        for name, text in loaded.code.files.items() if loaded.code else ():
            (output_directory / "code" / name).parent.mkdir(parents=True, exist_ok=True)
            (output_directory / "code" / name).write_text(text, encoding="utf-8")
        write_bundle(weights_path, output_directory, _export_program(loaded, output_directory / PROGRAM_FILE))


def write_bundle(weights_path: Path, output_directory: Path, example_input: str | None = None) -> None:
    """Write the weights, a model card and the training history. Runs none of the model's code."""
    shutil.copyfile(weights_path, output_directory / MODEL_FILE)
    metadata, directory = read_model_metadata(output_directory / MODEL_FILE), weights_path.parent
    for name in "metrics.jsonl", "loss.png":
        if (directory / name).exists():
            shutil.copyfile(directory / name, output_directory / name)
    save_animation(
        output_directory / "samples.gif", sort_by_iteration(directory.glob("samples/iteration_*.png"))
    )
    name = _read_summary(directory).get("job", {}).get("name", metadata.spec.name)
    config = {
        "model": metadata.spec.model_dump(mode="json"),
        **asdict(metadata.data),
        "metrics": metadata.metrics,
    }
    (output_directory / "config.json").write_text(
        json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8"
    )
    (output_directory / "README.md").write_text(
        _render_model_card(name, metadata, output_directory, example_input), encoding="utf-8"
    )


def _read_summary(directory: Path) -> dict[str, Any]:
    """Return the summary of a job or a sweep, or {} if `directory` has none."""
    with suppress(OSError, ValueError, AttributeError):
        if (summary := json.loads((directory / "summary.json").read_bytes())).keys() & {"job_id", "sweep_id"}:
            return dict(summary)
    return {}


def _find_best_trial(directory: Path) -> Path | None:
    """Find a sweep's best trial, whose directory, unlike the sweep's, has the training history."""
    trials, best_job_id = list(directory.glob("trial-*")), _read_summary(directory).get("best")
    if trials and not (directory / MODEL_FILE).exists():
        raise UserError(
            f"The sweep in {directory} has no best model yet. Specify one of its trial directories."
        )
    return next(
        (trial for trial in trials if best_job_id and _read_summary(trial).get("job_id") == best_job_id), None
    )


@contextmanager
def _create_with_rollback(directory: Path) -> Iterator[None]:
    """Create `directory`. On an error, restore its previous state: empty or absent."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException as error:
        for path in [directory] if is_new else list(directory.iterdir()):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if isinstance(error, OSError):
            raise UserError(f"Cannot export to {directory}: {error}") from None
        raise


def _export_program(loaded: LoadedModel, path: Path) -> str | None:
    """Save the model with a dynamic batch size. Return code that creates an input, or None on failure."""
    try:
        module, example = loaded.recipe.deployable(loaded.model)
        for parameter in module.parameters():  # a channels-last parameter causes a spurious warning
            parameter.data = parameter.data.contiguous()
        if type(outputs := module(example)) not in (torch.Tensor, tuple, list, dict):
            raise TypeError(
                f"unsupported output type {type(outputs).__name__}; see the recipe's deployable()"
            )
        program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it contains local file paths
        torch.export.save(program, path)
    except Exception as error:
        path.unlink(missing_ok=True)
        log.warning(
            "torch.export cannot trace this model, so there is no %s: %s",
            PROGRAM_FILE,
            str(error).partition("\n")[0],
        )
        return None
    shape = ", ".join(map(str, (4, *example.shape[1:])))
    return (
        f"torch.randn({shape})" if example.is_floating_point() else f"torch.zeros({shape}, dtype=torch.long)"
    )


def _render_model_card(name: str, metadata: ModelMetadata, directory: Path, example_input: str | None) -> str:
    data = metadata.data
    parts = [
        "---\nlibrary_name: pytorch\ntags: [gradchord]\n---",
        f"# {_escape_markdown(name)}",
        f"The model {_escape_markdown(metadata.spec.name)}, trained with gradchord "
        f"for {metadata.iteration:,} iterations.",
        "\n".join(
            [
                "| Metric | Value |",
                "|---|---|",
                *(
                    f"| {_escape_markdown(metric)} | {value:.4g} |"
                    for metric, value in metadata.metrics.items()
                ),
            ]
        ),
        *(
            f"![]({image_name})"
            for image_name in ("samples.gif", "loss.png")
            if (directory / image_name).exists()
        ),
        "## Use",
    ]
    if example_input:
        usage = f'model = torch.export.load("{PROGRAM_FILE}").module()  # already in eval mode'
        usage += f"\noutputs = model({example_input})"
        parts.append(f"```python\nimport torch\n\n{usage}\n```")
    else:
        parts.append(
            f"There is no `{PROGRAM_FILE}` here. For a model that `torch.export` can trace, "
            "`gradchord export THIS_DIRECTORY --output NEW_DIRECTORY` writes one that needs only PyTorch."
        )
    parts.append(f"`{MODEL_FILE}` is the network's `state_dict`, for `safetensors.torch.load_file`.")
    if data.images:
        channels, size, _ = data.shape
        parts.append(
            f"Its images are {'grey' if channels == 1 else 'RGB'}, channels first, from -1 to 1. Each "
            f"is a square center crop, resized to {size} pixels."
        )
    if data.classes or data.columns:
        parts.append("`config.json` names the data's classes, and any columns, in order.")
    return "\n\n".join(parts) + "\n"


def _escape_markdown(text: str) -> str:
    """Collapse whitespace and escape all ASCII punctuation."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))
