"""What slow rewards, further turns and teachers, and large data cost, as users call them."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time

import runs
import workloads

WORK = runs.work_folder("features")


def slow_reward() -> dict:
    """Seconds a step on the short workload."""
    workloads.write_rows(short := workloads.WORKLOADS["short"], rows := WORK / "rows.jsonl")
    train = {"steps": 24, "groups_per_step": short.groups, "max_staleness": 4}
    found = {}
    for name, reward in (("instant", "workloads.py:score"), ("slow", "workloads.py:slow_score")):
        job = runs.job_for(short, rows) | {"reward": str(runs.HERE / reward), "train": train}
        found[name] = runs.train(job, WORK, slice(6, -5))
    return found


def turns() -> dict:
    """Sixteen episodes a step, synchronously, so that generation can be told from training."""
    workloads.write_rows(short := workloads.WORKLOADS["short"], rows := WORK / "rows.jsonl")
    found = {}
    for count in (1, 2, 4, 8):
        agent = {"environment": f"{runs.HERE / 'workloads.py'}:Reader", "max_turns": count}
        job = runs.job_for(short, rows) | {"reward": None, "agents": {"default": agent}}
        job["sampling"] = {"group_size": 8, "max_tokens": 8}
        runs.train(
            job | {"train": {"steps": 4, "groups_per_step": 2, "max_staleness": 0}},
            WORK,
            slice(1, None),
        )
        steps = runs.read_lines(WORK / "millrace/metrics.jsonl")[1:]
        keys = ("tokens", "packed_tokens", "seconds", "train_seconds")
        found[count] = {key: statistics.fmean(step[key] for step in steps) for key in keys}
    return found


def teachers() -> dict:
    """The short workload, with its rows divided between the larger model and the student's own."""
    workloads.write_rows(short := workloads.WORKLOADS["short"], rows := WORK / "rows.jsonl")
    paths = {"larger": workloads.TEACHER, "own": workloads.MODEL}
    data = [{"path": str(shutil.copy(rows, WORK / f"{a}.jsonl")), "agent": a} for a in paths]
    return runs.train(
        runs.job_for(short, rows) | {"data": data, "algorithm": "mopd", "teachers": paths}, WORK
    )


def check() -> dict:
    """Seconds and peak gigabytes of `millrace check`."""
    found = {}
    for size in (100_000, 1_000_000):
        with (WORK / "many.jsonl").open("w") as file:
            for n in range(size):
                print(
                    json.dumps({"prompt": f"What is {n} + {n % 97}?", "answer": n + n % 97}),
                    file=file,
                )
        job = {"model": workloads.MODEL, "data": "many.jsonl", "reward": "exact"}
        (WORK / "job.json").write_text(json.dumps(job))
        began = time.monotonic()
        process = subprocess.Popen(
            [runs.MILLRACE, "check", WORK / "job.json"], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the check failed")
        found[size] = {"seconds": time.monotonic() - began, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
    return found


if __name__ == "__main__":
    runs.run_rows(
        {"slow-reward": slow_reward, "more-turns": turns, "teachers": teachers, "check": check}
    )
