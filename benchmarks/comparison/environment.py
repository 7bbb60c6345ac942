"""The baselines' virtual environment, which isolates their version pins from gradchord's."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
BASELINE_VENV = ROOT / ".venv-peers"
REQUIREMENTS = Path(__file__).with_name("baselines") / "requirements.txt"
HIVEMIND = "hivemind==1.1.12"
"""Installed with --no-deps: grpcio-tools, a build dependency, requires a newer protobuf than flwr allows."""
PYTHON_VARIABLE = "BENCHMARK_GRADCHORD_PYTHON"
"""The environment variable that holds the path of gradchord's interpreter."""


def enter_baseline_environment() -> None:
    """Re-execute this command in the baselines' environment, unless it already runs there."""
    if PYTHON_VARIABLE in os.environ:
        return
    python, installed_requirements = BASELINE_VENV / "bin" / "python", BASELINE_VENV / REQUIREMENTS.name
    if not installed_requirements.exists() or installed_requirements.read_text() != REQUIREMENTS.read_text():
        print(f"Installing the baselines in {BASELINE_VENV}.", flush=True)
        venv.create(BASELINE_VENV, with_pip=True, symlinks=True)
        # Every system then uses the same build of torch.
        site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(BASELINE_VENV)}))
        (site_packages / "gradchord.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
        for arguments in ["-r", REQUIREMENTS], ["--no-deps", HIVEMIND]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
        installed_requirements.write_text(REQUIREMENTS.read_text())
    variables = {
        PYTHON_VARIABLE: sys.executable,
        "OMP_NUM_THREADS": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "PYTHONWARNINGS": "ignore::FutureWarning",  # hivemind emits these on import
    }
    os.execve(python, [python, "-m", "benchmarks.comparison", *sys.argv[1:]], os.environ | variables)
