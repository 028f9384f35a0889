"""Simulated: the real services, Redis and gRPC, around engines and a trainer that only sleep."""

import math
import os
import statistics
import time
from collections import Counter
from functools import partial

import psutil

import runs
from scripted import Bench, Script, running

GROUPS, GROUP_SIZE, MEDIAN = 16, 8, 100


def steady(steps: list[dict], staleness: int) -> list[dict]:
    """Less those that fill the pipeline. Each is trained at full cost, so the last ones stay."""
    return steps[staleness + 1 :]


def asynchrony(
    spread: float,
    steps: int,
    seconds: float,
    workers: int = 1,
    capacity: int = 1,
    teacher: float = 0,
) -> dict:
    """Training a batch takes `seconds`, and generating it as long with all slots in use."""
    samples, mean = GROUPS * GROUP_SIZE, MEDIAN * math.exp(spread**2 / 2)
    token = seconds / (samples * mean)
    script = Script(
        MEDIAN, spread, samples * capacity // workers, token * samples, token, token * teacher
    )
    found, arms = {}, (0, 1, 2, 4) if capacity == workers == 1 else (4,)
    with running(script, workers, bool(teacher)) as bench:
        for staleness in arms:
            job = bench.submit(
                **bench.taught if teacher else {},
                sampling={"group_size": GROUP_SIZE, "max_tokens": 20 * MEDIAN},
                train={"steps": steps, "groups_per_step": GROUPS, "max_staleness": staleness},
                rollout={"max_samples": 4096},
            )
            timed = steady(lines := bench.finish(job), staleness)
            total = sum(step["seconds"] for step in timed)
            found[staleness] = {
                "tokens_per_second": sum(step["tokens"] for step in timed) / total,
                "learner_idle": 1 - sum(step["train_seconds"] for step in timed) / total,
                # Equal in all arms if no long sample is dropped or put off.
                "mean_length": statistics.fmean(step["length"] for step in lines),
            }
    return found


def processor_seconds(bench: Bench) -> Counter[str]:
    found = Counter[str]()
    for child in bench.stack.children:
        root = psutil.Process(child.pids[0])
        found[child.name] = sum(sum(p.cpu_times()[:2]) for p in (root, *root.children(True)))
    return found


def flat_out(tokens: int, groups: int, rollouts: int, teachers: int) -> dict:
    """With nothing to wait for: the rate, and each service's processor time for a group."""
    os.environ["MILLRACE_LAPSE_SECONDS"] = "60"  # dozens of processes load on a few cores
    with running(Script(tokens), rollouts, teachers) as bench:
        job = bench.submit(
            **bench.taught,
            reward=None,
            sampling={"group_size": GROUP_SIZE, "max_tokens": tokens},
            train={"steps": 10**5, "groups_per_step": groups, "max_staleness": 4},
            rollout={"max_samples": 4096},
        )
        while bench.client.job(job).step < 3 or any(
            w["state"] != "ready" for w in bench.client.workers()
        ):
            time.sleep(1)
        marks = []
        for pause in (20, 0):
            marks.append((bench.client.job(job).step, time.monotonic(), processor_seconds(bench)))
            time.sleep(pause)
        bench.client.cancel(job)
    (first, began, before), (last, ended, after) = marks
    done = (last - first) * groups
    return {
        "groups_per_second": done / (ended - began),
        "tokens_per_second": done * GROUP_SIZE * tokens / (ended - began),
        "ms_a_group": {name: 1000 * spent / done for name, spent in (after - before).items()},
    }


ROWS = {
    "async-even": partial(asynchrony, 0, 10, 1.0),
    "async-tail": partial(asynchrony, 1, 24, 0.4),
    "async-teacher": partial(asynchrony, 0, 10, 0.5, teacher=2),
    "async-ample": partial(asynchrony, 0.5, 24, 1.0, capacity=2),
    "async-64": partial(asynchrony, 0.5, 24, 1.0, workers=64, capacity=4),
    "data-plane": partial(flat_out, 4096, 32, 1, 1),
    "scale-1": partial(flat_out, 256, 128, 1, 1),
    "scale-64": partial(flat_out, 256, 128, 64, 8),
}

if __name__ == "__main__":
    runs.run_rows(ROWS)
