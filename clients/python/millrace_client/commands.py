"""The commands that talk to a running server."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from millrace_client import terminal
from millrace_client.client import Client, JobInfo
from millrace_client.jobfile import load_job
from millrace_client.terminal import say

app = typer.Typer()

JobPath = Annotated[Path, typer.Argument(metavar="JOB", help="A job file, YAML or JSON.")]
JobId = Annotated[str, typer.Argument(metavar="ID")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="A.B=VALUE", help="Overrides one setting.")
]


@contextmanager
def _server() -> Iterator[Client]:
    with terminal.reporting(), Client() as client:
        yield client


def _line(job: JobInfo) -> str:
    return f"{job.id}  {job.state:<9}  {job.step}/{job.steps}  {job.name}  {job.stage}".rstrip()


@app.command()
def submit(job: JobPath, overrides: Overrides = None) -> None:
    """Uploads a job with its files, queues it, and prints its id."""
    with _server() as client:
        queued = client.submit(load_job(job, overrides or ()))
    for note in queued.notes:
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
    """Shows where a job stands."""
    with _server() as client:
        job = client.job(job_id)
    say("\n".join(filter(None, [_line(job), job.error])))


@app.command()
def watch(job_id: JobId) -> None:
    """Follows a job until it ends."""
    with _server() as client:
        raise typer.Exit(terminal.EXIT_STATUS.get(terminal.watch(client, job_id).state, 1))


@app.command()
def logs(job_id: JobId) -> None:
    """Prints what the services logged about a job."""
    with _server() as client:
        say(client.logs(job_id).rstrip())


@app.command()
def samples(job_id: JobId) -> None:
    """Prints a few samples of each step, as JSON Lines."""
    with _server() as client:
        for sample in client.samples(job_id):
            say(json.dumps(sample))


@app.command()
def cancel(job_id: JobId) -> None:
    """Ends a queued or running job."""
    with _server() as client:
        say(_line(client.cancel(job_id)))


@app.command()
def resume(job_id: JobId) -> None:
    """Queues an ended job again, from its newest checkpoint."""
    with _server() as client:
        say(_line(client.resume(job_id)))


@app.command()
def download(
    job_id: JobId, output: Annotated[Path, typer.Option(metavar="DIR")] = Path("model")
) -> None:
    """Fetches a job's trained model."""
    with _server() as client:
        client.download(job_id, output)
    say(f"The model is in {output}")
