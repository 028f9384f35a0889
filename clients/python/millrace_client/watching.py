"""Progress, as the commands show it."""

import statistics
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from millrace_client.client import Client, JobInfo, Line, Progress
from millrace_client.terminal import plain, say
from millrace_client.trackers import Tracking

_QUIET_STAGES = ("", "starting", "training", "evaluating")


def place(ahead: int | None) -> str:
    return f"behind {ahead} job{'s' * (ahead > 1)} in the queue" if ahead else ""


@contextmanager
def uploading() -> Iterator[Progress]:
    """A bar on a terminal; elsewhere a line for each file that is sent."""
    from rich import progress
    from rich.console import Console

    live = sys.stderr.isatty()
    name = progress.TextColumn("{task.description}", markup=False)
    columns = name, progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(
        *columns, console=Console(stderr=True, quiet=not live), transient=True
    ) as bar:
        task = bar.add_task("checking what the server has", total=None)

        def show(file: str, sent: int, size: int) -> None:
            bar.update(task, description=plain(file), completed=sent, total=size)
            if sent == size and not live:
                say(f"uploaded {file}, {size:,} bytes", error=True)

        yield show


def watch(client: Client, job_id: str, tracking: Tracking) -> JobInfo:
    """Prints a line a step and evaluation, above a live bar on a terminal, until the job ends."""
    from rich import progress

    job = client.job(job_id)
    for note in job.notes:
        say(f"note: {note}")
    live, recent, stage, alarms = sys.stdout.isatty(), deque[float](maxlen=20), "", list[str]()
    text = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), text
    with (
        tracking.recording(job) as record,
        progress.Progress(*columns, transient=True, disable=not live) as bar,
    ):
        task = bar.add_task(job.state, total=job.steps, completed=job.step)
        for event in client.events(job_id):
            record(event)
            data = event.data
            if event.kind == "step":
                recent.append(data["seconds"])
                say(_step_line(data, job.steps, statistics.fmean(recent)))
            elif event.kind == "eval":
                say(_evaluation_lines(data))
            else:
                before, stage = stage, place(data["ahead"]) or data["stage"]
                bar.update(task, description=plain(stage or data["state"]), completed=data["step"])
                if not live and stage not in (before, *_QUIET_STAGES):
                    say(stage)
                said, warning = alarms, data.get("warning")
                alarms = list(filter(None, [data["stall"], warning and f"warning: {warning}"]))
                for alarm in (alarm for alarm in alarms if alarm not in said):
                    say(alarm, error=True)
    job = client.job(job_id)
    if job.state != "done":
        say(f"{job.state}: {job.error}" if job.error else job.state, error=True)
    return job


def _step_line(line: Line, steps: int, pace: float) -> str:
    left = timedelta(seconds=round(pace * max(0, steps - line["step"])))
    figures = _figures(line, "", "reward", "teacher_kl", "entropy", "length", "turns")
    where = f"{line['step']:>{len(str(steps))}}/{steps}"
    return f"step {where}  {figures}  {line['seconds']:.1f} s  {left} left"


def _evaluation_lines(line: Line) -> str:
    keys = ["reward", *sorted((k for k in line if k[:5] == "pass@"), key=lambda k: int(k[5:]))]
    keys += [key for key in ("flat_groups", "truncated", "unscored") if line.get(key)]
    name = "" if line["set"] == "default" else f" of {line['set']}"
    figures = _figures(line, "", *keys)
    shown = [f"evaluation{name} at step {line['step']}  {figures}  on {line['rows']} rows"]
    agents = [key.removesuffix("unscored") for key in line if key.endswith("/unscored")]
    for scope in agents if len(agents) > 1 else ():
        shown.append(f"  {scope[len('agent/') : -1]}  {_figures(line, scope, *keys)}")
    return "\n".join(shown)


def _figures(line: Line, scope: str, *keys: str) -> str:
    values = {key: line.get(scope + key) for key in keys}
    return "  ".join(f"{key} {value:.3f}" for key, value in values.items() if value is not None)
