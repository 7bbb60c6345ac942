"""`model.safetensors`: a plain `state_dict`, with the recipe's name and options in its metadata."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from torch import nn

from gradchord.config.errors import UserError
from gradchord.config.files import write_atomically
from gradchord.config.formats import UnsupportedFormatError, check_format_version
from gradchord.config.job import JobSpec, ModelSpec
from gradchord.config.settings import Settings
from gradchord.coordinator.domain.records import IterationRecord
from gradchord.coordinator.results.output_directory import MODEL_FILE
from gradchord.models.code_bundle import CodeBundle, wrap_user_errors
from gradchord.models.memory import limit_model_memory
from gradchord.models.recipe import DataInfo, Recipe
from gradchord.models.registry import make_recipe

MODEL_FORMAT = 1
DATA_INFO = TypeAdapter(DataInfo)

log = logging.getLogger("gradchord")


class ModelMetadata(NamedTuple):
    spec: ModelSpec
    data: DataInfo
    code_digest: str
    seed: int
    iteration: int
    metrics: dict[str, float]


class LoadedModel(NamedTuple):
    recipe: Recipe
    model: nn.Module
    code: CodeBundle | None


def save_model(
    path: Path,
    model: nn.Module,
    job: JobSpec,
    data: DataInfo,
    code: CodeBundle | None,
    record: IterationRecord,
) -> None:
    state, seen_pointers = {}, set()
    for name, value in model.state_dict().items():
        # safetensors rejects tensors that share memory, as tied weights do.
        state[name] = (value.clone() if value.data_ptr() in seen_pointers else value).contiguous()
        seen_pointers.add(value.data_ptr())
    model_spec = job.model.model_copy(update={"name": Path(job.model.name).name})
    metadata = {
        "format": "pt",
        "gradchord_format": str(MODEL_FORMAT),
        "model": model_spec.model_dump_json(),
        "data": DATA_INFO.dump_json(data).decode(),
        "code": code.digest if code else "",
        "seed": str(job.hyperparameters.seed),
        "metrics": json.dumps(record.metrics),
        **{key: str(getattr(record, key)) for key in ("iteration", "samples_seen", "train_seconds")},
    }
    write_atomically(path, safetensors.torch.save(state, metadata))


def get_model_path(directory_or_file: Path) -> Path:
    return directory_or_file if directory_or_file.is_file() else directory_or_file / MODEL_FILE


def read_metadata(path: Path) -> dict[str, str]:
    """Read the metadata of any safetensors file. Raises if a newer gradchord wrote it."""
    with safe_open(path, "pt") as file:
        metadata: dict[str, str] = file.metadata() or {}
    check_format_version(str(path), int(metadata.get("gradchord_format", 0)), MODEL_FORMAT)
    return metadata


def read_model_metadata(path: Path) -> ModelMetadata:
    with _translate_read_errors(path):
        stored = read_metadata(path)
        spec, data = ModelSpec.parse(json.loads(stored["model"])), DATA_INFO.validate_json(stored["data"])
        seed, iteration = int(stored["seed"]), int(stored["iteration"])
        return ModelMetadata(spec, data, stored["code"], seed, iteration, json.loads(stored["metrics"]))


def load_model(path: Path, recipe_file: Path | None = None) -> LoadedModel:
    """Run only code that was trained on this machine, or `recipe_file`: never code from the model file."""
    header, code = read_model_metadata(path), None
    if header.code_digest:
        trusted_code_path = Settings.load().home / "code" / Path(header.code_digest).name
        if not recipe_file and not trusted_code_path.is_file():
            raise UserError(
                f"{path} was trained elsewhere, with {header.spec.name}. Specify that file with --recipe."
            )
        code = (
            CodeBundle.from_entry_file(recipe_file.absolute())
            if recipe_file
            else CodeBundle.model_validate_json(trusted_code_path.read_bytes())
        )
    elif recipe_file:
        raise UserError(
            f"--recipe: {path} contains the built-in {header.spec.name}, which needs no recipe file."
        )
    with wrap_user_errors(f"{header.spec.name} could not be built"):
        recipe = make_recipe(header.spec, header.data, code)
        torch.manual_seed(header.seed)  # `build` may use random values that are not in the `state_dict`
        with limit_model_memory(recipe):
            model = recipe.build().float()
    with _translate_read_errors(path):
        model.load_state_dict(safetensors.torch.load_file(path))
    return LoadedModel(recipe, model.eval(), code)


def save_trusted_code(code: CodeBundle, home: Path) -> None:
    write_atomically(home / "code" / code.digest, code.to_bytes(), private=True)


def load_initial_weights(source: Path, model: nn.Module, recipe: Recipe) -> None:
    """Load the tensors whose name and shape match, except a classifier head for different classes."""
    with _translate_read_errors(path := get_model_path(source)):
        metadata, stored = read_metadata(path), safetensors.torch.load_file(path)
        classes = DATA_INFO.validate_json(metadata["data"]).classes if "gradchord_format" in metadata else ()
    model_state = model.state_dict()
    matching = {
        name: value
        for name, value in stored.items()
        if name in model_state and model_state[name].shape == value.shape
    }
    if 2 * len(matching) < len(model_state):
        raise UserError(
            f"init_from: only {len(matching)} of the model's {len(model_state)} tensors "
            f"match {path} in name and shape."
        )
    if recipe.needs_labels and classes and classes != recipe.data.classes:
        log.info("%s was trained on other classes.", path)
        for name in _find_head_parameters(model, len(recipe.data.classes)):
            matching.pop(name, None)
    model.load_state_dict(matching, strict=False)
    log.info("Starting from the weights in %s", path)
    if unmatched_names := [name for name in model_state if name not in matching]:
        log.warning(
            "%s has no matching tensors for %s, so they keep their initial values.",
            path,
            ", ".join(unmatched_names),
        )


def _find_head_parameters(model: nn.Module, class_count: int) -> list[str]:
    """Return the parameter names of the last layer with `class_count` rows."""
    for prefix, layer in reversed(list(model.named_modules())):
        parameters = dict(layer.named_parameters(prefix, recurse=False))
        if any(value.ndim > 1 and len(value) == class_count for value in parameters.values()):
            return list(parameters)
    return []


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnsupportedFormatError:
        raise
    except FileNotFoundError:
        raise UserError(f"there is no {path}. Specify the output directory of a finished job.") from None
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{path} is corrupt, or belongs to a different model ({str(error).splitlines()[0]})."
        ) from None
