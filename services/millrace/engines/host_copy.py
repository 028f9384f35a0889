"""A version's tensors in one piece of host memory, which another process can map too."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from millrace.models.device import dtype_named


class Slot(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]


class HostCopy:
    """`path` names the memory on Linux, for as long as this object lives."""

    def __init__(self, layout: Sequence[Slot], path: str | None = None) -> None:
        """New memory, or that of the copy at `path`."""
        self.layout, self.path = layout, path
        sizes = [math.prod(slot.shape) * dtype_named(slot.dtype).itemsize for slot in layout]
        padded = [size + -size % 64 for size in sizes]
        descriptor = -1
        if sys.platform == "linux":
            self._file = open(path or _memory_file(), "r+b")  # noqa: SIM115
            descriptor = self._file.fileno()
            self._file.truncate(sum(padded))
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        memory, start = mmap.mmap(descriptor, sum(padded)), 0
        self.tensors: dict[str, Tensor] = {}
        for slot, size, room in zip(layout, sizes, padded, strict=True):
            flat = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)
            self.tensors[slot.name] = flat.view(dtype_named(slot.dtype)).view(tuple(slot.shape))
            start += room

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def _memory_file() -> int:
    """Through libc, since portable builds of Python have no `os.memfd_create`."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"weights", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
