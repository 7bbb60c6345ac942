"""Command-line definitions. Implementations in `commands/` are imported lazily, to avoid loading torch."""

import atexit
import gc
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gradchord.config.errors import INTERRUPTED_EXIT_STATUS, GradchordError
from gradchord.config.terminal import escape_line, escape_stdout, escape_text
lazy from gradchord.config.settings import Settings
lazy from gradchord.coordinator.commands.backup import create_backup, restore_backup
lazy from gradchord.coordinator.commands.doctor import run_diagnostics
lazy from gradchord.coordinator.commands.job_control import request_status
lazy from gradchord.coordinator.commands.job_options import JobOptions
lazy from gradchord.coordinator.commands.join import join_cluster
lazy from gradchord.coordinator.commands.logs import show_logs
lazy from gradchord.coordinator.commands.membership import (
    approve_request,
    invite_members,
    pardon_member,
    revoke_member,
    show_members,
)
lazy from gradchord.coordinator.commands.results import run_export, run_generate
lazy from gradchord.coordinator.commands.run import run_job
lazy from gradchord.coordinator.commands.status import show_status
lazy from gradchord.coordinator.commands.submit import submit_job
lazy from gradchord.coordinator.commands.sweep import run_sweep
lazy from gradchord.coordinator.commands.up import run_service
lazy from gradchord.coordinator.members.gateway_config import GatewayConfig
lazy from gradchord.coordinator.signals import start_exit_timer

COORDINATOR_COMMANDS = ("run", "up", "sweep")


def _expand_user(path: Path | None) -> Path | None:
    """Expand `~`, which a shell does not do in `--output=~/runs`."""
    return path and Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises for an unknown user


PathArgument, PathOption = partial(Argument, callback=_expand_user), partial(Option, callback=_expand_user)

JobFile = Annotated[
    str | None,
    Argument(help="A YAML or JSON job file, or a preset: fashion-gan (the default), fashion-cnn, smoke."),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY.PATH=VALUE", help="Change one key of the job.")
]
Epochs = Annotated[int | None, Option(help="The number of epochs.")]
Output = Annotated[Path | None, PathOption(help="The output directory. By default, runs/NAME-ID.")]
LocalWorkers = Annotated[
    int | None, Option(min=0, max=256, help="The number of local workers. By default, it is automatic.")
]
Flower = Annotated[bool, Option(help="Start Flower.")]
Public = Annotated[str | None, Option(metavar="HOST", help="Accept members, who connect to HOST.")]
Lan = Annotated[bool, Option("--lan", help="Accept members, and enable discovery on the local network.")]
Port = Annotated[int | None, Option(min=1, max=65_535, help="The port that members use. By default, 7443.")]
SharedLogin = Annotated[
    bool,
    Option("--shared-login", help="For a Redis without ACLs: give members the coordinator's credentials."),
]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
Target = Annotated[
    str | None, Argument(metavar="[ID]", help="A job or a sweep. By default, the only eligible job.")
]
MemberName = Annotated[str, Argument(help="A member's name, handle, ID or email.")]
OwnFlag = Annotated[bool, Option("--own", help="The machine is your own: trust its updates.")]
RecipeFile = Annotated[
    Path | None, PathOption(help="The recipe's Python file, if the job ran on another machine.")
]

