"""Every command, job and sweep in the pages is accepted by the real parser."""

import json

import click
import pytest
from celery.bin.celery import celery
from ruamel.yaml import YAML
from typer.main import get_command

from gradchord.config.job import QUEUES
from gradchord.config.loading import apply_overrides, parse_document, resolve_paths
from gradchord.config.sweep import parse_sweep
from gradchord.coordinator.cli import app
from gradchord.models.registry import BUILT_IN_RECIPES, find_recipe
from tests.docs.pages import (
    PAGES,
    extract_commands,
    list_block_commands,
    list_code_blocks,
    list_inline_commands,
)
from tests.support.processes import ROOT

CLI = get_command(app)
SWEEP_KEYS = {"grid", "search", "trials"}


def collect_parameters(extract):
    return [pytest.param(item, id=f"{page.name}: {item!s:.60}") for page in PAGES for item in extract(page)]


def split_options(command, arguments):
    """Returns the options and the remaining arguments, without converting values or running callbacks."""
    return command.make_parser(click.Context(command)).parse_args(list(arguments))[:2]


def validate_command(command, *, is_complete):
    if command.arguments[-1:] == ["--help"]:
        assert set(command.arguments[:-1]) <= set(CLI.commands)
    elif command.program == "celery":
        options, (name, *arguments) = split_options(celery, command.arguments)
        assert options["app"] in ("tasks", "gradchord.tasks")
        options, remaining = split_options(celery.get_command(click.Context(celery), name), arguments)
        assert not remaining and set(options.get("queues", "cpu").split(",")) <= set(QUEUES)
    else:
        name, *arguments = command.arguments
        if arguments or is_complete:  # a sentence may name a command without its argument
            values = CLI.commands[name].make_context(name, arguments).params
            validate_job(
                apply_overrides({}, [text for text in values.get("assignments") or () if "KEY" not in text])
            )
        assert name in CLI.commands


def validate_job(job):
    if job.model.name in BUILT_IN_RECIPES:
        find_recipe(job.model)  # validates the recipe's options


@pytest.mark.parametrize("command", collect_parameters(list_block_commands))
def test_block_command_parses(command):
    validate_command(command, is_complete=True)


@pytest.mark.parametrize("command", collect_parameters(list_inline_commands))
def test_inline_command_parses(command):
    validate_command(command, is_complete=False)


@pytest.mark.parametrize(
    "line", ["gradchord run --epoch 2", "gradchord export", "celery -A tasks worker --gpu"]
)
def test_invalid_command_is_detected(line):
    [command] = extract_commands([f"A=1 {line}  # a comment"])
    with pytest.raises(Exception, match=r"No such option|Missing"):
        validate_command(command, is_complete=True)


@pytest.mark.parametrize("block", collect_parameters(lambda page: list_code_blocks(page, "yaml", "json")))
def test_job_or_sweep_parses(block, tmp_path):
    if block.startswith('{"type"'):  # a stream's messages, one per line
        assert all(map(json.loads, block.splitlines()))
    elif block.lstrip().startswith("gradchord:"):  # keys of a Pulumi stack
        program = (ROOT / "deploy" / "gcp" / "__main__.py").read_text()
        assert all(f'"{key.partition(":")[2]}"' in program for key in YAML(typ="safe").load(block))
    elif (document := parse_document(block.encode(), "the code block", is_json=False)).keys() & SWEEP_KEYS:
        for trial in parse_sweep(document, tmp_path).build_validation_jobs(tmp_path):
            validate_job(trial)
    else:
        validate_job(apply_overrides(resolve_paths(document, tmp_path), []))
