"""A service's presence on the bus, and the loop by which workers follow the learner's record."""

import logging
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeVar

from millrace.background import repeating
from millrace.bus.board import LAPSE_SECONDS, Board, Budget, Device, Heartbeat, Record
from millrace.bus.connection import Bus
from millrace.bus.streams import Streams
from millrace.bus.turns import Turns
from millrace.errors import Refusal
from millrace.monitor import LOG_FORMAT, start_monitor
from millrace.settings import Settings
from millrace.vocabulary import Role

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


@dataclass
class Session:
    """A worker's part in one attempt. `record` is kept up to date until `over` is set."""

    record: Record
    streams: Streams
    over: threading.Event = field(default_factory=threading.Event)


class Sleeper(Protocol):
    def sleep(self) -> None: ...
    def wake(self) -> None: ...


S = TypeVar("S", bound=Sleeper)


class Worker:
    """`hardware` has the name and memory of each device that the service can use."""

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
        self._turns = {name: Turns(self.bus, name, self.id) for name in named}
        self._beaten = float("-inf")
        self._beating = threading.RLock()
        monitor = start_monitor(settings, lambda: time.monotonic() - self._beaten < LAPSE_SECONDS)
        self.heartbeat = Heartbeat(
            id=self.id, role=role, devices=self.devices, pool=settings.pool, monitor=monitor
        )
        self._session: Session | None = None
        self._outbox = _Outbox()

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
    def housing(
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
        """Sends a heartbeat, at once if anything in it changes and otherwise once a second."""
        with self._beating:
            updated = self.heartbeat.model_copy(update=changes)
            if updated != self.heartbeat or time.monotonic() - self._beaten > 1:
                self.board.beat(updated)
                self.heartbeat, self._beaten = updated, time.monotonic()

    def follow(self, serve: Callable[[Session], None]) -> NoReturn:
        """Calls `serve` for each attempt. It returns when the session is over, or refuses."""
        logging.getLogger().addHandler(self._outbox)
        with repeating(self._keep_up, POLL_SECONDS):
            while True:
                self.report(attempt=None, state="idle", error=None)
                while (record := self.board.record()) is None:
                    time.sleep(POLL_SECONDS)
                self._outbox.lines.clear()
                self._session = session = Session(record, Streams(self.bus, record.attempt))
                self.report(attempt=record.attempt, state="loading")
                log.info("%s joins job %s", self.id, record.job_id)
                try:
                    serve(session)
                except Refusal as error:
                    log.error("%s", error)
                    self._send_logs(session)
                    self.report(state="refused", error=str(error))
                    session.over.wait()

    def _keep_up(self) -> None:
        self.report()
        if (session := self._session) is None or session.over.is_set():
            return
        record = self.board.record()
        if record is None or record.attempt != session.record.attempt:
            session.over.set()
        else:
            session.record = record
            self._send_logs(session)

    def _send_logs(self, session: Session) -> None:
        with self._beating:
            if lines := [self._outbox.lines.popleft() for _ in range(len(self._outbox.lines))]:
                self.board.send_logs(session.record.attempt, self.heartbeat.role, lines)


class _Outbox(logging.Handler):
    """Holds log lines for the learner, which writes them to the job folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(LOG_FORMAT))
        self.lines: deque[str] = deque(maxlen=10_000)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))
