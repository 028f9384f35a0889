"""Which device a service computes on, and in what precision."""

import gc
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from millrace.heap import return_freed_memory
from millrace.vocabulary import ModelSpec

_LINGER_SECONDS = 10


def pick_device(name: str | None, index: int = 0) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    return torch.device("cuda", index) if device.type == "cuda" and device.index is None else device


def identify(device: torch.device) -> list[tuple[str, int]]:
    """The name and memory of the device, then of the GPUs after it. It takes no memory itself.

    A name is equal for processes that would compete for the same hardware.
    """
    if device.type == "cuda":
        gpus = map(torch.cuda.get_device_properties, range(device.index, torch.cuda.device_count()))
        return [(f"cuda:{gpu.uuid}", gpu.total_memory) for gpu in gpus]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return [(f"{device.type}:{socket.gethostname()}:{cores[0]}-{cores[-1]}", memory)]


def limit_memory(device: torch.device, share: float) -> None:
    """Without it, torch's cache of freed blocks would grow into the others' share of a GPU."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device)


@contextmanager
def sharing_cores() -> Iterator[None]:
    """For loading, which all services do at once. A thread spins while it waits for another that
    has no core, so with too many of them each small operation would take a whole time slice.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // 3))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def release_memory() -> None:
    """Gives back what this process has freed. The host's waits a while, for a job that follows."""
    gc.collect()
    torch.cuda.empty_cache()
    (later := threading.Timer(_LINGER_SECONDS, return_freed_memory)).daemon = True
    later.start()


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def compute_dtype(spec: ModelSpec, device: torch.device) -> torch.dtype:
    """bfloat16 only where the hardware has it: emulated, it is many times slower than float32."""
    if spec.compute_dtype != "auto":
        return dtype_named(spec.compute_dtype)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return dtype_named(spec.weights_dtype) if native else torch.float32


def dtype_named(name: str) -> torch.dtype:
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[name]
