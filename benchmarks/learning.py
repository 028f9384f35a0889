"""Wall time until the quickstart's held-out reward reaches 0.8, for Millrace and for TRL."""

import time
from functools import partial
from pathlib import Path

import numpy as np

import runs
from millrace.report.curves import Curve, Plot
from millrace.report.svg import draw

RECIPES = runs.HERE.parent / "recipes"
GOAL, EVERY = 0.8, 2
SEEDS, SIDES = range(3), {"millrace": "Millrace", "trl": "TRL"}


def reached(output: Path, began: float, seen: list[dict]) -> bool:
    """Notes each new evaluation, with the time."""
    lines = runs.read_lines(path) if (path := output / "evals.jsonl").exists() else []
    for line in lines[len(seen) :]:
        seen.append(
            {"step": line["step"], "reward": line["reward"], "seconds": time.time() - began}
        )
    return any(line["reward"] >= GOAL for line in seen)


def race(seed: int) -> dict:
    work, found = runs.work_folder("learning"), {side: [] for side in SIDES}
    job = {"extends": str(RECIPES / "quickstart.yaml"), "seed": seed, "eval": {"every": EVERY}}
    command = [*runs.PEER, "short", RECIPES / "data/larger-train.jsonl", work / "trl"]
    command += ["--steps", 40, "--seed", seed, "--evaluate-every", EVERY]
    trainers = partial(runs.train, job, work), partial(runs.measure, command, work / "trl")
    for side, run in zip(SIDES, trainers, strict=True):
        run(slice(None), partial(reached, work / side, time.time(), found[side]))
    return found


def plot() -> None:
    curves = []
    for arm, (side, label) in enumerate(SIDES.items()):
        for seed in SEEDS:
            if lines := runs.load(f"learning-{seed}").get(side):
                x, y = np.array([(line["seconds"], line["reward"]) for line in lines]).T
                curves.append(Curve(arm, f"{label}, seed {seed}", x, y, 0 * y))
    drawn = draw(Plot("Seconds since the command began", "Held-out reward", curves, True))
    (runs.HERE.parent / "docs/learning.svg").write_text(drawn + "\n")


if __name__ == "__main__":
    runs.run_rows({f"learning-{seed}": partial(race, seed) for seed in SEEDS})
    plot()
