"""The learner's speed and peak memory on random samples, which by default share no prefix.

It builds a model of Qwen3-0.6B's shape from a configuration, and needs only torch and transformers.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "services"))

from millrace.heap import keep_freed_memory
from millrace.learner.lessons import Lesson
from millrace.learner.trainer import Trainer, TrainerSettings
from millrace.models.device import pick_device
from millrace.objectives.settings import Algorithm
from millrace.sizing import Shape
from millrace.vocabulary import Group, ModelSpec, Sample, Ticket, Trace

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


def batch(tokens: int, length: int, vocabulary: int, prompt: int, group: int = 1) -> list[Lesson]:
    """Each `group` samples have one prompt. Their advantage needs no siblings."""
    draw, samples = partial(np.random.default_rng(0).integers, vocabulary, dtype=np.int32), []
    for index in range(tokens // length):
        if index % group == 0:
            start = draw(size=prompt)
        zeros = np.zeros(length - prompt, np.float32)
        trace = Trace.of(start, draw(size=length - prompt))
        teacher = {"teacher_logprobs": zeros - index}
        samples.append(Sample((trace,), zeros - 12, zeros.astype(np.int32), "stop", "", **teacher))
    return [Lesson(Group(Ticket(0), "", tuple(samples)), Algorithm(estimator="opd"))]


def flops_a_token(shape: Shape, length: int, prompt: int) -> float:
    """Forward and backward. Attention is causal, and only sampled tokens need logits."""
    layers = shape.layers * (shape.layer_parameters + shape.query_width * length)
    return 6 * (layers + shape.vocabulary * shape.hidden * (1 - prompt / length))


def seconds(work: Callable[[], object], times: int = 1) -> float:
    """The median."""

    def once() -> float:
        began = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times))


def matrix_rate(dtype: torch.dtype, device: torch.device) -> float:
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device).to(dtype)
    return 2 * size**3 / seconds(lambda: matrix @ matrix.T, 7)


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--pack", type=int, default=16384, help="tokens in a pack")
    parser.add_argument("--tokens", type=int, help="in a step's samples; by default one pack")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sample")
    parser.add_argument("--prompt", type=int, help="of those, in its prompt; by default half")
    parser.add_argument("--group", type=int, default=1, help="samples that share a prompt")
    parser.add_argument("--steps", type=int, default=5, help="that are timed, after the first")
    parser.add_argument("--activation-gb", type=float, help="above it, layers are recomputed")
    parser.add_argument("--compile", action="store_true")
    return parser


def load(args: argparse.Namespace) -> Trainer:
    device = pick_device(args.device)
    room = torch.cuda.mem_get_info(device)[1] * 0.6 if device.type == "cuda" else 2**31
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": args.layers, "vocab_size": args.vocabulary}
        with device:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **SHAPE | sizes))
        model.save_pretrained(folder)
        del model
        settings = TrainerSettings(
            ModelSpec(folder),
            [Algorithm(estimator="opd")],
            pack_tokens=args.pack,
            activation_bytes=room if args.activation_gb is None else args.activation_gb * 2**30,
            compile=args.compile,
        )
        return Trainer(settings, device)


def measure(trainer: Trainer, args: argparse.Namespace) -> dict[str, object]:
    policy = trainer.policy
    tokens = args.tokens or args.pack
    prompt = args.prompt or args.length // 2
    lessons = batch(tokens, args.length, args.vocabulary, prompt, args.group)
    step = partial(trainer.train, lessons, 1e-6)
    first = seconds(step)
    rate = tokens / (seconds(step, args.steps) if args.steps else first)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    flops = rate * flops_a_token(policy.shape, args.length, prompt)
    return {
        "first_step_seconds": round(first, 1),
        "tokens_per_second": round(rate),
        "peak_gb": round((torch.cuda.max_memory_allocated() or host) / 1e9, 2),
        "tflops": round(flops / 1e12, 3),
        "share_of_matrix_rate": round(flops / matrix_rate(policy.dtype, policy.device), 3),
        "attention": policy.attention.__name__,
    }


if __name__ == "__main__":
    args = options().parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("skipped: there is no GPU")
    else:
        keep_freed_memory(args.device)
        print(json.dumps(vars(args) | measure(load(args), args)))