app = typer.Typer(
    help="Train one PyTorch model on whatever machines you have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command("run")
def _run_job(
    job: JobFile = None,
    assignments: Assignments = None,
    epochs: Epochs = None,
    sample_interval: Annotated[int | None, Option(help="Iterations between a GAN's sample grids.")] = None,
    local_workers: LocalWorkers = None,
    output: Output = None,
    resume: Annotated[bool, Option("--resume", help="Continue the newest unfinished job.")] = False,
    flower: Flower = True,
    public: Public = None,
    lan: Lan = False,
    port: Port = None,
    shared_login: SharedLogin = False,
) -> None:
    """Train a job. Ctrl-C pauses it after the current iteration."""
    options = JobOptions(
        job,
        _merge_overrides(assignments, {"hyperparameters.epochs": epochs, "sample_interval": sample_interval}),
        output,
    )
    gateway_config = GatewayConfig.from_options(public, port, lan=lan, shared_login=shared_login)
    status = run_job(options, gateway_config, resume=resume, local_workers=local_workers, flower=flower)
    if status != "COMPLETED":
        raise typer.Exit(INTERRUPTED_EXIT_STATUS)


@app.command("up")
def _run_service(
    public: Public = None,
    lan: Lan = False,
    port: Port = None,
    shared_login: SharedLogin = False,
    local_workers: LocalWorkers = None,
    flower: Flower = True,
) -> None:
    """Start a long-running coordinator that trains submitted jobs."""
    run_service(
        GatewayConfig.from_options(public, port, lan=lan, shared_login=shared_login),
        local_workers=local_workers,
        flower=flower,
    )


@app.command("submit")
def _submit_job(
    job: JobFile = None,
    assignments: Assignments = None,
    epochs: Epochs = None,
    priority: Annotated[int | None, Option(help="Higher priorities run first. By default, 0.")] = None,
    output: Output = None,
    wait: Annotated[bool, Option("--wait", help="Return only when the job has ended.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Queue a job for `up`."""
    options = JobOptions(
        job, _merge_overrides(assignments, {"hyperparameters.epochs": epochs, "priority": priority}), output
    )
    raise typer.Exit(submit_job(options, wait=wait, as_json=as_json))


@app.command("sweep")
def _run_sweep(
    file: Annotated[Path, PathArgument(help="A YAML or JSON sweep file.")],
    output: Output = None,
    local_workers: LocalWorkers = None,
    flower: Flower = True,
    public: Public = None,
    lan: Lan = False,
    port: Port = None,
    shared_login: SharedLogin = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a hyperparameter sweep, and rank its trials."""
    gateway_config = GatewayConfig.from_options(public, port, lan=lan, shared_login=shared_login)
    raise typer.Exit(
        run_sweep(file, output, gateway_config, local_workers=local_workers, flower=flower, as_json=as_json)
    )


@app.command("status")
def _show_status(
    target: Annotated[
        str | None, Argument(metavar="[ID]", help="A job or a sweep. By default, the latest jobs.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the status of jobs."""
    gc.disable()  # the command takes 0.5 s, and garbage collection would add 0.1 s
    show_status(target, as_json=as_json)


@app.command("logs")
def _show_logs(
    job_id: Annotated[str | None, Argument(help="By default, the first job in `status`.")] = None,
    lines: Annotated[int, Option("--lines", "-n", min=1, max=1_000_000, help="The number of lines.")] = 200,
    follow: Annotated[bool, Option("--follow", "-f", help="Print new lines until the job ends.")] = False,
    cluster: Annotated[bool, Option("--cluster", help="Show the lines that belong to no job.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a job's log, from the coordinator and the workers."""
    show_logs(job_id, lines=lines, follow=follow, cluster=cluster, as_json=as_json)


@app.command("pause")
def _pause_job(target: Target = None, as_json: JsonFlag = False) -> None:
    """Stop a job after the current iteration, and free its workers."""
    request_status(target, "PAUSED", as_json=as_json)


@app.command("resume")
def _resume_job(target: Target = None, as_json: JsonFlag = False) -> None:
    """Queue a paused or failed job again."""
    request_status(target, None, as_json=as_json)


@app.command("cancel")
def _cancel_job(target: Target = None, as_json: JsonFlag = False) -> None:
    """Cancel a job permanently. Its existing results are kept."""
    request_status(target, "CANCELLED", as_json=as_json)


@app.command("invite")
def _invite_members(
    name: Annotated[str | None, Argument(help="The new member's name.")] = None,
    roster: Annotated[
        Path | None, PathOption(help="A CSV file of people to invite, instead of NAME.")
    ] = None,
    output: Annotated[
        Path | None, PathOption(help="The file for a roster's invites. By default, invites.csv.")
    ] = None,
    own: OwnFlag = False,
    renew: Annotated[bool, Option("--renew", help="Replace an existing member's invite.")] = False,
) -> None:
    """Create the invite with which a member's workers join."""
    invite_members(name, roster, output, trusted=own, renew=renew)


@app.command("join")
def _join_cluster(
    invite: Annotated[
        str | None, Argument(help="By default, the saved invite, or else local network discovery.")
    ] = None,
    queue: Annotated[
        str | None, Option("--queue", "-Q", help="gpu, cpu or pi. By default, detected from the hardware.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, help="The maximum number of compute threads.")] = None,
    exit_when_done: Annotated[bool, Option("--exit-when-done", help="Exit when the job ends.")] = False,
    allow_code: Annotated[
        bool, Option("--allow-code", help="Let the coordinator run its Python code on this machine.")
    ] = False,
    name: Annotated[str | None, Option(help="The member name to request. By default, the hostname.")] = None,
    anew: Annotated[
        bool, Option("--anew", help="Request membership on the local network, ignoring the saved invite.")
    ] = False,
) -> None:
    """Run a worker for another machine's cluster, until Ctrl-C."""
    join_cluster(
        invite,
        name,
        queue,
        {"THREADS": threads, "EXIT_WHEN_DONE": exit_when_done, "ALLOW_CODE": allow_code},
        ignore_saved_invite=anew,
    )


@app.command("approve")
def _approve_request(
    code: Annotated[
        str | None, Argument(help="The code that the worker shows. Omit it to list pending requests.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The member's name. By default, the name in the request.")
    ] = None,
    own: OwnFlag = False,
) -> None:
    """Approve a join request from the local network."""
    approve_request(code, name, trusted=own)


@app.command("members")
def _show_members(
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    output: Annotated[Path | None, PathOption(help="Write the CSV to this file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what each member has contributed."""
    show_members(as_csv=as_csv, as_json=as_json, output=output)


@app.command("revoke")
def _revoke_member(member: MemberName) -> None:
    """Revoke a member's access immediately."""
    revoke_member(member)


@app.command("pardon")
def _pardon_member(
    member: MemberName,
    credit: Annotated[bool, Option("--credit", help="Also restore the forfeited credit.")] = False,
) -> None:
    """End a member's quarantine."""
    pardon_member(member, restore_credit=credit)


@app.command("doctor")
def _run_diagnostics(
    invite: Annotated[str | None, Argument(help="Check this invite, as a member.")] = None,
) -> None:
    """Check this machine and its connections, and suggest fixes."""
    raise typer.Exit(0 if run_diagnostics(invite) else 1)


@app.command("token")
def _print_token(
    metrics: Annotated[
        bool, Option("--metrics", help="Print the token that reads only demand and metrics.")
    ] = False,
) -> None:
    """Print the owner's token for the API and the dashboard."""
    settings = Settings.load()
    print(settings.get_metrics_token() if metrics else settings.get_api_token())


@app.command("generate")
def _generate_images(
    directory: Annotated[Path, PathArgument(help="A GAN job's output directory, or a model file in it.")],
    output: Annotated[Path, PathOption(help="The directory for the PNG files.")] = Path("generated"),
    count: Annotated[int, Option(min=1, max=1_000_000, help="The number of images.")] = 64,
    seed: Annotated[int, Option(min=0, max=2**32, help="The random seed.")] = 0,
    recipe: RecipeFile = None,
) -> None:
    """Generate images with a trained GAN."""
    run_generate(directory, output, count, seed, recipe)


@app.command("export")
def _export_model(
    directory: Annotated[Path, PathArgument(help="A job's or sweep's output directory, or a model file.")],
    output: Annotated[Path, PathOption(help="The directory to create.")] = Path("exported"),
    recipe: RecipeFile = None,
) -> None:
    """Write a model that loads in plain PyTorch, with a model card."""
    run_export(directory, output, recipe)


@app.command("backup")
def _create_backup(file: Annotated[Path, PathArgument(help="The file to create.")]) -> None:
    """Save the embedded database and bucket, while the cluster is stopped."""
    create_backup(file)


@app.command("restore")
def _restore_backup(file: Annotated[Path, PathArgument(help="A file created by `backup`.")]) -> None:
    """Restore a backup into a new GRADCHORD_HOME."""
    restore_backup(file)


def _merge_overrides(assignments: list[str] | None, flags: dict[str, int | None]) -> list[str]:
    return [*(assignments or ()), *(f"{key}={value}" for key, value in flags.items() if value is not None)]


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # loaded by torch; it prints a long report of uncollected objects
        gc.freeze()


def _run_command() -> None:
    try:
        app(prog_name="gradchord")
    except GradchordError as error:
        print(escape_text(f"Error: {error}"), file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        if not error.filename:
            raise
        print(f"Error: cannot use {escape_line(error.filename)}: {error.strerror}.", file=sys.stderr)
        sys.exit(2)


def main() -> None:
    # Imports create many objects and no garbage. Traversing them takes a fifth of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)
    escape_stdout()
    exit_status = 1  # Python's status for an unhandled exception
    try:
        _run_command()
    except SystemExit as error:
        exit_status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    finally:
        if sys.argv[1:] and sys.argv[1] in COORDINATOR_COMMANDS:
            start_exit_timer(exit_status)
