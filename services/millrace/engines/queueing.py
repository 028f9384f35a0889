"""What engines share: requests wait for their weights, and are worked on within a turn."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from millrace.engines.protocol import Borrow, Completion, Request, Turn, Version

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Order:
    request: Request
    future: Future[list[Completion]] = field(default_factory=Future)


class QueueingEngine(ABC):
    """One thread calls `_step` for as long as there is work. Subclasses resolve the futures."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._serving = False
        self._version = -1
        self._offer: Borrow | None = None
        self._waiting: deque[Order] = deque()
        self._running: list[Order] = []

    @contextmanager
    def serving(self, turn: Turn) -> Iterator[None]:
        self._serving, self._version = True, -1
        thread = threading.Thread(target=self._serve, args=(turn,), name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._serving = False
                self._changed.notify()
            thread.join()
            self._offer = None
            for order in self._drop_all():
                order.future.cancel()

    def apply(self, borrow: Borrow) -> None:
        with self._changed:
            self._offer = borrow
            self._changed.notify()

    def generate(self, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        orders = [Order(request) for request in requests]
        with self._changed:
            self._waiting.extend(orders)
            self._changed.notify()
        return [order.future for order in orders]

    @abstractmethod
    def _step(self, updated: bool) -> None:
        """Moves admissible orders to `_running`, and advances those."""

    @abstractmethod
    def _load(self, version: Version) -> None:
        """Raises if the tensors are not exactly those of the model."""

    @abstractmethod
    def _abandon(self) -> None:
        """Forgets the running orders, and frees what they hold."""

    def _admissible(self) -> bool:
        return bool(self._waiting) and self._waiting[0].request.oldest_version <= self._version

    def _has_work(self) -> bool:
        return bool(self._running or (self._waiting and self._offer)) or self._admissible()

    def _serve(self, turn: Turn) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._serving or self._has_work())
            if not self._serving:
                return
            with turn():
                try:
                    while self._serving and self._has_work():
                        self._step(self._update())
                        self._running = [o for o in self._running if not o.future.done()]
                except Exception as error:
                    log.exception("generation failed")
                    for order in self._drop_all():
                        order.future.set_exception(error)
                finally:
                    self._abandon()

    def _update(self) -> bool:
        with self._changed:
            borrow, self._offer = self._offer, None
        if borrow is None:
            return False
        with borrow() as version:
            if version is None or version.number <= self._version:
                return False
            # Until it has loaded, the weights are torn and the offer stands, so that after a
            # failure later requests neither run on them nor wait for ever.
            self._version = -1
            try:
                self._load(version)
            except Exception:
                self._offer = borrow
                raise
            self._version = version.number
        return True

    def _drop_all(self) -> list[Order]:
        with self._changed:
            orders = [
                order for order in (*self._running, *self._waiting) if not order.future.done()
            ]
            self._running = []
            self._waiting.clear()
        return orders
