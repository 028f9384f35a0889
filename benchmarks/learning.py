"""Wall time until the quickstart's held-out reward reaches 0.8, for Millrace and for TRL."""

from functools import partial
from pathlib import Path

import runs

RECIPES = runs.HERE.parent / "recipes"
GOAL, EVERY = 0.8, 2


def rewards(output: Path) -> list[tuple[int, float]]:
    path = output / "evals.jsonl"
    return [(e["step"], e["reward"]) for e in runs.read_lines(path)] if path.exists() else []


def reached(output: Path) -> bool:
    return any(reward >= GOAL for _, reward in rewards(output))


def race(seed: int) -> dict:
    work, found = runs.work_folder("learning"), {}
    job = {"extends": str(RECIPES / "quickstart.yaml"), "seed": seed, "eval": {"every": EVERY}}
    command = [*runs.PEER, "short", RECIPES / "data/larger-train.jsonl", work / "trl"]
    command += ["--micro-batch", 16, "--steps", 40, "--seed", seed, "--evaluate-every", EVERY]
    for side, run in (
        ("millrace", partial(runs.train, job, work)),
        ("trl", partial(runs.measure, command, work / "trl")),
    ):
        wall = run(slice(None), partial(reached, work / side))["wall_seconds"]
        found[side] = {"wall_seconds": wall, "rewards": rewards(work / side)}
    return found


if __name__ == "__main__":
    runs.run_rows({f"learning-{seed}": partial(race, seed) for seed in range(3)})
