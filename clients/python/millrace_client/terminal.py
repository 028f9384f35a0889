"""What the commands print. Text from users and models is shown, never interpreted."""

import re
import statistics
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from millrace_client.client import Client, JobInfo
from millrace_client.errors import ClientError, Refused

EXIT_STATUS = {"done": 0, "failed": 1, "cancelled": 1, "refused": 2}


def plain(text: str) -> str:
    """Spells out control characters, which a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def say(text: str, error: bool = False) -> None:
    print(plain(text), file=sys.stderr if error else sys.stdout, flush=True)


@contextmanager
def reporting(
    refusals: tuple[type[Exception], ...] = (), failures: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Turns the errors that a user can act on into a message and an exit status."""
    refusals, failures = (Refused, *refusals), (ClientError, *failures)
    try:
        yield
    except refusals as error:
        say(f"refused: {error}", error=True)
        sys.exit(2)
    except failures as error:
        say(f"failed: {error}", error=True)
        sys.exit(1)


def watch(client: Client, job_id: str) -> JobInfo:
    """Prints a line a step and evaluation, above a live bar on a terminal, until the job ends."""
    job = client.job(job_id)
    for note in job.notes:
        say(f"note: {note}")
    live, recent, stage = sys.stdout.isatty(), deque[float](maxlen=20), ""
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, transient=True, disable=not live) as bar:
        task = bar.add_task(job.state, total=job.steps, completed=job.step)
        for event in client.events(job_id):
            data = event.data
            if event.kind == "step":
                recent.append(data["seconds"])
                say(_step_line(data, job.steps, statistics.fmean(recent)))
            elif event.kind == "eval":
                figures = _figures(data, "reward", *(key for key in data if key[:5] == "pass@"))
                say(f"evaluation at step {data['step']}  {figures}  on {data['rows']} rows")
            elif event.kind == "status":
                before, stage = stage, data["stage"]
                bar.update(task, description=plain(stage or data["state"]), completed=data["step"])
                if not live and stage not in (before, "", "training", "evaluating"):
                    say(stage)
    job = client.job(job_id)
    if job.state != "done":
        say(f"{job.state}: {job.error}" if job.error else job.state, error=True)
    return job


def _step_line(line: dict[str, Any], steps: int, pace: float) -> str:
    left = timedelta(seconds=round(pace * max(0, steps - line["step"])))
    figures = _figures(line, "reward", "teacher_kl", "entropy", "length")
    place = f"{line['step']:>{len(str(steps))}}/{steps}"
    return f"step {place}  {figures}  {line['seconds']:.1f} s  {left} left"


def _figures(line: dict[str, Any], *keys: str) -> str:
    return "  ".join(f"{key} {line[key]:.3f}" for key in keys if line.get(key) is not None)
