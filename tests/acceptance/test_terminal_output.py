"""Control characters in names are escaped for the terminal, and preserved in JSON output."""

import json

import numpy as np
from PIL import Image

CONTROL_CHARACTERS = "\x1b\x07\x9b\u202e"
JOB_NAME = "שלום\x9b31m\u202e👩\u200d🔬"
ESCAPED_JOB_NAME = "שלום\\u009b31m\\u202e👩\u200d🔬"
CLASS_NAMES = ("a\x1b]0;title\x07", "b\nFORGED class", "قطة")


def assert_escaped(output):
    assert not set(CONTROL_CHARACTERS) & set(output), output
    assert not any(line.startswith("FORGED") for line in output.splitlines()), output


def test_commands_escape_job_class_and_file_names(service):
    for class_name in CLASS_NAMES:
        (directory := service.directory / "images" / class_name).mkdir(parents=True)
        for index in range(10):
            Image.fromarray(np.full((8, 8), index, np.uint8)).save(directory / f"{index}.png")
    (directory / "damaged\x1b[2J\nFORGED file.png").write_text("not an image")
    job = {"name": JOB_NAME, "model": "mlp", "dataset": "images"}
    (service.directory / "job.json").write_text(json.dumps(job))

    submit_output = service.start_command("submit", "job.json", "--output=out\x1b[2J").wait().output
    job_id = submit_output.split()[1]
    service.wait_for_job(job_id, lambda job: job["imported"])
    service.up_process.wait_for_output("damaged\\u001b[2J\\nFORGED file.png")
    service.up_process.wait_for_output("a\\u001b]0;title\\u0007, b\\nFORGED class, قطة")
    assert_escaped(submit_output)
    for arguments in ("pause", job_id), ("status",), ("status", job_id), ("logs", job_id):
        output = service.start_command(*arguments).wait().output
        assert_escaped(output)
        assert ESCAPED_JOB_NAME in output or arguments[0] == "logs"
    assert_escaped(service.up_process.output)

    assert service.run_json_command("status", job_id)["name"] == JOB_NAME
    cancel_output = service.start_command("cancel", job_id, "--json").wait().output
    assert_escaped(cancel_output)
    assert json.loads(cancel_output)["name"] == JOB_NAME


def test_error_escapes_file_name(service):
    (directory := service.directory / "tables").mkdir()
    (directory / "a\x1b[2J\nFORGED.csv").write_text("x,label\nword,1\n")
    output = service.start_command("submit", "--set=model=mlp", "--set=dataset=tables").wait(2).output
    assert_escaped(output)
    assert "a\\u001b[2J\\nFORGED.csv" in output and output.count("\n") == 1
