"""Trains one workload with TRL's GRPOTrainer, in TRL's own environment.

Writes `seconds` and `tokens` for each step to OUTPUT/metrics.jsonl, as Millrace does.
"""

import argparse
import json
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import workloads


class Stopwatch(TrainerCallback):
    def __init__(self, path):
        self.path = path
        self.last = time.perf_counter()
        self.seen = 0

    def on_step_end(self, args, state, control, **kwargs):
        now, seen = time.perf_counter(), state.num_input_tokens_seen
        with self.path.open("a") as file:
            print(json.dumps({"seconds": now - self.last, "tokens": seen - self.seen}), file=file)
        self.last, self.seen = now, seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--precision", choices=["float32", "autocast", "bfloat16"], required=True)
    args = parser.parse_args()
    workload = workloads.WORKLOADS[args.workload]
    args.output.mkdir(parents=True)
    config = GRPOConfig(
        output_dir=str(args.output),
        use_cpu=True,
        bf16=args.precision == "autocast",
        model_init_kwargs={"dtype": "bfloat16" if args.precision == "bfloat16" else "float32"},
        gradient_checkpointing=False,
        beta=0.0,
        temperature=1.0,
        learning_rate=workloads.LEARNING_RATE,
        num_generations=workloads.GROUP_SIZE,
        max_completion_length=workload.max_tokens,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=workload.groups * workloads.GROUP_SIZE // args.micro_batch,
        max_steps=args.steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

    def reward(completions, **columns):
        return [workloads.score(messages[0]["content"], {}) for messages in completions]

    GRPOTrainer(
        model=workloads.MODEL,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(list(map(json.loads, args.rows.read_text().splitlines()))),
        callbacks=[Stopwatch(args.output / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main()
