"""The README's job commands, the Python examples and the API page's curl lines, run on tiny inputs."""

import json
import os
import re
import signal
from contextlib import chdir

import numpy
import pytest
from PIL import Image

from tests.docs.pages import (
    DOCS,
    PAGES,
    README,
    get_file_name,
    list_block_commands,
    list_code_blocks,
    list_shell_lines,
)
from tests.support.cluster import open_cluster
from tests.support.processes import BIN, ManagedProcess, build_environment, wait_until
from tests.support.service import run_service

SHORT_RUN_FLAGS = "--local-workers=0", "--no-flower", "--epochs=1"
PYTHON_BLOCKS = [(page, block) for page in PAGES for block in list_code_blocks(page, "python")]


class ExampleRunner:
    """Runs the pages' commands in a directory that has the pages' example files and a few images."""

    def __init__(self, local_cluster):
        self.local_cluster, self.directory = local_cluster, local_cluster.directory
        (self.directory / "photos").mkdir()
        for index, pixels in enumerate(
            numpy.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), "uint8")
        ):
            Image.fromarray(pixels).save(self.directory / "photos" / f"{index}.png")
        for block in (block for page in PAGES for block in list_code_blocks(page, "python", "yaml")):
            if name := get_file_name(block):
                (self.directory / name).write_text(block)

    def start_command(self, *arguments):
        environment = build_environment(self.directory / "home", **self.local_cluster.server_variables)
        self.local_cluster.runs.append(
            process := ManagedProcess(["coordinator", *arguments], self.directory, environment)
        )
        return process

    def run_command(self, command):
        """Replaces `runs/DIR` with the first job's output directory, and aliases any recipe name."""
        arguments = command.arguments
        if "runs/DIR" in str(command):
            arguments = [
                argument.replace("runs/DIR", str(self.output_directories[0])) for argument in arguments
            ]
        for file_name, name in re.findall(r"=(\w+\.py):(\w+)", str(command)):
            text = (self.directory / file_name).read_text()
            recipe = re.findall(r"^class (\w+)", text, re.MULTILINE)[-1]
            (self.directory / file_name).write_text(f"{text}\n{name} = {recipe}\n")
        if "--resume" in arguments:
            self._start_and_interrupt_job()
        self.start_command(*arguments, *SHORT_RUN_FLAGS * (arguments[0] == "run")).wait()

    @property
    def output_directories(self):
        return [
            path.parent for path in sorted(self.directory.glob("runs/*/summary.json"), key=os.path.getmtime)
        ]

    def _start_and_interrupt_job(self):
        run = self.start_command("run", "smoke", *SHORT_RUN_FLAGS, "--epochs=1000")
        wait_until(lambda: self.local_cluster.execute_sql("SELECT 1 FROM jobs WHERE status = 'RUNNING'"))
        run.send_signal(signal.SIGINT)
        run.wait(130)


@pytest.fixture(scope="module")
def example_runner(tmp_path_factory):
    """The README's worker serves all the jobs."""
    with open_cluster(tmp_path_factory.mktemp("examples")) as local_cluster:
        worker = next(command for command in list_block_commands(README) if "worker" in command.arguments)
        local_cluster.workers["readme"] = local_cluster.start_celery(
            *worker.arguments[2:], GRADCHORD_ALLOW_CODE="1"
        )
        yield ExampleRunner(local_cluster)


@pytest.fixture(scope="module")
def executed_readme_commands(example_runner):
    commands = [
        command
        for command in list_block_commands(README)
        if command.arguments[0] in ("run", "status", "generate", "export")
        and not {"--public", "--lan"} & set(command.arguments)
    ]
    for command in commands:
        example_runner.run_command(command)
    return commands


def test_readme_job_commands_complete(example_runner, executed_readme_commands):
    statuses = [
        json.loads((directory / "summary.json").read_text())["status"]
        for directory in example_runner.output_directories
    ]
    run_count = sum(command.arguments[0] == "run" for command in executed_readme_commands)
    assert run_count and statuses == ["COMPLETED"] * run_count


@pytest.mark.parametrize(("page", "block"), PYTHON_BLOCKS, ids=[page.name for page, _ in PYTHON_BLOCKS])
def test_python_example_runs(example_runner, executed_readme_commands, page, block):
    """A named file is run by its page's commands. Other blocks run in the README commands' directory."""
    if name := get_file_name(block):
        commands = [command for command in list_block_commands(page) if name in str(command)]
        assert commands, f"no command uses {name}"
        for command in commands:
            example_runner.run_command(command)
    else:
        with chdir(example_runner.directory):
            exec(block, {})


def test_api_page_curl_commands_succeed():
    """The page's `gradchord up` and port are replaced by those of a test cluster."""
    lines = [
        line for line in list_shell_lines(DOCS / "api.md") if not re.search(r"gradchord up|_WEB_PORT", line)
    ]
    with run_service() as cluster:
        cluster.add_worker("-Q", "cpu")
        script = re.sub(r"https?://[\w.:-]+", cluster.settings.get_web_url(), "\n".join(lines))
        script = f'curl() {{ command curl --silent --show-error --fail-with-body "$@"; }}\n{script}'
        environment = build_environment(
            cluster.settings.home, PATH=f"{BIN}:{os.environ['PATH']}", no_proxy="*"
        )
        ManagedProcess(
            ["/usr/bin/env", "bash", "-eo", "pipefail", "-c", script], cluster.directory, environment
        ).wait()
        jobs = cluster.call_api("/api/jobs")["items"]
        assert jobs and all(cluster.wait_for_completion(job["id"]) for job in jobs)
