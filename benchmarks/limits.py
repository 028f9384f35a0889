"""How near the learner and the decoder come to this processor's limits.

Each limit is measured between the timed passes, since a shared machine's speed changes.
"""

import statistics
from functools import partial

import numpy as np
import torch

import runs
import workloads
from learner import batch, flops_a_token, matrix_rate, seconds
from millrace.engines.protocol import Request
from millrace.engines.torch.engine import TorchEngine
from millrace.heap import keep_freed_memory
from millrace.learner.trainer import Trainer, TrainerSettings
from millrace.vocabulary import EngineSpec, ModelSpec

SPEC, CPU = ModelSpec(workloads.MODEL), torch.device("cpu")


def learner() -> dict:
    """Whole steps on samples of 256 tokens. Work that is done again is not counted."""
    lessons = batch(tokens=2048, length=256, vocabulary=40_000, prompt=128)
    trainer = Trainer(TrainerSettings(SPEC, [lessons[0].algorithm]), CPU)
    shape, step = trainer.policy.shape, partial(trainer.train, lessons, workloads.LEARNING_RATE)
    work = step().total("packed_tokens") * flops_a_token(shape, length=256, prompt=128)
    pairs = [(work / seconds(step), matrix_rate(trainer.policy.dtype, CPU)) for _ in range(4)]
    with torch.profiler.profile() as profile:
        step()
    spent = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    most = sorted(spent, key=spent.get, reverse=True)[:8]
    return {
        "gflops": statistics.median(rate for rate, _ in pairs) / 1e9,
        "share_of_matrix_rate": statistics.median(rate / limit for rate, limit in pairs),
        "profile": {name: round(spent[name] / sum(spent.values()), 3) for name in most},
    }


def decoder() -> dict:
    """A token for each of a few batch sizes, after prompts of 100."""
    engine, memory, found = TorchEngine(EngineSpec(SPEC), CPU), torch.ones(2**27), {}
    engine._version, policy = 0, engine._policy
    for samples in (1, 8, 64):
        prompts = np.random.default_rng(0).integers(0, 40_000, (-(-samples // 8), 100), np.int32)
        seeds = range(min(samples, 8))
        engine.generate([Request(each, seeds, 32, 1.0, frozenset()) for each in prompts])
        token, weights = seconds(partial(engine._step, False), 32), policy.shape.parameters
        read = weights * policy.dtype.itemsize / memory.nbytes * seconds(memory.sum, 3)
        found[samples] = {
            "ms_a_token": 1000 * token,
            "share_of_bandwidth": read / token,
            "share_of_matrix_rate": 2 * weights * samples / matrix_rate(policy.dtype, CPU) / token,
        }
    return found


if __name__ == "__main__":
    keep_freed_memory("cpu")
    runs.run_rows({"limits-learner": learner, "limits-decoder": decoder})
