"""Runs rewards in child processes, with a deadline, and never turns a failure into a score."""

import json
import logging
import os
import selectors
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, LifoQueue
from typing import IO, Any, Self, cast

import psutil

from millrace.errors import Refusal

log = logging.getLogger(__name__)

_IMPORT_SECONDS = 300
# All that user code sees of the worker's environment.
_PASSED_ON = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class Verdict:
    reward: float | None = None
    feedback: str | None = None
    extra: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None


class _Lost(Exception):
    """The child died or overran its deadline."""


class RewardPool:
    """Entering it imports the rewards once, and refuses any that does not import."""

    def __init__(
        self, references: Sequence[str], files: Mapping[str, Path], processes: int, timeout: float
    ) -> None:
        stored = {name: files.get(name.rpartition(":")[0]) for name in references}
        self._files = {name: path and str(path) for name, path in stored.items()}
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(processes, thread_name_prefix="reward")
        self._idle: LifoQueue[_Child] = LifoQueue()
        self._children: set[_Child] = set()
        self._guard = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        if self._files:
            self._idle.put(self._start())
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._guard:
            self._closed = True
            children = list(self._children)
        for child in children:
            child.kill()
        self._threads.shutdown()
        for child in list(self._children):
            self._discard(child)

    def score(self, reference: str, completion: str, row: str) -> Future[Verdict]:
        return self._threads.submit(self._score, reference, completion, row)

    def _score(self, reference: str, completion: str, row: str) -> Verdict:
        try:
            child = self._idle.get_nowait()
        except Empty:
            try:
                child = self._start()
            except Refusal as error:
                return Verdict(error=str(error))
        try:
            reply = child.ask([reference, completion, row], self._timeout)
        except _Lost as error:
            self._discard(child)
            return Verdict(error=f"{reference} {error}")
        self._idle.put(child)
        return Verdict(**reply)

    def _start(self) -> "_Child":
        with self._guard:
            if self._closed:
                raise Refusal("the attempt has ended")
            self._children.add(child := _Child())
        try:
            error = child.ask(self._files, _IMPORT_SECONDS).get("error")
        except _Lost as lost:
            error = f"{', '.join(self._files)} {lost}, while being imported"
        except BaseException:
            self._discard(child)
            raise
        if error:
            self._discard(child)
            raise Refusal(f"reward {error}")
        return child

    def _discard(self, child: "_Child") -> None:
        with self._guard:
            self._children.discard(child)
        child.close()


class _Child:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-X", "utf8", "-m", "millrace.rewards.child"],
            env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        threading.Thread(target=_relay, args=(self._process.stderr,), daemon=True).start()

    def ask(self, request: object, timeout: float) -> dict[str, Any]:
        with suppress(BrokenPipeError):
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            if not selector.select(timeout):
                raise _Lost(f"did not answer within {timeout:g} s, and was stopped")
        if not (line := self._replies.readline()).endswith(b"\n"):
            raise _Lost(f"ended its process with status {self._process.wait()}")
        reply: dict[str, Any] = json.loads(line)
        return reply

    def kill(self) -> None:
        """Ends the process and whatever it started."""
        if self._process.poll() is None:
            with suppress(psutil.Error):
                for descendant in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._replies.close()
        with suppress(BrokenPipeError):
            self._requests.close()


def _relay(output: IO[bytes]) -> None:
    with output:
        while line := output.readline(8192):
            log.info("reward output: %s", line.decode(errors="replace").rstrip())
