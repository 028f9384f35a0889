"""Which device a service computes on, and in what precision."""

import os
import socket

import torch

from millrace.vocabulary import ModelSpec


def pick_device(name: str | None) -> torch.device:
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def identify(device: torch.device) -> str:
    """A name that is equal for processes that would compete for the same hardware."""
    if device.type == "cuda":
        return f"cuda:{torch.cuda.get_device_properties(device).uuid}"
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    return f"{device.type}:{socket.gethostname()}:{cores[0]}-{cores[-1]}"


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
