"""Errors whose message is written for the user, and is shown without a traceback."""

from collections.abc import Iterable, Mapping
from typing import Any


class Refusal(Exception):
    """The job or command cannot run as written."""


class Failure(Exception):
    """A job that was accepted cannot go on."""


class EngineLost(BaseException):
    """An engine's own process has died. Nothing handles it: the worker ends and is restarted."""


def describe(error: BaseException) -> str:
    """The text to show for an error of ours or of a library."""
    if isinstance(error, Refusal | Failure):
        return str(error)
    return f"{type(error).__name__}: {error}"


def located(faults: Iterable[Mapping[str, Any]]) -> list[str]:
    """Each of pydantic's errors, as its place and its message."""
    return [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults]
