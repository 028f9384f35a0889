"""Small things that many tests need."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from millrace.job.inputs import Inputs, digest_of
from millrace.job.schema import parse_job
from millrace.job.tables import Tables, tabulate


def until(condition, seconds=60, pause=0.02):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


def serving(service):
    """A descendant process that runs the service."""
    family = set(psutil.Process().children(recursive=True))
    return next(
        process
        for process in psutil.process_iter(["cmdline"])
        if process in family and (process.info["cmdline"] or [])[-2:] == ["serve", service]
    )


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def inputs_of(folder, *names):
    """The named files of a folder, or all, as a job's inputs."""
    names = names or [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
    digests = {name: digest_of(folder / name) for name in names}
    paths = {digest: folder / name for name, digest in digests.items()}
    return Inputs(digests, paths.__getitem__, Path(tempfile.mkdtemp(dir=folder.parent)))


def tables_of(job, folder):
    inputs = inputs_of(folder)
    return Tables(job, inputs, tabulate(job, inputs, {}, inputs.scratch), inputs.scratch.joinpath)


def job_with(**settings):
    return parse_job({"model": "org/model", "data": "rows.jsonl", "reward": "exact"} | settings)


def algorithm_of(settings, minibatches=1, **changes):
    """Resolves settings as a job file's are."""
    settings = {"name": settings} if isinstance(settings, str) else settings
    distils = settings.get("name") == "mopd"
    job = job_with(
        algorithm=settings,
        sampling={"max_tokens": 18},
        train={"minibatches": minibatches},
        teachers={"teacher": "org/teacher"} if distils else {},
    )
    return replace(job.algorithm_for("default"), **changes)
