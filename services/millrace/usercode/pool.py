"""Child processes for a job's functions: as many as calls that wait need, and memory allows."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from millrace.errors import Refusal
from millrace.usercode.process import Failed, Overdue, Process

log = logging.getLogger(__name__)

_IMPORT_SECONDS = 300
_PATIENCE_SECONDS = 0.1  # how long a call waits before it gets a new process
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# All that user code sees of the worker's environment.
PASSED_ON = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "HF_HOME"),
    *("MILLRACE_SANDBOX_URL", "MILLRACE_SANDBOX_SECRET_FILE", "MILLRACE_TLS_CA_FILE"),
)


def scrubbed_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in PASSED_ON if name in os.environ}


@dataclass(frozen=True)
class Runtime:
    """What a job's code runs with."""

    files: Mapping[str, Path] = field(default_factory=dict)  # by the names that the job uses
    python: str = sys.executable
    secrets: Mapping[str, str] = field(default_factory=dict)
    memory: int = 2**32  # above this, no function gets a further process


@dataclass(eq=False)
class Function:
    """One function and its processes. `about` is what its adapter reported."""

    setup: dict[str, Any]
    about: Any = None
    processes: list[Process] = field(default_factory=list)
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    waiting: int = 0
    starting: int = 0
    moved: float = 0.0  # when a call last began
    broken: str | None = None  # why the last process did not start


class Pool:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._functions = runtime, list[Function]()
        self._starts: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        reading, self._output = os.pipe()
        threading.Thread(target=self._relay, args=(reading,), daemon=True).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        for start in self._starts:
            start.cancel()
        for process in self._processes:
            process.stop()
        os.close(self._output)
        await asyncio.sleep(0)  # for the sockets to close

    async def load(self, adapter: type, reference: str, options: Mapping[str, Any]) -> Function:
        """Refuses a function that does not import, or that the adapter cannot call."""
        file = self._runtime.files.get(reference.rpartition(":")[0])
        setup = {"reference": reference, "file": file and str(file), "options": options}
        function = Function(setup | {"adapter": f"{adapter.__module__}:{adapter.__name__}"})
        self._functions.append(function)
        await self._start(function)
        if function.broken:
            raise Refusal(function.broken)
        return function

    async def call(self, function: Function, arguments: Mapping[str, Any], seconds: float) -> Any:
        """Raises Failed or Overdue. The deadline starts once a process has taken the call."""
        return await (await self._acquire(function)).call(arguments, seconds)

    @asynccontextmanager
    async def holding(self, function: Function) -> AsyncIterator[Process]:
        """One process for a series of calls, which may leave state in it."""
        (process := await self._acquire(function)).held = True
        try:
            yield process
        finally:
            process.held = False
            if not process.ready:  # it was left in mid-call
                process.stop()
            function.changed.set()

    def hide_secrets(self, text: str) -> str:
        for name, value in self._runtime.secrets.items():
            text = text.replace(value, f"[{name}]")
        return text

    @property
    def _processes(self) -> list[Process]:
        return [process for each in self._functions for process in each.processes if process.alive]

    async def _acquire(self, function: Function) -> Process:
        asked = time.monotonic()
        function.waiting += 1
        try:
            async with function.queue:
                while not (free := [p for p in function.processes if p.ready and not p.held]):
                    function.processes = [p for p in function.processes if p.alive]
                    if function.broken and not function.processes:
                        fault, function.broken = function.broken, None
                        raise Failed(fault)
                    if self._needs_another(function, asked):
                        self._starts.add(start := asyncio.create_task(self._start(function)))
                        start.add_done_callback(self._starts.discard)
                    function.changed.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(0.02):
                            await function.changed.wait()
                function.moved = time.monotonic()
                return free[0]
        finally:
            function.waiting -= 1

    def _needs_another(self, function: Function, asked: float) -> bool:
        """Processes that wait for something are cheap; those that compute want a core each."""
        now, processes = time.monotonic(), self._processes
        if not function.processes:
            return True
        if function.starting >= function.waiting or now - asked < _PATIENCE_SECONDS:
            return False
        size = max(process.memory for process in function.processes)
        if sum(process.memory for process in processes) + size * (1 + function.starting) > (
            self._runtime.memory
        ):
            return False
        stuck = now - function.moved > 1 and not function.starting
        computing = sum(process.computing for process in processes)
        return max(computing, function.starting) < _CORES * (4 if stuck else 1)

    async def _start(self, function: Function) -> None:
        runtime, reference = self._runtime, function.setup["reference"]
        env = scrubbed_environment() | {"OMP_NUM_THREADS": "1", **runtime.secrets}
        env["PATH"] = os.pathsep.join([str(Path(runtime.python).parent), env.get("PATH", "")])
        process = Process(runtime.python, env, self._output, function.changed.set)
        function.processes.append(process)
        function.starting += 1
        try:
            function.about = await process.prepare(function.setup, _IMPORT_SECONDS)
            function.broken = None
        except (Failed, Overdue) as error:
            process.stop()
            named = str(error) if reference.rpartition(":")[0] in str(error) else None
            function.broken = self.hide_secrets(named or f"{reference} {error}, on import")
        finally:
            function.starting -= 1

    def _relay(self, descriptor: int) -> None:
        with open(descriptor, errors="replace", encoding="utf-8") as output:
            while line := output.readline(65536):
                log.info("user code printed: %s", self.hide_secrets(line.rstrip()))
