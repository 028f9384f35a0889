"""The process in which one of a job's functions runs. It speaks lines of JSON over a socket.

A plain function runs in the main thread and outside any event loop, so signals and `asyncio.run`
work in it. Calls of an `async` one overlap. The process says `ready` when it can take another.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import socket
import sys
from collections.abc import Awaitable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from millrace.errors import Refusal
from millrace.usercode.loading import load_function, their_traceback

_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504, 529)
_PASSING_ERRORS = {"ConnectionError", "TransportError", "APIConnectionError", "ClientOSError"}


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    loop, requests = asyncio.new_event_loop(), channel.makefile("rb")

    def send(**message: Any) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    async def finish(number: int, work: Awaitable[Any], seconds: float) -> None:
        loop.call_soon(lambda: send(ready=True))
        try:
            async with asyncio.timeout(seconds) as deadline:
                send(number=number, result=await work)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            send(number=number, **({"overdue": True} if deadline.expired() else _fault(error)))

    try:
        handler = _prepare(**json.loads(requests.readline()))
    except Refusal as error:
        send(number=0, error=str(error))
        return
    send(number=0, result=handler.about, ready=True)
    tasks: set[asyncio.Task[None]] = set()
    loop.add_reader(channel, loop.stop)
    while True:
        asyncio.set_event_loop(loop)
        loop.run_forever()  # until a request can be read; the next is sent only after `ready`
        if not (line := requests.readline()):
            os._exit(0)
        number, seconds, arguments = json.loads(line)
        # Ends a stuck call even if the worker, which would otherwise do so, has died.
        faulthandler.dump_traceback_later(seconds + 10, exit=True)
        try:
            if inspect.isawaitable(result := handler(**arguments)):
                tasks.add(task := loop.create_task(finish(number, result, seconds)))
                task.add_done_callback(tasks.discard)
            else:
                send(number=number, result=result, ready=True)
        except (Exception, SystemExit) as error:
            send(number=number, ready=True, **_fault(error))
        faulthandler.cancel_dump_traceback_later()


def _prepare(adapter: str, reference: str, file: str | None, options: dict[str, Any]) -> Any:
    if file:
        os.chdir(Path(file).parent)
    function = load_function(reference, Path(file) if file else None)
    return resolve_name(adapter)(reference, function, options)


def _fault(error: BaseException) -> dict[str, Any]:
    """`passing` is for a server that is busy or away, as the usual HTTP clients report it."""
    response = getattr(error, "response", error)
    statuses = (getattr(response, name, None) for name in ("status_code", "status"))
    passing = any(status in _PASSING_STATUSES for status in statuses) or any(
        kind.__name__ in _PASSING_ERRORS for kind in type(error).__mro__
    )
    return {"error": their_traceback(error), "passing": passing}


if __name__ == "__main__":
    main()
