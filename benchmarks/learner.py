"""The learner's speed and peak memory on random samples that share no prefix.

It builds a model of Qwen3-0.6B's shape from a configuration, and needs only torch and transformers.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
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


def batch(tokens: int, length: int, vocabulary: int) -> list[Lesson]:
    """Half of each sample is its own prompt. Its advantage needs no siblings."""
    random, samples = np.random.default_rng(0), []
    for index in range(tokens // length):
        ids = random.integers(0, vocabulary, length, dtype=np.int32)
        trace = Trace.of(ids[: length // 2], ids[length // 2 :])
        zeros = np.zeros(trace.chosen.sum(), np.float32)
        teacher = {"teacher_logprobs": zeros - index}
        samples.append(Sample((trace,), zeros - 12, zeros.astype(np.int32), "stop", "", **teacher))
    return [Lesson(Group(Ticket(0), "", tuple(samples)), Algorithm(estimator="opd"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--pack", type=int, default=16384, help="tokens in the step's one pack")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sample")
    parser.add_argument(
        "--steps", type=int, default=6, help="the first is left out if there are more"
    )
    parser.add_argument("--activation-gb", type=float, help="above it, layers are recomputed")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("skipped: there is no GPU")
        return
    keep_freed_memory(args.device)
    device, cuda = pick_device(args.device), args.device == "cuda"
    room = torch.cuda.get_device_properties(device).total_memory * 0.6 if cuda else 2**31
    lessons = batch(args.pack, args.length, args.vocabulary)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": args.layers, "vocab_size": args.vocabulary}
        config = AutoConfig.for_model("qwen3", **SHAPE | sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        settings = TrainerSettings(
            ModelSpec(folder),
            [lessons[0].algorithm],
            pack_tokens=args.pack,
            activation_bytes=room if args.activation_gb is None else args.activation_gb * 2**30,
            compile=args.compile,
        )
        trainer, times = Trainer(settings, device), []
        for _ in range(args.steps):
            began = time.perf_counter()
            tokens = trainer.train(lessons, 1e-6).total("packed_tokens")
            if cuda:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = {
        "tokens_per_second": round(tokens / np.mean(times[1:] or times)),
        "peak_gb": round((torch.cuda.max_memory_allocated() if cuda else host) / 1e9, 2),
        "attention": trainer.policy.attention.__name__,
    }
    print(json.dumps(vars(args) | result))


if __name__ == "__main__":
    main()
