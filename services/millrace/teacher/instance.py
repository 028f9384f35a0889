"""One loaded teacher, scoring the groups of its stream."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from prometheus_client import Counter

from millrace.bus.streams import READY, Claim, Consumer
from millrace.engines.protocol import Engine, Turn
from millrace.errors import describe
from millrace.vocabulary import Group

log = logging.getLogger(__name__)

TOKENS = Counter("millrace_scored_tokens", "Chosen tokens that a teacher scored")
ERRORS = Counter("millrace_scoring_errors", "Scorings that failed")


@dataclass(frozen=True)
class Instance:
    groups: Consumer[Group]
    engine: Engine
    turn: Turn
    temperature: float
    pack_tokens: int | None

    def work(self, count: int) -> None:
        """Scores up to `count` waiting groups, one pack at a time."""
        if claims := self.groups.take(count, wait=0.2):
            self._settle(claims)

    def _settle(self, claims: Sequence[Claim[Group]]) -> None:
        try:
            scored = self._score([claim.message for claim in claims])
        except Exception as error:
            ERRORS.inc()
            log.exception("scoring failed")
            if len(claims) == 1:
                self.groups.retry(claims[0], f"scoring failed: {describe(error)}")
            else:
                # Apart, so that one bad group spends no other's tries.
                for claim in claims:
                    self._settle([claim])
            return
        for claim, group in zip(claims, scored, strict=True):
            self.groups.finish(claim.entry, READY, group)

    def _score(self, groups: Sequence[Group]) -> list[Group]:
        samples = [sample.traces for group in groups for sample in group.samples]
        with self.turn():
            scores = self.engine.score(samples, self.temperature, self.pack_tokens)
        if not all(np.isfinite(values).all() for values in scores):
            raise FloatingPointError("the teacher's log-probs are not finite")
        TOKENS.inc(sum(map(len, scores)))
        each = iter(scores)
        return [
            replace(g, samples=tuple(replace(s, teacher_logprobs=next(each)) for s in g.samples))
            for g in groups
        ]
