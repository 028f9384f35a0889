"""Trains one workload with TRL, in TRL's own environment.

Writes OUTPUT/metrics.jsonl, and with --evaluate-every OUTPUT/evals.jsonl, as Millrace does.
"""

import argparse
import json
import runpy
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer
from trl.experimental.sdpo import SDPOConfig, SDPOTrainer

import workloads

RECIPES = Path(__file__).resolve().parents[1] / "recipes"
QUICKSTART_SYSTEM, QUICKSTART_RATE = {"role": "system", "content": "Answer briefly."}, 3e-5
# In float32 and in bfloat16. The first three are the fastest in a search: docs/performance.md.
MICRO_BATCH = {
    "short": (32, 16),
    "reasoning": (8, 2),
    "document": (4, 1),
    "story": (8, 2),
    "pairs": (24, 16),
    "turns": (8, 4),
}


class Recorder(TrainerCallback):
    def __init__(self, output, every, evaluate):
        self.output, self.every, self.evaluate = output, every, evaluate
        self.last, self.seen = time.perf_counter(), 0

    def on_step_end(self, args, state, control, **kwargs):
        now, seen = time.perf_counter(), state.num_input_tokens_seen
        self.append("metrics", seconds=now - self.last, tokens=seen - self.seen)
        self.last, self.seen = now, seen
        if self.every and state.global_step % self.every == 0:
            self.append("evals", step=state.global_step, reward=self.evaluate())

    def append(self, name, **line):
        with (self.output / f"{name}.jsonl").open("a") as file:
            print(json.dumps(line), file=file)


def read_rows(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [row | {"prompt": as_chat(row["prompt"])} for row in rows]


def as_chat(prompt):
    if isinstance(prompt, str):
        return [QUICKSTART_SYSTEM, {"role": "user", "content": prompt}]
    return prompt


def render(trainer, chat):
    return trainer.processing_class.apply_chat_template(chat, add_generation_prompt=True).input_ids


def generate(trainer, prompts, limit):
    tokenizer = trainer.processing_class
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    sampling = {"do_sample": True, "top_k": 0, "use_cache": True, "max_new_tokens": limit}
    found = trainer.model.generate(**batch, **sampling)[:, batch.input_ids.shape[1] :].tolist()
    return [
        ids[: [*ids, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1] for ids in found
    ]


def play(limit, prompts, trainer):
    """The model cannot call tools, so the turns go through `rollout_func`, as TRL's loop would."""
    tokenizer, starts = trainer.processing_class, [render(trainer, chat) for chat in prompts]
    episodes = [(workloads.Reader(), [], []) for _ in prompts]
    for turn in range(workloads.TURNS):
        contexts = [start + ids for start, (_, ids, _) in zip(starts, episodes, strict=True)]
        for (reader, ids, mask), new in zip(
            episodes, generate(trainer, contexts, limit), strict=True
        ):
            reader.turn = turn
            reply = reader.step(tokenizer.decode(new, skip_special_tokens=True))[0]
            between = f"\n<|im_start|>user\n{reply}<|im_end|>\n<|im_start|>assistant\n"
            seen = tokenizer.encode(between) * (turn + 1 < workloads.TURNS)
            ids += new + seen
            mask += [1] * len(new) + [0] * len(seen)
    _, ids, masks = map(list, zip(*episodes, strict=True))
    return {"prompt_ids": starts, "completion_ids": ids, "logprobs": None, "env_mask": masks}


def build(args, workload, score):
    rows, samples = read_rows(args.rows), workload.groups * workload.group_size
    # Plain bfloat16 is fastest, but rounds updates away; to learn, it gets float32 master weights.
    narrow, learning = torch.cpu._is_avx512_bf16_supported(), bool(args.evaluate_every)
    loading = {"dtype": "bfloat16" if narrow and not learning else "float32"}
    micro_batch = args.micro_batch or MICRO_BATCH[args.workload][narrow]
    settings = {
        "output_dir": str(args.output),
        "seed": args.seed,
        "use_cpu": True,
        "bf16": narrow and learning,
        "model_init_kwargs": loading,
        "gradient_checkpointing": False,
        "learning_rate": QUICKSTART_RATE if learning else workloads.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_completion_length": workload.max_tokens,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": samples // micro_batch,
        "max_steps": args.steps,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if args.feature == "teacher":
        config = DistillationConfig(**settings, teacher_model_init_kwargs=loading)
        return DistillationTrainer(
            workloads.MODEL, workloads.TEACHER, config, Dataset.from_list(rows)
        )

    def reward(completions, answer=None, **_):
        pairs = zip(completions, answer or completions, strict=True)
        return [score(messages[0]["content"], {"answer": each}) for messages, each in pairs]

    settings["num_generations"], kind, options = workload.group_size, GRPOTrainer, {}
    if args.feature == "sdpo":
        kind = SDPOTrainer
        config = SDPOConfig(
            **settings,
            success_reward_threshold=workloads.SUCCESS,
            distillation_mode="topk_logits",
            distillation_topk=100,
            distillation_add_tail=True,
            distillation_alpha=0.5,
        )
    else:
        config = GRPOConfig(**settings, beta=workloads.KL_COEF * (args.feature == "kl"))
    if args.feature == "lora":
        options["peft_config"] = LoraConfig(r=workloads.LORA_RANK, target_modules="all-linear")
    if args.feature == "turns":
        options["rollout_func"] = partial(play, workload.max_tokens)
    return kind(workloads.MODEL, reward, config, Dataset.from_list(rows), **options)


def held_out_reward(trainer, limit, score):
    rows = read_rows(RECIPES / "data/larger-test.jsonl")
    found = generate(trainer, [render(trainer, row["prompt"]) for row in rows], limit)
    texts = trainer.processing_class.batch_decode(found, skip_special_tokens=True)
    return statistics.fmean(map(score, texts, rows, strict=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--feature", choices=["lora", "kl", "teacher", "sdpo", "turns"])
    parser.add_argument("--evaluate-every", type=int, help="and learn the quickstart's task")
    args = parser.parse_args()
    args.output.mkdir(parents=True)
    workload, score = workloads.WORKLOADS[args.workload], workloads.score
    if args.evaluate_every:
        score = runpy.run_path(RECIPES / "rewards.py")["first_number"]
    trainer = build(args, workload, score)
    evaluate = partial(held_out_reward, trainer, workload.max_tokens, score)
    trainer.add_callback(Recorder(args.output, args.evaluate_every, evaluate))
    trainer.train()


if __name__ == "__main__":
    main()
