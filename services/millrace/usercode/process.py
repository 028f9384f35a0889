"""The worker's end of one child process."""

import asyncio
import json
import socket
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import psutil

MAX_REPLY_BYTES = 32 * 2**20
_GRACE_SECONDS = 2


class Failed(Exception):
    """The call raised, or its process ended. It is `passing` if a server was busy or away."""

    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing


class Overdue(Exception):
    """The call overran its deadline, and was stopped."""


class Process:
    """`changed` is called whenever `ready` or `alive` may have."""

    def __init__(
        self, python: str, env: Mapping[str, str], output: int, changed: Callable[[], None]
    ) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            flags = ["-u", "-B", "-P", "-X", "utf8", "-m", "millrace.usercode.child"]
            self._process = psutil.Popen(
                [python, *flags, str(theirs.fileno())],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
        self.ready, self.alive, self.held = False, True, False
        self._changed, self._numbers = changed, count(1)
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._writer: asyncio.StreamWriter | None = None

    async def prepare(self, setup: Mapping[str, Any], seconds: float) -> Any:
        """Imports the function, and returns what its adapter says about it."""
        reader, self._writer = await asyncio.open_connection(
            sock=self._socket, limit=MAX_REPLY_BYTES
        )
        self._listener = asyncio.create_task(self._listen(reader))
        return await self._ask(0, setup, seconds)

    async def call(self, arguments: Mapping[str, Any], seconds: float) -> Any:
        self.ready, number = False, next(self._numbers)
        return await self._ask(number, [number, seconds, arguments], seconds)

    @property
    def computing(self) -> bool:
        """Or waiting for a process of its own, such as a sandbox."""
        with suppress(psutil.Error, OSError):
            pid, running = self._process.pid, self._process.status() == psutil.STATUS_RUNNING
            return running or bool(Path(f"/proc/{pid}/task/{pid}/children").read_bytes())
        return False

    @property
    def memory(self) -> int:
        """The bytes that one more like it would take."""
        with suppress(psutil.Error):
            usage = self._process.memory_info()
            return int(usage.rss - getattr(usage, "shared", 0))
        return 0

    def stop(self, cause: str = "was stopped along with another call") -> None:
        """Ends the process and whatever it started."""
        if self.alive:
            self.alive = self.ready = False
            with suppress(psutil.Error):
                for member in [*self._process.children(recursive=True), self._process]:
                    with suppress(psutil.Error):
                        member.kill()
            cause = cause.format(status=self._process.wait())
            (self._writer or self._socket).close()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_result({"error": cause})
            self._changed()

    async def _ask(self, number: int, request: object, seconds: float) -> Any:
        if not (self.alive and self._writer):
            raise Failed("its process has ended")
        self._replies[number] = future = asyncio.get_running_loop().create_future()
        self._writer.write(json.dumps(request).encode() + b"\n")
        try:
            await asyncio.wait([future], timeout=seconds)
            # A live event loop ends its own call. This also covers a worker that was frozen.
            if not future.done():
                await asyncio.wait([future], timeout=_GRACE_SECONDS if self.ready else 0.05)
        finally:
            del self._replies[number]
        if not future.done():
            self.stop()
        if not future.done() or (reply := future.result()).get("overdue"):
            raise Overdue(f"did not answer within {seconds:g} s, and was stopped")
        if "error" in reply:
            raise Failed(reply["error"], reply.get("passing", False))
        return reply["result"]

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while line := await reader.readline():
                message = json.loads(line)
                if (reply := self._replies.get(message.get("number"))) and not reply.done():
                    reply.set_result(message)
                if message.get("ready"):
                    self.ready = self.alive
                    self._changed()
        except ValueError:
            self.stop(f"returned over {MAX_REPLY_BYTES // 2**20} MiB")
        except OSError:
            pass
        self.stop("ended its process with status {status}")
