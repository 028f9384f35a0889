"""When this process last saw a model compute, which tells long work from a stall."""

import time

_last = float("-inf")


def beat() -> None:
    global _last
    _last = time.monotonic()


def recent() -> bool:
    return time.monotonic() - _last < 1
