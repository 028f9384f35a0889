"""Keeps a running job's status true: its stage, what holds it up, and what slows it most."""

import logging
import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import Counter as Total
from prometheus_client import Gauge

from millrace import pulse
from millrace.bus.board import Heartbeat
from millrace.job.folder import Superseded
from millrace.job.schema import Job
from millrace.job.signal import lack_of_signal
from millrace.learner.crew import Crew
from millrace.learner.exchange import Exchange
from millrace.learner.journal import Journal
from millrace.vocabulary import ACTING, GENERATING, REWARDING

log = logging.getLogger(__name__)

SECONDS = Total("millrace_step_wait_seconds", "Time that steps spent on each stage", ["stage"])
BOTTLENECK = Gauge(
    "millrace_bottleneck", "1 for the stage that more hardware would help", ["stage"]
)
STAGES = ("rollout", "reward", "teacher", "learner")
PERIOD_SECONDS = 0.2
_WINDOW_SECONDS = 300
_IDLE_SHARE = 0.1
_BARREN_STEPS = 5


class Watch:
    """`look` is for a thread of its own, and never touches Redis, which may be what is stuck."""

    def __init__(
        self, journal: Journal, crew: Crew, exchange: Exchange, patience: float, overlaps: bool
    ) -> None:
        self._journal, self._crew, self._exchange = journal, crew, exchange
        self._patience, self._overlaps = patience, overlaps
        self._recent: deque[str] = deque(maxlen=round(_WINDOW_SECONDS / PERIOD_SECONDS))
        self._beats: set[tuple[str, float]] = set()
        self._barren = 0  # steps in a row with nothing to learn from
        self.computing = False
        self.enter("starting")

    def enter(self, stage: str) -> None:
        self._stage, self._since = stage, time.monotonic()

    def step(self, job: Job, line: Mapping[str, Any]) -> None:
        """Warns for as long as the last few steps have had nothing to learn from."""
        lack, steps = lack_of_signal(job, line), min(_BARREN_STEPS, self._journal.status.steps)
        self._barren = self._barren + 1 if lack else 0
        span = f"{steps} steps" if steps > 1 else "step"
        warning = f"in the last {span}, {lack}" if self._barren >= steps else None
        if self._barren == steps:
            log.warning("%s", warning)
        self._journal.set_status(warning=warning)

    def look(self) -> None:
        lack = self._crew.lack() if self._exchange.waiting or self._stage == "starting" else None
        if self._stage == "training" and not lack:
            self._recent.append(stage := self._holder())
            SECONDS.labels(stage).inc(PERIOD_SECONDS)
        # Heartbeats stand still while Redis is away, so each counts once.
        beats = {(worker.id, worker.seen) for worker in self._crew.workers if worker.computing}
        if pulse.recent() or beats - self._beats:
            self._since = time.monotonic()
        self._beats = beats
        late = time.monotonic() - max(self._since, self._exchange.moved) > self._patience
        stall = f"no progress for over {self._patience:g} s: {self._cause(lack)}" if late else None
        bottleneck = self._bottleneck()
        for stage in STAGES:
            BOTTLENECK.labels(stage).set(stage == bottleneck)
        with suppress(Superseded, OSError):  # the controller meets the same, and acts on it
            self._journal.set_status(stage=lack or self._stage, stall=stall, bottleneck=bottleneck)

    def _holder(self) -> str:
        """The stage that the step is waiting for."""
        backlog = self._exchange.backlog
        if self.computing or not (backlog["rollout"] or backlog["teacher"]):
            return "learner"
        if backlog["teacher"] > backlog["rollout"]:
            return "teacher"
        work = sum((Counter(worker.work) for worker in self._crew.workers), Counter[str]())
        return "reward" if work[REWARDING] + work[ACTING] > work[GENERATING] else "rollout"

    def _bottleneck(self) -> str | None:
        """When stages overlap, a learner that waits at all is not the slowest of them."""
        shares = Counter(self._recent)
        idle = len(self._recent) - shares["learner"]
        if self._overlaps and not self._crew.shared and idle > _IDLE_SHARE * len(self._recent):
            del shares["learner"]
        return max(shares, key=shares.__getitem__, default=None)

    def _cause(self, lack: str | None) -> str:
        if silent := self._crew.silent_ranks:
            return f"rank {silent[0]} of the learner does not answer"
        workers = [worker for worker in self._crew.workers if worker.role != "learner"]
        if lack:
            return "; ".join([lack, *map(_account, [w for w in workers if w.error][:3])])
        if self.computing or not any(self._exchange.backlog[r] for r in ("rollout", "teacher")):
            return f"the learner is still {self._stage}"
        held = [
            f"{count} groups are with {role} ({'; '.join(map(_account, own[:3]))})"
            for role, count in self._exchange.backlog.items()
            if count and (own := [worker for worker in workers if worker.role == role])
        ]
        return ", and ".join(held)


def _account(worker: Heartbeat) -> str:
    work = ", ".join(f"{count} {what}" for what, count in worker.work.items())
    return f"{worker.id}: {worker.error or work or worker.state}"
