"""Links resolve, and the reference tables and quoted messages agree with the code."""

import ast
import re
from typing import get_args
from urllib.parse import unquote, urlsplit

import pytest
from ruamel.yaml import YAML

from gradchord.config.base import StrictModel
from gradchord.config.job import JobSpec
from gradchord.config.settings import Settings
from gradchord.config.sweep import SweepSpec
from tests.docs.pages import (
    DOCS,
    PAGES,
    README,
    get_anchors,
    list_code_blocks,
    list_code_spans,
    list_links,
    list_table_rows,
)
from tests.support.processes import ROOT

VARIABLES = {f"GRADCHORD_{name.upper()}" for name in Settings.model_fields}
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def iter_keys(section, prefix=""):
    """Yields dotted keys, including those of the sections."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for field_type in field.annotation, *get_args(field.annotation):
            if isinstance(field_type, type) and issubclass(field_type, StrictModel):
                yield from iter_keys(field_type, f"{prefix}{name}.")


def read_table(page, first_header):
    return {name: cells for names, cells in list_table_rows(DOCS / page, first_header) for name in names}


@parametrize_pages
def test_links_and_anchors_resolve(page):
    for link in map(urlsplit, list_links(page)):
        if not link.scheme:
            target = (page.parent / unquote(link.path)).resolve() if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in get_anchors(target), link.geturl()


def test_readme_links_to_every_page():
    linked = {(ROOT / urlsplit(link).path).resolve() for link in list_links(README)}
    assert not [page.name for page in PAGES if page not in {README, *linked}]


def test_settings_table_matches_variables():
    assert set(read_table("settings.md", "Variable")) == VARIABLES


@parametrize_pages
def test_mentioned_variables_exist(page):
    scripts = [path.read_text() for path in (ROOT / "deploy").rglob("*") if path.suffix in (".sh", ".yaml")]
    for name in set(re.findall(r"GRADCHORD_\w*[A-Z]\b", page.read_text())) - VARIABLES:
        assert any(name in script for script in scripts), name


@pytest.mark.parametrize(("page", "spec"), [("jobs.md", JobSpec), ("sweeps.md", SweepSpec)])
def test_key_table_matches_spec(page, spec):
    table, keys = set(read_table(page, "Key")), set(iter_keys(spec))
    assert not table - keys
    code = " ".join(
        text for other in PAGES for text in (*list_code_spans(other), *list_code_blocks(other, "yaml"))
    )
    for key in keys - table:
        section, _, name = key.rpartition(".")
        if section in table:  # a section's keys may be documented on any page
            assert re.search(rf"\b{name}\b", code), key
        else:
            assert any(other.startswith(f"{key}.") for other in table), key


def test_documented_defaults_match_job_spec():
    for key, (default, _) in read_table("jobs.md", "Key").items():
        if re.fullmatch(r"`[^`]+`|[\d.]+", default):
            document = YAML(typ="safe").load(default.strip("`"))
            for part in reversed(key.split(".")):
                document = {part: document}
            assert JobSpec.parse(document) == JobSpec(), key


@parametrize_pages
def test_mentioned_job_keys_exist(page):
    keys = set(iter_keys(JobSpec))
    sections = {key.partition(".")[0] for key in keys if "." in key} - {"model"}  # recipes add their own
    for span in list_code_spans(page):
        if (match := re.match(r"(\w+)\.\w+", span)) and match[1] in sections:
            assert match[0] in keys


def test_troubleshooting_messages_exist_in_source():
    string_literals = "\n".join(
        node.value
        for package in ("config", "models", "tasks", "coordinator")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    fragments = [
        part.strip() for message in read_table("troubleshooting.md", "Message") for part in message.split("…")
    ]
    assert fragments and not [part for part in fragments if part not in string_literals]
