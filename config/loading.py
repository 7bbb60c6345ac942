"""Loading a job spec from a job file or preset and `--set` overrides."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from gradchord.config.errors import UserError, suggest_name
from gradchord.config.job import JobSpec, expand_shorthands, split_reference

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}
DEFAULT_PRESET = "fashion-gan"
BUILT_IN_DATASETS = ("fashion-sample", "synthetic")
TORCHVISION = "torchvision:"
PATH_PREDICATES: dict[str, Callable[[str], object]] = {
    "model.name": split_reference,
    "dataset.source": lambda text: (
        text and text not in BUILT_IN_DATASETS and not text.startswith(TORCHVISION)
    ),
    "init_from": bool,
    "script.path": bool,
    "publish.tensorboard": bool,
    "publish.git": lambda text: text.startswith((".", "~")),
}
"""The keys that may contain a path, each with a predicate that tests whether a value is one."""
MAX_JOB_BYTES = 65_536
MAX_EXPANDED_CHARACTERS = 1_000_000
MAX_NESTING = 8
MAX_VALUES = 10_000


def load_job(file_or_preset: str, assignments: Iterable[str] = ()) -> JobSpec:
    return apply_overrides(read_job(file_or_preset, Path()), assignments)


def read_job(file_or_preset: str, directory: Path) -> dict[str, Any]:
    path = directory / os.path.expanduser(file_or_preset)  # noqa: PTH111 - pathlib raises on ~unknown
    if not os.path.isfile(path):  # noqa: PTH113
        if file_or_preset not in PRESETS:
            raise UserError(
                f"'{file_or_preset}' is neither a job file nor a preset. "
                + suggest_name(file_or_preset, PRESETS)
            )
        path = PRESETS[file_or_preset]
    return resolve_paths({"name": path.stem, **read_document(path)}, path.parent)


def read_document(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JOB_BYTES:
        raise UserError(f"{path} is too large for a job file: the limit is {MAX_JOB_BYTES // 1024} kB.")
    return parse_document(path.read_bytes(), str(path), is_json=path.suffix.lower() == ".json")


def parse_document(content: bytes, origin: str, *, is_json: bool) -> dict[str, Any]:
    document = _parse_text(content, origin, _load_json if is_json else _load_yaml)
    if not isinstance(document, dict):
        raise UserError(f"{origin} should contain keys with values, such as 'model: cnn'.")
    return document


def resolve_paths(document: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Expand the job's shorthands, and resolve its relative paths against `directory`."""
    try:
        return dict(_make_paths_absolute(expand_shorthands(document), directory))
    except (OSError, RuntimeError) as error:  # the name is too long, or ~user does not exist
        raise UserError(f"a path cannot be used: {getattr(error, 'strerror', error)}") from None


def apply_overrides(document: dict[str, Any], assignments: Iterable[str]) -> JobSpec:
    """Apply each `KEY.PATH=VALUE` assignment to `document`, and validate the result."""
    for assignment in assignments:
        key_path, _, text = assignment.partition("=")
        if not key_path.strip() or not text.strip():
            raise UserError(f"--set {assignment}: expected KEY.PATH=VALUE, such as hyperparameters.lr=0.001")
        document = set_key(document, key_path.strip(), _parse_text(text, f"--set {assignment}"), Path.cwd())
    return JobSpec.parse(document)


def set_key(document: dict[str, Any], key_path: str, value: Any, directory: Path) -> dict[str, Any]:
    for key in reversed(key_path.split(".")):
        value = {key: value}
    _check_size(value, f"{key_path:.80}")
    override = resolve_paths(value, directory)
    if key_path == "model" and isinstance(override["model"], dict) and "name" in override["model"]:
        document = {**document, "model": {}}  # the previous recipe's options do not apply
    return dict(_merge_mappings(document, override))


class _SizeLimitedConstructor(SafeConstructor):
    """Measures the node graph first, as constructing nested merge keys takes exponential time and memory."""

    def construct_document(self, node: Node) -> Any:
        @cache
        def get_expanded_size(node: Node) -> int:
            if isinstance(node, ScalarNode):
                return 1 + len(node.value)
            children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
            if (size := 1 + sum(map(get_expanded_size, children))) > MAX_EXPANDED_CHARACTERS:
                raise ConstructorError(
                    problem=f"aliases and merge keys expand to over {MAX_EXPANDED_CHARACTERS:,} characters",
                    problem_mark=node.start_mark,
                )
            return size

        get_expanded_size(node)
        return super().construct_document(node)


def _load_yaml(text: bytes | str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _SizeLimitedConstructor
    return yaml.load(text)


def _load_json(text: bytes | str) -> Any:
    """JSON escapes an emoji as a surrogate pair, which the YAML parser would not combine."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).most_common(1):
            if count > 1:
                raise ValueError(f'found duplicate key "{key}"')
        return dict(pairs)

    return json.loads(text, object_pairs_hook=reject_duplicate_keys)


def _parse_text(text: bytes | str, origin: str, load: Callable[[bytes | str], Any] = _load_yaml) -> Any:
    try:
        document = load(text)
    except MarkedYAMLError as error:
        has_no_break_space = "\xa0" in (error.problem_mark.buffer or "")
        hint = (
            ". It contains a no-break space; replace it with a regular space." if has_no_break_space else ""
        )
        raise UserError(f"{origin}, line {error.problem_mark.line + 1}: {error.problem}{hint}") from None
    except RecursionError:
        raise UserError(f"{origin} is nested more than {MAX_NESTING} levels deep.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{origin} is not UTF-8 YAML or JSON: {str(error).splitlines()[0]}") from None
    _check_size(document, origin)
    return document


def _check_size(document: Any, origin: str) -> None:
    """Aliases can expand a short file into a cyclic or very large document."""
    level = [document]
    for _ in range(MAX_NESTING + 1):
        containers = [container for container in level if isinstance(container, dict | list)]
        if sum(map(len, containers)) > MAX_VALUES:
            raise UserError(f"{origin} contains more than {MAX_VALUES:,} values.")
        for value in [
            *level,
            *(key for container in containers if isinstance(container, dict) for key in container),
        ]:
            if isinstance(value, str) and re.search(r"[\0\ud800-\udfff]", value):
                raise UserError(f"{origin} contains a character that cannot be stored, in {value!r:.80}")
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{origin} contains {value}; numbers must be finite.")
        level = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    if level:
        raise UserError(f"{origin} is nested more than {MAX_NESTING} levels deep.")


def _merge_mappings(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merge_mappings(base.get(key), value) for key, value in override.items()}


def _make_paths_absolute(document: Any, directory: Path, key_path: str = "") -> Any:
    """Make each path absolute, so that it does not depend on the working directory."""
    if isinstance(document, dict):
        return {
            key: _make_paths_absolute(value, directory, f"{key_path}.{key}".lstrip("."))
            for key, value in document.items()
        }
    if (
        key_path not in PATH_PREDICATES
        or type(document) not in (str, int)
        or not PATH_PREDICATES[key_path](text := str(document))
    ):
        return document
    path, name = split_reference(text) or (Path(text), None)
    path = directory / path.expanduser()
    # A symlink to a file keeps its name, because its target may lack the extension.
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    return str(path) + (f":{name}" if name is not None else "")
