"""Seeded schedules of faults against real processes. `make chaos` runs this file."""

import argparse
import json
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import tiny
from tests.faults.rig import Rig, pid_of
from tests.support import until

TARGETS = ("rollout", "teacher", "learner", "api", "redis")
FAULTS = (
    *(f"{how} {target}" for how in ("kill", "freeze") for target in TARGETS),
    *(f"terminate {target}" for target in TARGETS[:3]),
    "wipe redis",
    "kill everything",
)
SHAPES = (
    {"rollouts": 2, "teachers": 1},
    {"rollouts": 1, "teachers": 1, "ranks": 2},
    {"rollouts": 1, "teachers": 2, "learners": 2},
)


def run_schedule(rig, seed, faults, lapse):
    """Returns the seconds from the end of each fault until the job had moved on."""
    chance, times = random.Random(seed), defaultdict(list)
    staleness = chance.choice([0, 1, 2])
    with rig.up(**SHAPES[seed % len(SHAPES)]):
        job = rig.submit(max_staleness=staleness)
        rig.advance(job, 2)
        for fault in faults:
            time.sleep(chance.random())
            step = rig.client.job(job).step
            _inflict(rig, fault, chance, lapse)
            began = time.monotonic()
            if fault.startswith("freeze"):
                step = max(step, rig.client.job(job).step)
            # Past every group that can have been in flight, and any step that was lost.
            rig.advance(job, staleness + 3, start=step)
            times[fault].append(time.monotonic() - began)
            print(f"seed {seed}: {fault}, {times[fault][-1]:.1f} s", flush=True)
            if chance.random() < 0.7:  # otherwise the next fault meets a stack that is not whole
                rig.await_workers()
        rig.finish(job)
    return times


def _inflict(rig, fault, chance, lapse):
    how, target = fault.split()
    if how == "wipe":
        rig.redis.flushall()
    elif how == "freeze":
        with rig.frozen(_victim(rig, target, chance)):
            time.sleep(chance.choice([0.2, 1.3]) * lapse)
    elif target == "everything":
        for pid in [pid for child in rig.children for pid in child.pids]:
            rig.send(pid, signal.SIGKILL)
    else:
        rig.send(_victim(rig, target, chance), signal.SIGKILL if how == "kill" else signal.SIGTERM)


def _victim(rig, target, chance):
    """Any process of a worker that is on the job."""
    if target in ("api", "redis"):
        return rig.child(target).pids[0]
    busy = until(lambda: [pid_of(w) for w in rig.workers() if w["role"] == target and w["attempt"]])
    return chance.choice([pid for c in rig.children if {*c.pids} & {*busy} for pid in c.pids])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=14, help="each has every kind of fault")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=1)
    parser.add_argument("--lapse", type=float, default=10)
    parser.add_argument("--output", type=Path, help="a file for the times, as JSON")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="millrace-chaos-"))
    print(f"Jobs and logs are in {folder}", flush=True)
    models = [tiny.make_model(folder / f"model-{seed}", seed=seed) for seed in (0, 1)]

    def run(seed):
        rig = Rig(folder / str(seed), *models, lapse_seconds=options.lapse)
        faults = random.Random(seed).sample(FAULTS, len(FAULTS))
        return run_schedule(rig, seed, faults, options.lapse)

    with ThreadPoolExecutor(options.at_once) as threads:
        seeds = range(options.first_seed, options.first_seed + options.schedules)
        found = list(threads.map(run, seeds))
    times = {fault: [round(t, 1) for each in found for t in each[fault]] for fault in FAULTS}
    for fault, seconds in times.items():
        print(f"{fault:<18} median {statistics.median(seconds):5.1f} s, most {max(seconds):5.1f} s")
    print(f"{sum(map(len, times.values()))} faults, and every ledger is whole")
    if options.output:
        options.output.write_text(json.dumps(times) + "\n")


if __name__ == "__main__":
    main()
