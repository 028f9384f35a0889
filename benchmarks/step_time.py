"""Times a training step of Millrace and of TRL, in turn, on each workload.

Each workload's result goes to benchmarks/results/, and the table of all stored ones is printed.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import workloads

HERE = Path(__file__).resolve().parent
# TRL's fastest micro-batch for each workload; docs/performance.md has the search.
MICRO_BATCH = {"short": 8, "reasoning": 2, "document": 1}
# Ours are timed after the first two steps, which share the first round of generation, and before
# the last two, which have nothing left to generate.
OUR_STEPS, PEER_STEPS = 12, 5


def measure(command: list[object], output: Path, timed: slice) -> dict[str, float]:
    """Runs a command that writes metrics.jsonl, and watches the memory of all its processes."""
    shutil.rmtree(output, ignore_errors=True)
    peak, log = 0, output.with_suffix(".log")
    with log.open("w") as file:
        process = psutil.Popen(list(map(str, command)), stdout=file, stderr=file)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(memory(member) for member in family))
            time.sleep(1)
    if process.returncode:
        sys.exit(f"{command[1]} failed; see {log}")
    steps = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))[timed]
    return {
        "seconds": statistics.fmean(step["seconds"] for step in steps),
        "tokens": statistics.fmean(step["tokens"] for step in steps),
        "peak_gb": peak / 1e9,
    }


def memory(process: psutil.Process) -> int:
    return process.memory_info().rss


def ours(workload: workloads.Workload, rows: Path, work: Path) -> dict[str, float]:
    job = {
        "model": workloads.MODEL,
        "data": str(rows),
        "reward": f"{HERE / 'workloads.py'}:score",
        "sampling": {"group_size": workloads.GROUP_SIZE, "max_tokens": workload.max_tokens},
        "train": {
            "steps": OUR_STEPS,
            "groups_per_step": workload.groups,
            "learning_rate": workloads.LEARNING_RATE,
        },
    }
    (work / "job.json").write_text(json.dumps(job))
    command = [Path(sys.executable).with_name("millrace"), "run", work / "job.json"]
    began = time.time()
    result = measure([*command, "--output", work / "ours"], work / "ours", slice(2, -2))
    steps = map(json.loads, (work / "ours" / "metrics.jsonl").read_text().splitlines())
    ended = (work / "ours" / "metrics.jsonl").stat().st_mtime
    result["start_seconds"] = ended - sum(step["seconds"] for step in steps) - began
    shutil.rmtree(work / "ours" / "checkpoints")
    return result


def peer(python: Path, name: str, rows: Path, work: Path) -> dict[str, float]:
    precision = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    command = [python, HERE / "peer.py", name, rows, work / "peer", "--steps", PEER_STEPS]
    command += ["--micro-batch", MICRO_BATCH[name], "--precision", precision]
    return measure(command, work / "peer", slice(1, None))


def table() -> str:
    lines = [
        "| Workload | Tokens a step, ours / TRL | Ours | TRL | Ratio | Peak memory | Start-up |",
        "|---|---|---|---|---|---|---|",
    ]
    for name in workloads.WORKLOADS:
        if not (path := HERE / "results" / f"{name}.json").exists():
            continue
        stored = json.loads(path.read_text())
        a, b = (
            {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
            for runs in (stored["millrace"], stored["trl"])
        )
        lines.append(
            f"| {name} | {a['tokens']:,.0f} / {b['tokens']:,.0f} | {a['seconds']:.2f} s "
            f"| {b['seconds']:.1f} s | {b['seconds'] / a['seconds']:.1f}x "
            f"| {a['peak_gb']:.1f} / {b['peak_gb']:.1f} GB | {a['start_seconds']:.0f} s |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(workloads.WORKLOADS)}")
    parser.add_argument("--peer", type=Path, required=True, help="the Python that has TRL")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    for name in args.names or workloads.WORKLOADS:
        (work := HERE / "work" / name).mkdir(parents=True, exist_ok=True)
        rows = work / "rows.jsonl"
        subprocess.run([args.peer, HERE / "workloads.py", name, rows], check=True)
        result = {"millrace": [], "trl": []}
        for _ in range(args.rounds):
            result["millrace"].append(ours(workloads.WORKLOADS[name], rows, work))
            result["trl"].append(peer(args.peer, name, rows, work))
        (HERE / "results").mkdir(exist_ok=True)
        (HERE / "results" / f"{name}.json").write_text(json.dumps(result, indent=2) + "\n")
        print(f"{name} is measured", flush=True)
    print(table())


if __name__ == "__main__":
    main()
