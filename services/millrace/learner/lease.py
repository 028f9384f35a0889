"""The right to train, which one learner holds at a time, and the record that goes with it."""

import threading
import time
from collections.abc import Sequence

from millrace.bus.board import Heartbeat, Record
from millrace.bus.presence import Presence

# A lease also vanishes when Redis restarts, and its holder should be the first to take it again.
_COURTESY_SECONDS = 1.0


class Lease:
    def __init__(self, worker: Presence) -> None:
        self.worker = worker
        self.held = False  # without a break, since `take`
        self._standing_by = False
        self._record: Record | None = None
        self._guard = threading.Lock()

    def take(self) -> bool:
        """Tries for the lease, with no attempt on record."""
        with self._guard:
            self._record, board = None, self.worker.board
            if self._standing_by and not board.read()[0]:
                time.sleep(_COURTESY_SECONDS)
            self.held = board.hold(self.worker.id, None)
            self._standing_by = not self.held
            return self.held

    def leaving(self, ranks: Sequence[str], workers: Sequence[Heartbeat]) -> bool:
        """Whether any of the learner's ranks has been told to stop."""
        return self.worker.leaving or any(w.id in ranks and w.state == "draining" for w in workers)

    def release(self) -> None:
        with self._guard:
            self.held = False
            self.worker.board.release(self.worker.id)

    def renew(self, record: Record | None = None) -> None:
        """Keeps the lease and the record alive, and replaces the record if given one."""
        with self._guard:
            self._record = record or self._record
            self.held = self.held and self.worker.board.hold(self.worker.id, self._record)
            attempt = self._record and self._record.attempt
        self.worker.report(attempt=attempt, state="ready" if attempt else "idle")
