"""Times a training step of Millrace and of TRL, in turn, on each workload and feature."""

from functools import partial

import runs
import workloads

# TRL's fastest micro-batch for each workload; docs/performance.md has the search.
MICRO_BATCH = {"short": 16, "reasoning": 2, "document": 1, "story": 2, "pairs": 16, "turns": 4}
READER = {"environment": f"{runs.HERE / 'workloads.py'}:Reader", "max_turns": workloads.TURNS}
FEATURES = {
    "lora": {"model": {"path": workloads.MODEL, "lora": {"rank": workloads.LORA_RANK}}},
    "kl": {"algorithm": {"name": "grpo", "kl": {"coef": workloads.KL_COEF}}},
    "teacher": {"algorithm": "mopd", "teachers": {"only": workloads.TEACHER}},
    "sdpo": {
        "algorithm": {"name": "sdpo", "form": "paper", "success_threshold": workloads.SUCCESS}
    },
    "turns": {"reward": None, "agents": {"default": READER}},
}


def compare(name: str) -> dict:
    """A feature without a workload of its own runs on the short one."""
    base, work = name if name in workloads.WORKLOADS else "short", runs.work_folder(name)
    workloads.write_rows(workload := workloads.WORKLOADS[base], rows := work / "rows.jsonl")
    ours = runs.time_millrace(workload, rows, work, **FEATURES.get(name, {}))
    command = [*runs.PEER, base, rows, work / "peer", "--micro-batch", MICRO_BATCH[base]]
    command += ["--feature", name] * (name in FEATURES)
    theirs = runs.measure(command, work / "peer", slice(1, None))
    return {"ratio": theirs["seconds"] / ours["seconds"], "millrace": ours, "trl": theirs}


if __name__ == "__main__":
    runs.run_rows({name: partial(compare, name) for name in (*workloads.WORKLOADS, *FEATURES)})
