"""The right to train, which one learner holds at a time, and the record that goes with it."""

import threading

from millrace.bus.board import Record
from millrace.bus.worker import Worker


class Lease:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.held = False  # without a break, since `take`
        self._record: Record | None = None
        self._guard = threading.Lock()

    def take(self) -> bool:
        """Tries for the lease, with no attempt on record."""
        with self._guard:
            self._record = None
            self.held = self.worker.board.hold(self.worker.id, None)
            return self.held

    def renew(self, record: Record | None = None) -> None:
        """Keeps the lease and the record alive, and replaces the record if given one."""
        with self._guard:
            self._record = record or self._record
            self.held = self.held and self.worker.board.hold(self.worker.id, self._record)
            attempt = self._record and self._record.attempt
        self.worker.report(attempt=attempt, state="ready" if attempt else "idle")
