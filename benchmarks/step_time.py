"""Times a training step of Millrace and of TRL, in turn, on each workload.

Each workload's result goes to benchmarks/results/, and the table of all stored ones is printed.
"""

import argparse
import statistics
import subprocess
from pathlib import Path

import torch

import workloads
from runs import HERE, load, measure, store, time_millrace

# TRL's fastest micro-batch for each workload; docs/performance.md has the search.
MICRO_BATCH = {"short": 16, "reasoning": 2, "document": 1}
PEER_STEPS = 5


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
        if not (stored := load(name)):
            continue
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
            result["millrace"].append(time_millrace(workloads.WORKLOADS[name], rows, work))
            result["trl"].append(peer(args.peer, name, rows, work))
        store(name, result)
        print(f"{name} is measured", flush=True)
    print(table())


if __name__ == "__main__":
    main()
