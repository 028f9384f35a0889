"""The `millrace` command. Each subcommand imports what it needs, so that the others stay quick."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Literal

import typer

from millrace.errors import Failure, Refusal
from millrace_client import commands, terminal
from millrace_client.commands import JobPath, Overrides

app = typer.Typer(
    help="Post-train language models with reinforcement learning and on-policy distillation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Rollouts = Annotated[int, typer.Option(min=1, help="Rollout workers to start.")]
Teachers = Annotated[int, typer.Option(min=1, help="Teacher workers to start.")]


def _reporting() -> AbstractContextManager[None]:
    return terminal.reporting(refusals=(Refusal,), failures=(Failure, OSError))


@app.command()
def run(
    job: JobPath,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The job folder.", show_default="runs/NAME")
    ] = None,
    overrides: Overrides = None,
    rollout_replicas: Rollouts = 1,
    teacher_replicas: Teachers = 1,
) -> None:
    """Trains a job on this machine. The same command again resumes it."""
    from millrace.launch.local import run_job

    with _reporting():
        raise typer.Exit(run_job(job, output, overrides or (), rollout_replicas, teacher_replicas))


@app.command()
def check(
    job: JobPath,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Validates a job, its data and its rewards without loading weights."""
    from millrace.launch.check import check_file

    with _reporting():
        check_file(job, overrides or (), as_json)


@app.command()
def up(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The api's port; 0 picks one.")
    ] = 8000,
    storage: Annotated[Path, typer.Option(metavar="DIR", help="Where jobs are kept.")] = Path(
        "millrace-storage"
    ),
    rollout_replicas: Rollouts = 1,
    teacher_replicas: Teachers = 1,
) -> None:
    """Starts Redis and all services on this machine, and keeps them running."""
    from millrace.launch.local import keep_up

    with _reporting():
        keep_up(port, storage, rollout_replicas, teacher_replicas)


@app.command()
def serve(service: Literal["api", "rollout", "teacher", "learner"]) -> None:
    """Runs one service, configured by MILLRACE_* variables."""
    from millrace.launch.process import serve_forever

    with _reporting():
        serve_forever(service)


app.add_typer(commands.app)
