"""When this process last ran a layer of a model, which tells long work from a stall."""

import time

_last = float("-inf")


def beat() -> None:
    global _last
    _last = time.monotonic()


def recent() -> bool:
    return time.monotonic() - _last < 1
