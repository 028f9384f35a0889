"""A service's presence on the bus: its heartbeat, and its turns on its devices."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn, Protocol

from millrace import pulse
from millrace.bus.board import Board, Budget, Device, Heartbeat
from millrace.bus.connection import Bus
from millrace.bus.turns import Turns
from millrace.monitor import start_monitor, watch_gpu
from millrace.settings import Settings
from millrace.vocabulary import Role

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class Sleeper(Protocol):
    def sleep(self) -> None: ...
    def wake(self) -> None: ...


class Presence:
    """`hardware` has the name and memory of each device that the service can use.

    SIGTERM sets `leaving`, upon which the service finishes its work and calls `leave`.
    """

    def __init__(self, role: Role, settings: Settings, hardware: Sequence[tuple[str, int]]) -> None:
        self.id = f"{role}-{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.secret = settings.secret("worker_secret")
        self.bus = Bus.connect(settings)
        self.board = Board(self.bus)
        limit = settings.device_memory_gb and round(settings.device_memory_gb * 2**30)
        named = {settings.device_id or name: memory for name, memory in hardware}
        self.memory = min(named.values())
        self.devices = [
            Device(id=name, memory=limit or memory, budgeted=bool(limit) or name.startswith("cuda"))
            for name, memory in named.items()
        ]
        for name in (name for name, _ in hardware if name.startswith("cuda:")):
            watch_gpu(name.removeprefix("cuda:"))
        self._turns = {name: Turns(self.bus, name, self.id) for name in named}
        self._beaten = float("-inf")
        self._beating = threading.RLock()
        monitor = start_monitor(settings, lambda: time.monotonic() - self._beaten < self.bus.lapse)
        self.heartbeat = Heartbeat(
            id=self.id, role=role, devices=self.devices, pool=settings.pool, monitor=monitor
        )
        self.work: Callable[[], dict[str, int]] = dict
        self.leaving = False
        _await_redis(Bus.connect(settings, patient=False))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "leaving", True))

    @contextmanager
    def turn(self, devices: int | None = None, sleeper: Sleeper | None = None) -> Iterator[None]:
        """Has the first few devices, or all, to itself. A `sleeper` is awake only meanwhile."""
        with ExitStack() as stack:
            # Everyone takes them in the same order, so no two can wait for each other.
            for name in sorted(device.id for device in self.devices[:devices]):
                stack.enter_context(self._turns[name].take())
            if sleeper is not None:
                sleeper.wake()
                stack.callback(sleeper.sleep)
            yield

    @contextmanager
    def housing[S: Sleeper](
        self, load: Callable[[], Mapping[str, S]], devices: int, budget: Budget
    ) -> Iterator[Mapping[str, S]]:
        """Loads engines within a budget. Afterwards they stay loaded, but off a GPU."""
        with self.turn(devices) if budget.memory else nullcontext():
            engines = load()
            for engine in engines.values():
                (engine.sleep if budget.sleeps else engine.wake)()
        try:
            yield engines
        finally:
            for engine in engines.values() if budget.memory else ():
                engine.sleep()

    def report(self, **changes: Any) -> None:
        """Sends a heartbeat, at once if anything in it changes and otherwise twice a second."""
        with self._beating:
            updated = self.heartbeat.model_copy(update=changes)
            if updated != self.heartbeat or time.monotonic() - self._beaten > 0.5:
                self.heartbeat = updated.model_copy(
                    update={"work": self.work(), "computing": pulse.recent()}
                )
                self.board.beat(self.heartbeat)
                self._beaten = time.monotonic()

    def leave(self) -> NoReturn:
        """Ends the process, from any thread."""
        with self._beating:
            log.info("%s leaves", self.id)
            self.board.forget(self.id)
            os._exit(0)


def _await_redis(bus: Bus) -> None:
    """Services may start in any order."""
    said = None
    while fault := bus.fault():
        if fault != said:
            log.warning("waiting for Redis: %s", said := fault)
        time.sleep(0.2)
    bus.redis.close()
