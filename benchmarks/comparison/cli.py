"""The comparison's command line."""

import math
import multiprocessing
import os
import shutil
import signal
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks.comparison import report
from benchmarks.comparison.baselines.registry import BASELINES
from benchmarks.comparison.deployment import DeploymentConfig
from benchmarks.comparison.environment import ROOT
from benchmarks.comparison.results import GRADCHORD, Results
from benchmarks.comparison.runner import open_runner
from benchmarks.comparison.scenarios import SCENARIOS
from benchmarks.comparison.schedule import TrialSchedule, run_baseline_trials, run_gradchord_trials
from benchmarks.comparison.tuning import TUNING_FILE, tune_baseline
from benchmarks.workloads import FASHION_MNIST, Workload, build_standard_workloads
from gradchord.config.errors import GradchordError, UserError, suggest_name
from gradchord.models.devices import choose_precision
from gradchord.models.flat_model import CPU

DEFAULT_BASELINES = ["alone", "ddp", "powersgd", "flwr", "hivemind"]
LINKS = ["lan", "home", "thin", "mixed"]
DEFAULTS = {
    "quality": {
        "workload": ["dcgan", "cnn"],
        "link": LINKS,
        "system": [GRADCHORD, *DEFAULT_BASELINES],
        "seconds": 90,
    },
    "quick": {
        "workload": ["dcgan"],
        "link": ["thin"],
        "system": [GRADCHORD, *DEFAULT_BASELINES],
        "seconds": 60,
        "seed": [0],
    },
    "throughput": {
        "workload": ["dcgan64", "resnet18"],
        "link": ["lan", "home", "mixed"],
        "system": [GRADCHORD, "apart"],
        "seconds": 60,
    },
    "tune": {"workload": ["dcgan", "cnn"], "system": DEFAULT_BASELINES},
    "report": {},
}


def main() -> None:
    options = _build_parser().parse_args()
    for name, value in DEFAULTS["quick" if options.quick else options.step].items():
        setattr(options, name, getattr(options, name) or value)
    options.directory = options.directory.resolve()
    results = Results(options.directory / "results.jsonl")
    try:
        if options.step != "report":
            _prepare_process()
            _run_tuning(options) if options.step == "tune" else _run_comparison(options, results)
    except GradchordError as error:
        raise SystemExit(f"Error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Run the same command to resume.") from None
    if options.step != "tune" and results.find_results():
        (options.directory / "report.md").write_text(tables := report.format_tables(results))
        report.save_plot(results, options.directory / "quality.png")
        print(f"\n{tables}\nThe results, these tables and the plot are in {options.directory}.")


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "python -m benchmarks.comparison", description="Compare gradchord with baselines."
    )
    add = parser.add_argument
    add("step", nargs="?", default="quality", choices=["quality", "throughput", "tune", "report"])
    add("--quick", action="store_true", help="one workload, one link and one seed")
    add("--workload", nargs="+", help="dcgan, cnn, gpt, dcgan64 or resnet18")
    add("--link", nargs="+", choices=SCENARIOS)
    add("--system", nargs="+", choices=[GRADCHORD, *BASELINES])
    add("--seed", nargs="+", type=int)
    add("--own", action="store_true", help="invite gradchord's workers as trusted, so that jobs may overlap")
    add("--again", action="store_true", help="delete the selected trials' results and rerun them")
    add("--seconds", type=float, help="the training timeout of a trial")
    add("--minutes", type=float, default=math.inf, help="start no trial after this many minutes")
    add("--data", type=Path, default=FASHION_MNIST, help="default: %(default)s")
    add("--model", help="train this model on --data to --target, instead of the standard workloads")
    add("--target", type=float, help="an accuracy or a Fréchet distance, overriding the workload's")
    add("--epochs", type=int, help="the length of every system's schedule, overriding the workload's")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY.PATH=VALUE",
        help="override a key of gradchord's job",
    )
    add(
        "--folder",
        dest="directory",
        type=Path,
        default=ROOT / "runs" / "comparison",
        help="for results and logs",
    )
    add(
        "--trials",
        type=Path,
        default=TUNING_FILE,
        help="the baselines' tuning results; default: tuning.jsonl",
    )
    return parser


def _prepare_process() -> None:
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        raise UserError("Creating network namespaces requires root, and iproute2's `ip` and `tc`.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    # Importing torch and the baselines takes longer than many trials, so it is done once.
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(
        ["torch._dynamo", "torchvision", "benchmarks.comparison.baselines.registry"]
    )


def _select_workloads(options: Namespace) -> list[Workload]:
    data = options.data.resolve()
    workloads_by_name = {workload.name: workload for workload in build_standard_workloads(data)}
    if options.model:
        if options.step != "throughput" and not (options.target and options.epochs):
            raise UserError("--model requires --target and --epochs.")
        selected = [
            Workload(f"{options.model}-{data.name}", options.model, {"source": str(data)}, epochs=100)
        ]
    elif unknown := [name for name in options.workload if name not in workloads_by_name]:
        raise UserError(
            f"--workload: unknown workload '{unknown[0]}'. {suggest_name(unknown[0], workloads_by_name)}"
        )
    else:
        selected = [workloads_by_name[name] for name in options.workload]
    if options.step == "throughput":
        return [replace(workload, target=None) for workload in selected]
    return [
        replace(w, target=options.target or w.target, epochs=options.epochs or w.epochs) for w in selected
    ]


def _run_tuning(options: Namespace) -> None:
    tuning_results, combinations = (
        Results(options.trials),
        list(product(_select_workloads(options), options.system)),
    )
    if any(workload.target is None or system == GRADCHORD for workload, system in combinations):
        raise UserError(
            "`tune` requires --system to name only baselines, and every workload to have a target."
        )
    for workload, system in combinations if options.again else ():
        tuning_results.delete_results(workload=workload.name, system=system)
    with open_runner(options.directory) as runner:
        for workload, system in combinations:
            tune_baseline(runner, workload, system, tuning_results)


def _run_comparison(options: Namespace, results: Results) -> None:
    workloads, systems, seeds = _select_workloads(options), list(options.system), options.seed or [0, 1, 2]
    if "alone" in systems and choose_precision(workloads[0].build_job(), CPU) != "fp32":
        systems.append("alone-fp32")
    if options.again:
        for workload, link, system, seed in product(workloads, options.link, systems, seeds):
            results.delete_results(
                workload=workload.name, target=workload.target, scenario=link, system=system, seed=seed
            )
    scenarios = [SCENARIOS[link] for link in options.link]
    deadline = time.monotonic() + 60 * options.minutes
    schedule = TrialSchedule(workloads, scenarios, systems, seeds, options.seconds, deadline)
    with open_runner(options.directory) as runner:
        if GRADCHORD in systems:
            config = DeploymentConfig(options.directory / "workers", options.set, options.own)
            run_gradchord_trials(schedule, runner, results, config)
        run_baseline_trials(schedule, runner, results, Results(options.trials))
