"""Running a trainer as a user would, and keeping what was measured."""

import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import workloads
from millrace.heap import tuned_environment

HERE = Path(__file__).resolve().parent
MILLRACE = Path(sys.executable).with_name("millrace")
# The first two steps share the first round of generation; the last two have none left to do.
STEPS, TIMED = 8, slice(2, -2)
PEER = [os.environ.get("PEER_PYTHON", HERE.parent / ".venv-trl/bin/python"), HERE / "peer.py"]


class Run:
    """A command that writes OUTPUT/metrics.jsonl, and the memory of all its processes."""

    def __init__(self, command: list[object], output: Path) -> None:
        shutil.rmtree(output, ignore_errors=True)
        self.output, self.metrics, self.began = output, output / "metrics.jsonl", time.time()
        self.rss = self.pss = 0
        # Millrace tunes its allocator for itself, so its peer gets the same.
        env = os.environ if command[0] == MILLRACE else tuned_environment()
        with output.with_suffix(".log").open("w") as log:
            self.process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=env)

    @property
    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    @property
    def steps(self) -> int:
        return self.metrics.read_bytes().count(b"\n") if self.metrics.exists() else 0

    def alive(self) -> bool:
        if self.process.poll():
            sys.exit(f"the run failed; see {self.output.with_suffix('.log')}")
        return self.process.returncode is None

    def note_memory(self) -> None:
        """Proportional sizes count a shared page once. They are slow to read, so only at peaks."""
        with suppress(psutil.Error):
            family = self.family
            if (resident := sum(member.memory_info().rss for member in family)) > self.rss:
                self.pss = max(self.pss, sum(member.memory_full_info().pss for member in family))
                self.rss = resident

    def start_seconds(self) -> float:
        seconds = sum(step["seconds"] for step in read_lines(self.metrics))
        return self.metrics.stat().st_mtime - seconds - self.began

    def summary(self, timed: slice) -> dict[str, float]:
        steps = read_lines(self.metrics)[timed]
        return {
            "seconds": statistics.fmean(step["seconds"] for step in steps),
            "tokens": statistics.fmean(step["tokens"] for step in steps),
            "peak_gb": self.pss / 1e9,
            "summed_rss_gb": self.rss / 1e9,
        }

    def end(self) -> None:
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()
        shutil.rmtree(self.output / "checkpoints", ignore_errors=True)


def measure(
    command: list[object], output: Path, timed: slice, enough: Callable[[], bool] = bool
) -> dict[str, float]:
    run = Run(command, output)
    while run.alive() and not enough():
        run.note_memory()
        time.sleep(1)
    wall = time.time() - run.began
    run.end()
    return run.summary(timed) | {"start_seconds": run.start_seconds(), "wall_seconds": wall}


def launch(job: dict[str, object], work: Path) -> tuple[list[object], Path]:
    """The command that runs the job, and its output folder."""
    (work / "job.json").write_text(json.dumps(job))
    return [MILLRACE, "run", work / "job.json", "--output", work / "millrace"], work / "millrace"


def train(
    job: dict[str, object], work: Path, timed: slice = TIMED, enough: Callable[[], bool] = bool
) -> dict[str, float]:
    return measure(*launch(job, work), timed, enough)


def job_for(workload: workloads.Workload, rows: Path) -> dict[str, object]:
    return {
        "model": workloads.MODEL,
        "data": str(rows),
        "reward": f"{HERE / 'workloads.py'}:score",
        "sampling": {"group_size": workload.group_size, "max_tokens": workload.max_tokens},
        "train": {
            "steps": STEPS,
            "groups_per_step": workload.groups,
            "learning_rate": workloads.LEARNING_RATE,
        },
    }


def work_folder(name: str) -> Path:
    (work := HERE / "work" / name).mkdir(parents=True, exist_ok=True)
    return work


def run_rows(rows: dict[str, Callable[[], dict]]) -> None:
    """Runs and stores those that the command line names, or all."""
    if unknown := set(sys.argv[1:]) - set(rows):
        sys.exit(f"there is no row {', '.join(unknown)}; choose from {', '.join(rows)}")
    for name in sys.argv[1:] or rows:
        store(name, result := rows[name]())
        print(name, json.dumps(result), flush=True)


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def load(name: str) -> dict:
    path = HERE / "results" / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def store(name: str, result: dict) -> None:
    (HERE / "results").mkdir(exist_ok=True)
    (HERE / "results" / f"{name}.json").write_text(json.dumps(result, indent=2) + "\n")
