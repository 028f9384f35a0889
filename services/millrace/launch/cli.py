"""The `millrace` command. Each subcommand imports what it needs, so that the others stay quick."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Literal

import typer

from millrace.errors import Failure, Refusal
from millrace.launch.layout import Wishes
from millrace_client import commands, terminal
from millrace_client.commands import JobPath, Overrides, Step, TensorBoard, Wandb
from millrace_client.trackers import Tracking

app = typer.Typer(
    help="Post-train language models with reinforcement learning and on-policy distillation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Rollouts = Annotated[int | None, typer.Option(min=1, help="Rollout workers to start.")]
Teachers = Annotated[int | None, typer.Option(min=1, help="Teacher workers to start, a pool.")]
LearnerRanks = Annotated[
    int | None, typer.Option(min=1, help="Processes to shard the learner over.")
]
Gpus = Annotated[
    list[str] | None,
    typer.Option(metavar="ROLE=0,1", help="One worker and its GPUs. Repeat it for each worker."),
]


def _reporting() -> AbstractContextManager[None]:
    return terminal.reporting(refusals=(Refusal,), failures=(Failure, OSError))


@app.command()
def run(
    job: JobPath,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The job folder.", show_default="runs/NAME")
    ] = None,
    overrides: Overrides = None,
    rollout_replicas: Rollouts = None,
    teacher_replicas: Teachers = None,
    learner_ranks: LearnerRanks = None,
    gpus: Gpus = None,
    wandb: Wandb = None,
    tensorboard: TensorBoard = None,
) -> None:
    """Trains a job on this machine. The same command, or the job folder as JOB, resumes it."""
    from millrace.launch.local import run_job

    wishes = Wishes(rollout_replicas, teacher_replicas, learner_ranks, gpus or ())
    with _reporting():
        raise typer.Exit(
            run_job(job, output, overrides or (), wishes, Tracking(wandb, tensorboard))
        )


@app.command("eval")
def evaluate(
    job: JobPath,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="For the results.")] = None,
    overrides: Overrides = None,
    rollout_replicas: Rollouts = None,
    gpus: Gpus = None,
) -> None:
    """Scores a job's model on its evaluation sets, or on 256 of its rows. Trains nothing."""
    from millrace.launch.local import evaluate_job

    wishes = Wishes(rollout_replicas, gpus=gpus or ())
    with _reporting():
        raise typer.Exit(evaluate_job(job, output, overrides or (), wishes))


@app.command()
def study(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A study file, YAML or JSON.")],
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the results.", show_default="runs/NAME")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="A.B=VALUE", help="Overrides a setting of the base job."),
    ] = None,
    server: Annotated[
        bool, typer.Option("--server", help="Run on the server at MILLRACE_URL.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Only validate the arms.")] = False,
    keep_models: Annotated[
        bool, typer.Option("--keep-models", help="Keep each run's model with its results.")
    ] = False,
    rollout_replicas: Rollouts = None,
    teacher_replicas: Teachers = None,
    learner_ranks: LearnerRanks = None,
    gpus: Gpus = None,
) -> None:
    """Trains each arm of a study with each seed, and reports. The same command resumes it."""
    from millrace.launch.study import run_study

    wishes = Wishes(rollout_replicas, teacher_replicas, learner_ranks, gpus or ())
    with _reporting():
        raise typer.Exit(
            run_study(file, output, overrides or (), wishes, server, check, keep_models)
        )


@app.command()
def compare(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Job folders, records or studies.")
    ],
    output: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="An .html, .md or .csv; repeatable.", show_default="report.html"
        ),
    ] = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also writes each plot as SVG.")
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(metavar="FIRST-LAST", help="Steps to average.", show_default="last quarter"),
    ] = None,
) -> None:
    """Writes one report over several runs. Runs that differ only in their seed are pooled."""
    from millrace.launch.compare import write_comparison

    with _reporting():
        write_comparison(folders, output or [Path("report.html")], plots, window)


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A job folder.")],
    output: Annotated[Path, typer.Option(metavar="DIR")] = Path("model"),
    step: Step = None,
) -> None:
    """Writes a kept checkpoint, by default the newest, as a transformers folder."""
    from millrace.launch.export import export_checkpoint

    with _reporting():
        export_checkpoint(folder, step, output)


@app.command()
def check(
    job: JobPath,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    learner_ranks: LearnerRanks = None,
) -> None:
    """Validates a job, its data and its rewards without loading weights."""
    from millrace.launch.check import check_file

    with _reporting():
        check_file(job, overrides or (), as_json, learner_ranks or 1)


@app.command()
def up(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The api's port; 0 picks one.")
    ] = 8000,
    storage: Annotated[Path, typer.Option(metavar="DIR", help="Where jobs are kept.")] = Path(
        "millrace-storage"
    ),
    rollout_replicas: Rollouts = None,
    teacher_replicas: Teachers = None,
    learner_ranks: LearnerRanks = None,
    gpus: Gpus = None,
) -> None:
    """Starts Redis and all services on this machine, and keeps them running."""
    from millrace.launch.local import keep_up

    wishes = Wishes(rollout_replicas, teacher_replicas, learner_ranks, gpus or ())
    with _reporting():
        keep_up(port, storage, wishes)


@app.command()
def serve(service: Literal["api", "rollout", "teacher", "learner", "sandbox"]) -> None:
    """Runs one service, configured by MILLRACE_* variables."""
    from millrace.launch.process import serve_forever

    with _reporting():
        serve_forever(service)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    redis_bind: Annotated[str, typer.Option(help="Where Redis is to listen.")] = "127.0.0.1",
    redis_port: Annotated[int, typer.Option(min=1, max=65535)] = 6379,
) -> None:
    """Writes the secrets, if they are missing, and redis.conf, for services that you start."""
    from millrace.launch.process import read_settings
    from millrace.launch.secrets import initialise

    with _reporting():
        initialise(folder, read_settings(), redis_bind, redis_port)


app.add_typer(commands.app)
