"""Runs each algorithm preset: its step time beside grpo's, or what it learns.

Results go to benchmarks/results/ as each run ends, and the stored table is printed.
"""

import argparse
import statistics
from pathlib import Path

import workloads
from millrace.job.algorithms import PRESETS
from runs import HERE, job_for, load, read_lines, store, train, work_folder

RECIPES = HERE.parent / "recipes"
TEACHERS = {"general": workloads.TEACHER}
ALGORITHMS = {name: {"name": name} for name in PRESETS}
ALGORITHMS["sdpo-paper"] = {"name": "sdpo", "form": "paper"}


def speed(algorithm: dict[str, object], work: Path) -> dict[str, float]:
    workload = workloads.WORKLOADS["short"]
    workloads.write_rows(workload, rows := work / "rows.jsonl")
    if algorithm["name"] == "sdpo":
        algorithm = algorithm | {"success_threshold": workloads.SUCCESS}
    teachers = TEACHERS if algorithm["name"] == "mopd" else {}
    return train(job_for(workload, rows) | {"algorithm": algorithm, "teachers": teachers}, work)


def learning(algorithm: dict[str, object], work: Path) -> dict[str, float]:
    """Held-out reward on the quickstart's task; for mopd, `teacher_kl` on the distil recipe."""
    if algorithm["name"] == "mopd":
        run = train({"extends": str(RECIPES / "distill.yaml")}, work)
        gaps = [step["teacher_kl"] for step in read_lines(work / "millrace" / "metrics.jsonl")]
        before, after = statistics.fmean(gaps[:2]), statistics.fmean(gaps[-5:])
    else:
        job = {"algorithm": algorithm, "train": {"steps": 20}, "eval": {"every": None}}
        run = train({"extends": str(RECIPES / "quickstart.yaml")} | job, work)
        before, after = (line["reward"] for line in read_lines(work / "millrace" / "evals.jsonl"))
    return {"before": before, "after": after, "wall_seconds": run["wall_seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "learning"])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ALGORITHMS)}")
    args = parser.parse_args()
    work = work_folder("presets")
    results = load(stored := f"presets-{args.what}")
    for name in args.names or ALGORITHMS:
        results[name] = (speed if args.what == "speed" else learning)(ALGORITHMS[name], work)
        store(stored, results)
    for name, result in results.items():
        if args.what == "learning":
            print(f"| `{name}` | {result['before']:.2f} | {result['after']:.2f} |")
        else:
            relative = result["seconds"] / results.get("grpo", result)["seconds"]
            print(f"| `{name}` | {result['seconds']:.2f} s | {relative:.2f} |")


if __name__ == "__main__":
    main()
