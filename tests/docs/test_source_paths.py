"""The files, modules, functions and make targets that the pages name exist."""

import ast
import re

import pytest

from tests.docs.pages import DOCS, PAGES, list_code_spans, list_shell_lines, list_table_rows
from tests.support.processes import ROOT

PATH_PATTERN = re.compile(
    r"(?<![^\s=])(?:benchmarks|config|coordinator|deploy|docs|examples|gradchord|models|tasks|tests)/[\w./*-]*"
)
NOT_SOURCE_PATHS = {
    "deploy/coordinator",  # a Kubernetes Deployment
    "gradchord/JOB_ID",  # a git branch
    "gradchord/queue",  # a Kubernetes label
    "models/JOB_ID.safetensors",  # a bucket key
}

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def get_code_text(page):
    return "\n".join([*list_shell_lines(page), *list_code_spans(page)])


def find_missing_paths(text):
    """Capital letters are placeholders, as in `Pulumi.STACK.yaml` and `tests/stored/vN`."""
    paths = set(PATH_PATTERN.findall(text)) - NOT_SOURCE_PATHS
    return {path for path in paths if not any(ROOT.glob(re.sub(r"[A-Z]+\b", "*", path)))}


def list_definitions(path):
    """The module's constants, functions and classes, and each class's members as `Class.member`."""

    def iter_names(body):
        for node in body:
            if isinstance(node, ast.Assign):
                yield from map(ast.unparse, node.targets)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield node.name
            if isinstance(node, ast.ClassDef):
                yield from (f"{node.name}.{member}" for member in iter_names(node.body))

    return set(iter_names(ast.parse((ROOT / path).read_text()).body))


@parametrize_pages
def test_source_paths_exist(page):
    assert not find_missing_paths(get_code_text(page))


def test_missing_source_paths_are_detected():
    text = "pytest tests/stored/vN tests/absent/\ncoordinator/cli.py\ncoordinator/absent.py"
    assert find_missing_paths(text) == {"tests/absent/", "coordinator/absent.py"}


@parametrize_pages
def test_make_targets_exist(page):
    for target in re.findall(r"^make ([\w-]+)", get_code_text(page), re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@parametrize_pages
def test_runnable_modules_exist(page):
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]*)", get_code_text(page)):
        path = ROOT.joinpath(*module.split("."))
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


def test_architecture_walkthrough_names_each_file_once_with_its_own_methods():
    text = (DOCS / "architecture.md").read_text()
    steps = re.findall(r"^\d+\. `(\S+\.py)`(.*(?:\n +.*)*)", text, re.MULTILINE)
    assert steps and len(dict(steps)) == len(steps)
    for path, description in steps:
        assert set(re.findall(r"`([A-Z]\w+\.[a-z_]+)`", description)) <= list_definitions(path)


def test_format_constants_are_defined_in_the_listed_files():
    rows = list_table_rows(DOCS / "formats.md", "What")
    assert rows
    for _, (_, location) in rows:
        name, path = re.findall(r"`(.+?)`", location)
        assert name in list_definitions(path)
