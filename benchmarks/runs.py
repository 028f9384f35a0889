"""Running a trainer as a user would, and keeping what was measured."""

import json
import os
import shutil
import statistics
import subprocess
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


def measure(
    command: list[object], output: Path, timed: slice, enough: Callable[[], bool] = bool
) -> dict[str, float]:
    """Runs a command that writes OUTPUT/metrics.jsonl, watching the memory of all its processes."""
    shutil.rmtree(output, ignore_errors=True)
    log, began, peaks = output.with_suffix(".log"), time.time(), {"rss": 0, "pss": 0}
    # Millrace tunes its allocator for itself, so its peer gets the same.
    env = os.environ if command[0] == MILLRACE else tuned_environment()
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=env)
        while process.poll() is None and not enough():
            with suppress(psutil.Error):
                _note_memory(psutil.Process(process.pid), peaks)
            time.sleep(1)
    wall = time.time() - began
    if process.poll():
        sys.exit(f"the run failed; see {log}")
    process.kill()
    process.wait()
    shutil.rmtree(output / "checkpoints", ignore_errors=True)
    steps = read_lines(metrics := output / "metrics.jsonl")
    return {
        "seconds": statistics.fmean(step["seconds"] for step in steps[timed]),
        "tokens": statistics.fmean(step["tokens"] for step in steps[timed]),
        "peak_gb": peaks["pss"] / 1e9,
        "summed_rss_gb": peaks["rss"] / 1e9,
        "start_seconds": metrics.stat().st_mtime - sum(step["seconds"] for step in steps) - began,
        "wall_seconds": wall,
    }


def _note_memory(root: psutil.Process, peaks: dict[str, int]) -> None:
    """Proportional sizes count a shared page once. Reading them is slow, so it is done at peaks."""
    family = [root, *root.children(recursive=True)]
    if (resident := sum(member.memory_info().rss for member in family)) > peaks["rss"]:
        peaks["pss"] = max(peaks["pss"], sum(member.memory_full_info().pss for member in family))
        peaks["rss"] = resident


def train(
    job: dict[str, object], work: Path, timed: slice = TIMED, enough: Callable[[], bool] = bool
) -> dict[str, float]:
    """`millrace run`, into WORK/millrace."""
    (work / "job.json").write_text(json.dumps(job))
    output = work / "millrace"
    return measure([MILLRACE, "run", work / "job.json", "--output", output], output, timed, enough)


def time_millrace(
    workload: workloads.Workload, rows: Path, work: Path, **settings: object
) -> dict[str, float]:
    return train(job_for(workload, rows) | settings, work)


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
