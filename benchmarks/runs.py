"""Running a trainer as a user would, and keeping what was measured."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import workloads

HERE = Path(__file__).resolve().parent
MILLRACE = Path(sys.executable).with_name("millrace")
# The first two steps share the first round of generation; the last two have none left to do.
STEPS, TIMED = 12, slice(2, -2)


def measure(command: list[object], output: Path, timed: slice) -> dict[str, float]:
    """Runs a command that writes OUTPUT/metrics.jsonl, watching the memory of all its processes."""
    shutil.rmtree(output, ignore_errors=True)
    peak, log, began = 0, output.with_suffix(".log"), time.time()
    # Millrace switches huge pages on for itself, so its peer gets them too.
    env = os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=env)
        while process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                family = [root, *root.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"the run failed; see {log}")
    shutil.rmtree(output / "checkpoints", ignore_errors=True)
    steps = read_lines(metrics := output / "metrics.jsonl")
    return {
        "seconds": statistics.fmean(step["seconds"] for step in steps[timed]),
        "tokens": statistics.fmean(step["tokens"] for step in steps[timed]),
        "peak_gb": peak / 1e9,
        "start_seconds": metrics.stat().st_mtime - sum(step["seconds"] for step in steps) - began,
        "wall_seconds": time.time() - began,
    }


def train(job: dict[str, object], work: Path, timed: slice = TIMED) -> dict[str, float]:
    """`millrace run`, into WORK/millrace."""
    (work / "job.json").write_text(json.dumps(job))
    output = work / "millrace"
    return measure([MILLRACE, "run", work / "job.json", "--output", output], output, timed)


def time_millrace(
    workload: workloads.Workload, rows: Path, work: Path, **settings: object
) -> dict[str, float]:
    return train(job_for(workload, rows) | settings, work)


def job_for(workload: workloads.Workload, rows: Path) -> dict[str, object]:
    return {
        "model": workloads.MODEL,
        "data": str(rows),
        "reward": f"{HERE / 'workloads.py'}:score",
        "sampling": {"group_size": workloads.GROUP_SIZE, "max_tokens": workload.max_tokens},
        "train": {
            "steps": STEPS,
            "groups_per_step": workload.groups,
            "learning_rate": workloads.LEARNING_RATE,
        },
    }


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def load(name: str) -> dict:
    path = HERE / "results" / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def store(name: str, result: dict) -> None:
    (HERE / "results").mkdir(exist_ok=True)
    (HERE / "results" / f"{name}.json").write_text(json.dumps(result, indent=2) + "\n")
