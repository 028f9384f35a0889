"""Steps that tests make on one rank and, by running this file under torchrun, on two."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from millrace.models.device import pick_device
from millrace.models.ranks import Ranks
from millrace.objectives.settings import Algorithm, Kl
from millrace.vocabulary import Lora
from tests import tiny
from tests.learner.lessons import RATE, gradients_of, lessons_for, trainer_for

PAPER = {"policy_weight": 0, "divergence": "topk", "top_k": 5, "alpha": 0.5, "teacher": "ema"}
CASES = {
    "grpo": ("llama", Algorithm(), {}),
    "reinforce_pp": (
        "qwen3",
        Algorithm(estimator="reinforce_pp", kl_coef=0.1, anchor="proximal"),
        {"minibatches": 2, "activation_bytes": 0},
    ),
    "sdpo": ("gemma2", Algorithm(form="hybrid"), {}),
    "sdpo-paper": ("llama", Algorithm(form="paper", ema_rate=0.3, **PAPER), {}),
    "lora": ("qwen2", Algorithm(kl=Kl(coef=0.1)), {"lora": Lora(rank=3, alpha=6)}),
    "experts": ("qwen3_moe", Algorithm(), {"freeze_router": True}),
    "unpacked": ("lfm2", Algorithm(), {}),
}


def prepare(folder):
    for kind in {kind for kind, _, _ in CASES.values()}:
        tiny.make_model(folder / kind, kind)


def run(name, folder, ranks, device, resume=None):
    """Uneven shares; a checkpoint; a step that leaves a rank nothing; uneven shares again."""
    kind, algorithm, options = CASES[name]
    trainer = trainer_for(
        folder / kind, [algorithm], device=device, ranks=ranks, pack_tokens=30, **options
    )
    batches = [lessons_for(folder / kind, [algorithm], seed) for seed in range(3)]
    lone = batches[1][2]
    group = replace(lone.group, samples=lone.group.samples[1:2])
    batches[1] = [replace(lone, group=group, contexts=lone.contexts[1:2])]
    if resume:
        trainer.load(folder / f"{name}-{resume}")
    else:
        trainer.train(batches[0], RATE)
        (saved := folder / f"{name}-{ranks.size}").mkdir(exist_ok=True)
        trainer.save(saved).result()
    trainer.sleep()
    trainer.wake()
    gradients, means = zip(*(gradients_of(trainer, batch) for batch in batches[1:]), strict=True)
    held = [p for model in trainer.companions.models for p in model.layers[0].parameters()]
    return {
        "gradients": torch.cat(gradients),
        "weights": trainer.gather(),
        "means": [
            {key: each[key] for key in ("loss", "grad_norm", "sampler_gap")} for each in means
        ],
        "share": sum(ranks.local(p).numel() for p in held) / sum(p.numel() for p in held),
    }


def launch(folder, device):
    """The command that writes FOLDER/results.pt."""
    port = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *port]
    return [*torchrun, "-m", "tests.learner.sharded", folder, device]


def assert_same(found, expected):
    for key in ("gradients", "weights", "means"):
        torch.testing.assert_close(found[key], expected[key], atol=2e-5, rtol=1e-4)


if __name__ == "__main__":
    rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
    device = pick_device(sys.argv[2], rank % max(1, torch.cuda.device_count()))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if torch.cuda.device_count() == 1:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = Ranks.join(device, "env://", rank, 2)
    results = {
        (n, resume): run(n, folder, ranks, device, resume) for n in CASES for resume in (0, 1)
    }
    if rank == 0:
        torch.save(results, folder / "results.pt")
    torch.distributed.destroy_process_group()
