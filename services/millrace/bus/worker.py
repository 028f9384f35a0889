"""The loop by which rollout and teacher workers follow the learner's record."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from millrace import logs
from millrace.background import repeating
from millrace.bus.board import Record
from millrace.bus.presence import POLL_SECONDS, Presence
from millrace.bus.streams import Streams
from millrace.errors import Refusal, describe

log = logging.getLogger(__name__)


class _Over(BaseException):
    pass


@dataclass
class Session:
    """A worker's part in one attempt. `record` is kept up to date until `over` is set."""

    worker: Presence
    record: Record
    streams: Streams
    over: threading.Event = field(default_factory=threading.Event)

    def wait(self, cause: str | None = None, seconds: float = POLL_SECONDS / 5) -> None:
        """A pause while loading, which unwinds the session if it is over."""
        self.worker.report(error=cause)
        if self.over.wait(seconds):
            raise _Over


def follow(worker: Presence, serve: Callable[[Session], None]) -> NoReturn:
    """Calls `serve` for each attempt. It returns when the session is over or it has drained."""
    logging.getLogger().addHandler(follower := _Follower(worker))
    with repeating(follower.keep_up, POLL_SECONDS):
        while not worker.leaving:
            worker.report(attempt=None, state="idle", error=None, relay=None)
            logs.context.update(job=None, step=None)
            if (record := worker.board.read()[1]) is None:
                time.sleep(POLL_SECONDS)
                continue
            follower.lines.clear()
            logs.context.update(job=record.job_id)
            session = follower.session = Session(
                worker, record, Streams(worker.bus, record.attempt)
            )
            worker.report(attempt=record.attempt, state="loading")
            log.info("%s joins job %s", worker.id, record.job_id)
            try:
                serve(session)
            except _Over:
                pass
            except Exception as error:
                if worker.heartbeat.state != "loading" and not isinstance(error, Refusal):
                    raise
                log.error("%s", describe(error), exc_info=not isinstance(error, Refusal))
                follower.send_logs(session)
                worker.report(state="refused", error=describe(error))
                session.over.wait()
            finally:
                worker.work = dict
    worker.leave()


class _Follower(logging.Handler):
    """Keeps the session current, and hands log lines to the learner for the job folder."""

    def __init__(self, worker: Presence) -> None:
        super().__init__()
        self.setFormatter(logs.TEXT)
        self.lines: deque[str] = deque(maxlen=10_000)
        self.session: Session | None = None
        self._worker, self._sending, self._unled = worker, threading.Lock(), 0

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))

    def keep_up(self) -> None:
        worker = self._worker
        if worker.leaving and worker.heartbeat.state not in ("ready", "draining"):
            worker.leave()  # it holds no work
        worker.report(**{"state": "draining"} if worker.leaving else {})
        if (session := self.session) is None or session.over.is_set():
            return
        led, record = worker.board.read()
        self._unled = 0 if led else self._unled + 1
        if record and record.attempt == session.record.attempt:
            session.record = record
            self.send_logs(session)
        # With no lease either, Redis may have been wiped under a learner that will be back.
        elif led or self._unled * POLL_SECONDS > worker.bus.lapse:
            session.over.set()

    def send_logs(self, session: Session) -> None:
        with self._sending:
            if lines := [self.lines.popleft() for _ in range(len(self.lines))]:
                role = self._worker.heartbeat.role
                self._worker.board.send_logs(session.record.attempt, role, lines)
