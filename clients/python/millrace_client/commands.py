"""The commands that talk to a running server."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from millrace_client import terminal, watching
from millrace_client.client import Client, JobInfo
from millrace_client.errors import Refused
from millrace_client.jobfile import amend_job, load_job
from millrace_client.terminal import say
from millrace_client.trackers import Tracking

app = typer.Typer(
    help="Use the Millrace server at MILLRACE_URL, with MILLRACE_TOKEN.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JobPath = Annotated[Path, typer.Argument(metavar="JOB", help="A job file, YAML or JSON.")]
JobId = Annotated[str, typer.Argument(metavar="ID")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="A.B=VALUE", help="Overrides one setting.")
]
Step = Annotated[str | None, typer.Option(metavar="N|last|best", help="A kept checkpoint.")]
Wandb = Annotated[
    str | None, typer.Option(metavar="PROJECT", help="Sends the metrics to Weights & Biases.")
]
TensorBoard = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Writes the metrics for TensorBoard.")
]

_ADVICE = {
    "rollout": "Steps wait most for rollout: add a GPU there.",
    "teacher": "Steps wait most for a teacher: add a GPU there.",
    "learner": "Steps wait most for the learner: add a GPU there.",
    "reward": "Steps wait most for rewards or tools, not for a GPU: raise train.max_staleness.",
}


def chosen_step(text: str, kept: Sequence[int], best: int | None) -> int:
    step = {"last": max(kept, default=None), "best": best}.get(text)
    if (step := int(text) if text.isdecimal() else step) is None or step not in kept:
        steps = ", ".join(map(str, kept)) or "none"
        hint = "; eval.keep_best keeps a best one" if text == "best" else ""
        raise Refused(f"--step {text}: there is no such checkpoint. The job has: {steps}{hint}")
    return step


@contextmanager
def _server() -> Iterator[Client]:
    with terminal.reporting(), Client() as client:
        yield client


def _line(job: JobInfo) -> str:
    stage = "stalled" if job.stall else watching.place(job.ahead) or job.stage
    name = " ".join(job.name.split())
    return (
        f"{job.id}  {job.state:<9}  {job.step}/{job.steps}  {name}  {job.owner}  {stage}".rstrip()
    )


@app.command()
def submit(
    job: JobPath,
    overrides: Overrides = None,
    key: Annotated[
        str | None, typer.Option(help="Submitting again with the same key makes no second job.")
    ] = None,
) -> None:
    """Uploads a job with its files, queues it, and prints its id."""
    with _server() as client, watching.uploading() as progress:
        queued = client.submit(load_job(job, overrides or ()), key=key, progress=progress)
    for note in filter(None, [*queued.notes, watching.place(queued.ahead)]):
        say(f"note: {note}", error=True)
    say(queued.id)


@app.command("list")
def list_jobs() -> None:
    """Lists the server's jobs, oldest first."""
    with _server() as client:
        for job in client.jobs():
            say(_line(job))


@app.command()
def status(job_id: JobId) -> None:
    """Shows where a job stands, and what holds it up."""
    with _server() as client:
        job = client.job(job_id)
    steps = (f"{step} (best)" if step == job.best else str(step) for step in job.checkpoints or ())
    kept = f"Checkpoints: {', '.join(steps)}" if job.checkpoints else None
    advice = _ADVICE.get(job.bottleneck or "")
    say("\n".join(filter(None, [_line(job), job.error, job.warning, job.stall or advice, kept])))


@app.command()
def watch(job_id: JobId, wandb: Wandb = None, tensorboard: TensorBoard = None) -> None:
    """Follows a job until it ends."""
    with _server() as client:
        job = watching.watch(client, job_id, Tracking(wandb, tensorboard))
    raise typer.Exit(terminal.EXIT_STATUS.get(job.state, 1))


@app.command()
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
) -> None:
    """Prints what the services logged about a job."""
    with _server() as client:
        if not follow:
            say(client.logs(job_id).rstrip())
        for service, line in client.follow_logs(job_id) if follow else ():
            say(f"{service}: {line}")


@app.command()
def samples(job_id: JobId) -> None:
    """Prints the samples that a job has kept, as JSON Lines."""
    with _server() as client:
        for sample in client.samples(job_id):
            say(json.dumps(sample))


@app.command()
def report(
    job_id: JobId, output: Annotated[Path, typer.Option(metavar="FILE")] = Path("report.html")
) -> None:
    """Fetches a job's curves, figures and samples as one page, also while it runs."""
    with _server() as client:
        page = client.report(job_id)
        try:
            output.write_text(page, encoding="utf-8")
        except OSError as error:
            raise Refused(f"cannot write {output}: {error.strerror}") from None
    say(f"The report is in {output}")


@app.command()
def cancel(job_id: JobId) -> None:
    """Ends a job at once. Its checkpoints stay."""
    with _server() as client:
        say(_line(client.cancel(job_id)))


@app.command()
def pause(job_id: JobId) -> None:
    """Saves a checkpoint and takes the job out of the queue, so that the next one runs."""
    with _server() as client:
        say(_line(client.pause(job_id)))


@app.command()
def resume(job_id: JobId, overrides: Overrides = None) -> None:
    """Queues an ended job again, from its newest checkpoint. Raise train.steps to extend it."""
    with _server() as client, watching.uploading() as progress:
        changed = amend_job(client.job(job_id).job or {}, overrides) if overrides else None
        job = client.resume(job_id, changed, progress)
    say(_line(job))


@app.command()
def download(
    job_id: JobId,
    output: Annotated[Path | None, typer.Option(metavar="DIR", show_default="model")] = None,
    step: Step = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="The LoRA adapter alone.")] = False,
    record: Annotated[
        bool, typer.Option("--record", help="The settings, histories and logs, and no weights.")
    ] = False,
) -> None:
    """Fetches a job's trained model, a checkpoint's, or the record of the run."""
    what = "record" if record else "adapter" if adapter else "model"
    with _server() as client:
        if record and (step or adapter):
            raise Refused("--record fetches no weights, so it takes no --step or --adapter")
        job, output = client.job(job_id), output or Path(what)
        if record:
            client.download_record(job_id, output)
        else:
            number = chosen_step(step, job.checkpoints or (), job.best) if step else None
            client.download(job_id, output, number, adapter)
    say(f"The {what} is in {output}")


@app.command()
def delete(job_id: JobId) -> None:
    """Removes an ended job from the server, with its model and checkpoints."""
    with _server() as client:
        client.delete(job_id)
    say(f"{job_id} is deleted")
