"""Prompts out and groups in. The first result for each ticket counts, and only that."""

import logging
import time
from collections.abc import Callable, Sequence

from prometheus_client import Gauge

from millrace.bus.messages import decode_group
from millrace.bus.streams import PROMPTS, READY, Consumer, Streams, score_stream
from millrace.vocabulary import Group, Prompt, Ticket

log = logging.getLogger(__name__)

BACKLOG = Gauge("millrace_backlog_groups", "Groups waiting for a stage or in it", ["stage"])


def clear_backlog() -> None:
    for stage in ("rollout", "teacher", "learner"):
        BACKLOG.labels(stage).set(0)


class Exchange:
    """`check` is called before every wait, and may raise to end the attempt."""

    def __init__(
        self, streams: Streams, teachers: Sequence[str], learner: str, check: Callable[[], None]
    ) -> None:
        self._streams, self._check = streams, check
        self._scores = [score_stream(name) for name in teachers]
        self._ready = Consumer(streams, READY, learner, decode_group)
        self._outstanding: dict[Ticket, Prompt] = {}
        self._arrived: list[Group] = []
        self.backlog = {"rollout": 0, "teacher": 0, "learner": 0}
        self.waiting, self.moved = False, time.monotonic()  # when a group last arrived
        self._mend()

    def issue(self, prompts: Sequence[Prompt]) -> None:
        self._outstanding.update((prompt.ticket, prompt) for prompt in prompts)
        self._streams.issue(prompts)

    def receive(self, evaluation: int | None) -> list[Group]:
        """Waits for at least one group of this evaluation, or of training if None."""
        while not (wanted := [g for g in self._arrived if g.ticket.evaluation == evaluation]):
            self.waiting = True
            self._check()
            if not (claims := self._ready.take(1024, wait=0.25)):
                self._mend()
            else:
                self.moved = time.monotonic()
            self._ready.acknowledge([claim.entry for claim in claims])
            self._arrived += [c.message for c in claims if self._outstanding.pop(c.ticket, None)]
        self.waiting = False
        self._arrived = [group for group in self._arrived if group.ticket.evaluation != evaluation]
        return wanted

    def measure(self) -> None:
        for stage, names in (
            ("rollout", [PROMPTS]),
            ("teacher", self._scores),
            ("learner", [READY]),
        ):
            self.backlog[stage] = sum(map(self._streams.backlog, names))
            BACKLOG.labels(stage).set(self.backlog[stage])

    def _mend(self) -> None:
        """Redis holds nothing that matters: what it loses is asked for again."""
        if self._streams.create([PROMPTS, READY, *self._scores]) and self._outstanding:
            log.warning("streams were lost; issuing %d prompts again", len(self._outstanding))
            self._streams.issue(list(self._outstanding.values()))
