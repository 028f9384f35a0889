"""Reading what a user's function returns, whether it is plain or `async`."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any


def then(result: Any, read: Callable[[Any], Any]) -> Any:
    """`read(result)`, or an awaitable of that if the result is one."""

    async def later(pending: Awaitable[Any]) -> Any:
        return read(await pending)

    return later(result) if inspect.isawaitable(result) else read(result)
