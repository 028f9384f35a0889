"""How a process that computes on the CPU gets its memory from glibc."""

import ctypes
import os
import platform
import sys
from pathlib import Path

_TUNED = "MILLRACE_HEAP_TUNED"
_TUNABLES = {
    # One heap of huge pages, which keeps what is freed.
    "arena_max": 1,
    "hugetlb": 1,
    "mmap_max": 0,
    "trim_threshold": 2**62,
    # Cached scraps of aligned blocks would keep the gaps between tensors from merging.
    "mxfast": 0,
    "tcache_count": 0,
}
# oneDNN keeps a kernel for each shape. Shapes seldom come back, and 1,024 of them take 0.2 GB.
_KERNEL_CACHES = dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "48")


def keep_freed_memory(device: str | None) -> None:
    """Otherwise each large tensor is mapped anew, and page faults take a third of a step.

    glibc reads these settings only at the start, so this starts the process again: call it first.
    """
    on_cpu = device == "cpu" if device else not Path("/dev/nvidiactl").exists()
    if on_cpu and _has_glibc() and _TUNED not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], tuned_environment())


def tuned_environment() -> dict[str, str]:
    """This process's, with settings of the user's own taking precedence."""
    ours = [f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items()]
    tunables = ":".join([*ours, *filter(None, [os.environ.get("GLIBC_TUNABLES")])])
    return {**_KERNEL_CACHES, **os.environ, "GLIBC_TUNABLES": tunables, _TUNED: "1"}


def return_freed_memory() -> None:
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
