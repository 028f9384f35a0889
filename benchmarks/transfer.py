"""What a snapshot and a delta of the real model cost, between two processes on loopback."""

import mmap
import multiprocessing
import os
import queue
import statistics
import time
from multiprocessing.connection import Connection

import numpy as np
import torch

import runs
import workloads
from millrace.engines.torch.engine import TorchEngine
from millrace.heap import keep_freed_memory
from millrace.launch.secrets import stored
from millrace.learner.optimizer import dither
from millrace.models.export import starting_version
from millrace.models.ranks import ALONE
from millrace.settings import Settings
from millrace.vocabulary import EngineSpec, ModelSpec
from millrace.weights.publisher import Publisher
from millrace.weights.subscriber import Subscriber

SPEC, SNAPSHOTS, DELTAS = ModelSpec(workloads.MODEL), 5, 5


def worker(address: str, pipe: Connection) -> None:
    """Reports when each version is whole, and for how long loading it would pause generation."""
    engine, offers = TorchEngine(EngineSpec(SPEC), torch.device("cpu")), queue.Queue()
    for versions in [1] * (SNAPSHOTS - 1) + [1 + DELTAS]:
        began = time.monotonic()
        with Subscriber(address, "bench", Settings(), offers.put):
            for _ in range(versions):
                borrow, whole = offers.get(), time.monotonic()
                engine.apply(borrow)
                engine._update()
                pipe.send((began, whole, time.monotonic() - whole))


def transfer() -> dict:
    stored(secret := runs.work_folder("transfer") / "secret")
    os.environ["MILLRACE_WORKER_SECRET_FILE"] = str(secret)
    version, (ours, theirs) = starting_version(SPEC), multiprocessing.Pipe()
    master = {n: t.float() for n, t in version.items()}
    for number, tensor in enumerate(master.values()):
        dither(tensor, tensor.shape, ALONE, number)
    size = sum(t.nbytes for t in version.values())
    with Publisher("bench", Settings()) as publisher:
        publisher.publish(0, version)
        spawn = multiprocessing.get_context("spawn")
        (child := spawn.Process(target=worker, args=(publisher.address, theirs))).start()
        snapshots = [ours.recv() for _ in range(SNAPSHOTS)]
        rates = [size / (whole - began) / 1e9 for began, whole, _ in snapshots]
        began = time.monotonic()
        np.frombuffer(mmap.mmap(-1, size), np.uint8).fill(1)
        limit = size / (time.monotonic() - began) / 1e9  # a snapshot is written to such memory
        found, deltas = {"snapshot_gb_per_second": rates, "fresh_memory_gb_per_second": limit}, []
        for number in range(1, 1 + DELTAS):
            for tensor in master.values():  # Adam's first steps move every weight by the rate
                tensor.add_(torch.randn(tensor.shape).sign_(), alpha=workloads.LEARNING_RATE)
            version, began = {n: t.bfloat16() for n, t in master.items()}, time.monotonic()
            delta, published = publisher.publish(number, version), time.monotonic()
            _, whole, pause = ours.recv()
            deltas.append((size / delta, published - began, whole - published, pause))
        child.join()
    names = ("times_smaller", "find_seconds", "send_and_patch_seconds", "pause_seconds")
    return found | dict(zip(names, map(statistics.median, zip(*deltas, strict=True)), strict=True))


if __name__ == "__main__":
    keep_freed_memory("cpu")
    runs.run_rows({"transfer": transfer})
