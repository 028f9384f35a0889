"""Seconds for what users do beside training, on a running stack with the real model."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import runs
import workloads
from millrace.launch.layout import Seat
from millrace.launch.secrets import stored
from millrace.launch.stack import Stack
from millrace_client import Client, load_job

SHORT = workloads.WORKLOADS["short"]


@contextmanager
def serving(work: Path, seats: list[Seat]) -> Iterator[Client]:
    token, stack = stored(work / "token"), Stack(work / "storage", work / "token")
    os.environ |= {"MILLRACE_URL": stack.url, "MILLRACE_TOKEN": token}
    with stack.running(seats), Client(stack.url, token) as client:
        yield client


def timed(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return round(time.monotonic() - began, 3)


def command(*arguments: object) -> float:
    words = [runs.MILLRACE, *map(str, arguments)]
    return timed(lambda: subprocess.run(words, check=True, stdout=subprocess.DEVNULL))


def until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.1)


def life_of_jobs(client: Client, work: Path, found: dict) -> str:
    workloads.write_rows(SHORT, rows := work / "rows.jsonl")

    def begin(start: Callable[[], object]) -> float:
        """Until rollout has the weights, and prompts are out."""
        return timed(
            lambda: (start(), until(lambda: client.jobs()[-1].stage in ("training", "evaluating")))
        )

    def finish() -> list[dict]:
        until(lambda: client.jobs()[-1].ended)
        return client.metrics(client.jobs()[-1].id)

    def job(steps: int, **settings: object) -> object:
        (plain := runs.job_for(SHORT, rows))["train"]["steps"] = steps
        (work / "job.json").write_text(json.dumps(plain | settings))
        return load_job(work / "job.json")

    begin(lambda: client.submit(job(2, eval={"data": str(rows), "every": 1})))
    second = finish()[1]
    found["evaluation of 128 rows"] = second["seconds"] - second["train_seconds"]
    found["second job"] = begin(lambda: client.submit(job(6, checkpoint={"every": 3})))
    found["steps, with a checkpoint after the third"] = [s["train_seconds"] for s in finish()]
    job_id = client.jobs()[-1].id
    found["resume"] = begin(lambda: client.resume(job_id, job(7, checkpoint={"every": 3})))
    finish()
    found["download"] = command("download", job_id, "--output", work / "downloaded")
    found["export"] = command(
        "export", work / "storage/jobs" / job_id, "--output", work / "exported"
    )
    for size in (2**20, 2**30):
        (work / "upload").write_bytes(os.urandom(2**20) * (size // 2**20))
        found[f"upload of {size // 2**20} MiB"] = timed(lambda: client.upload(work / "upload"))
    return job_id


def inflate(folder: Path) -> None:
    """Gives the job a history of 10,000 steps, and 1,000 neighbours."""
    for name in ("metrics", "samples"):
        lines = [line for line in runs.read_lines(folder / f"{name}.jsonl") if line["step"] == 1]
        every = (json.dumps(line | {"step": n}) + "\n" for n in range(1, 10_001) for line in lines)
        (folder / f"{name}.jsonl").write_text("".join(every))
    for number in range(1000):
        (copy := folder.with_name(f"copy-{number}")).mkdir()
        for name in ("folder.json", "status.json", "job.yaml"):
            shutil.copy(folder / name, copy)
    time.sleep(2)  # the api caches no folder that has only just changed


def operations() -> dict:
    shutil.rmtree(work := runs.work_folder("operations"))
    work.mkdir()
    found = {"--help": command("--help")}
    with serving(work, [Seat("learner"), Seat("rollout")]) as client:
        job_id = life_of_jobs(client, work, found)
        for size in ("small", "large"):
            found[size] = {name: command(name, job_id) for name in ("status", "watch", "samples")}
            found[size] |= {"first list": command("list"), "list": command("list")}
            for ask in (client.metrics, client.report):
                found[size][ask.__name__] = timed(lambda ask=ask: ask(job_id))
            if size == "small":
                inflate(work / "storage/jobs" / job_id)
    shutil.rmtree(work)
    return found


if __name__ == "__main__":
    runs.run_rows({"operations": operations})
