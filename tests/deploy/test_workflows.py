import subprocess

from ruamel.yaml import YAML

from tests.deploy.tools import find_tool
from tests.support.processes import ROOT

WORKFLOW_DIRECTORY = ROOT / ".github" / "workflows"
TEST, TRAIN = (YAML(typ="safe").load(WORKFLOW_DIRECTORY / name) for name in ("test.yml", "train.yml"))


def test_actionlint():
    newer_than_actionlint = 'unexpected key "queue" for "concurrency" section'
    flags = f"-shellcheck={find_tool('shellcheck')}", f"-ignore={newer_than_actionlint}"
    subprocess.run([find_tool("actionlint"), *flags, *WORKFLOW_DIRECTORY.glob("*.yml")], check=True)


def test_no_expression_is_interpolated_into_a_shell():
    steps = [step for workflow in (TEST, TRAIN) for job in workflow["jobs"].values() for step in job["steps"]]
    assert not [step for step in steps if "${{" in step.get("run", "")]


def test_training_is_manual_queued_and_always_finished():
    assert list(TRAIN["on"]) == ["workflow_dispatch"]
    inputs, job = TRAIN["on"]["workflow_dispatch"]["inputs"], TRAIN["jobs"]["train"]
    stacks = {path.name.split(".")[1] for path in (ROOT / "deploy/gcp").glob("Pulumi.*.yaml")}
    assert set(inputs["stack"]["options"]) == stacks
    assert TRAIN["concurrency"] == {"group": "training", "queue": "max"} and job["environment"] == "training"
    *_, run, finish = job["steps"]
    assert {name.upper(): f"${{{{ inputs.{name} }}}}" for name in inputs}.items() <= run["env"].items()
    assert run["timeout-minutes"] < job["timeout-minutes"]
    assert finish["if"] == "always()" and finish["run"].endswith("train.py finish")


def test_ci_workflow_runs_the_ci_script():
    assert TEST["jobs"]["test"]["steps"][-1] == {"run": ".ci/run"}
