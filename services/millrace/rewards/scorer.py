"""Scores a group's completions with a weighted sum of rewards. A failure is never a score."""

import asyncio
import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from millrace import rewards
from millrace.errors import Refusal
from millrace.rewards.styles import Reward
from millrace.usercode.pool import Function, Pool
from millrace.usercode.process import Failed, Overdue
from millrace.vocabulary import Mishap, conversation

_RETRIES = 2


@dataclass(frozen=True)
class Term:
    reference: str
    name: str
    weight: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """What rewards may know about a group."""

    texts: Sequence[str]
    row: str
    prompt: Any = ""
    agent: str = "default"
    ids: Sequence[Sequence[int]] = ()
    step: int = 0
    steps: int = 0
    # Of episodes with several turns: the policy's text in each, and all that followed the prompt.
    turns: Sequence[Sequence[str]] = ()
    exchanges: Sequence[Sequence[Mapping[str, Any]]] = ()

    @property
    def replies(self) -> Sequence[Sequence[Mapping[str, Any]]]:
        return self.exchanges or [[{"role": "assistant", "content": t}] for t in self.texts]


@dataclass(frozen=True)
class Verdict:
    reward: float | None = None
    feedback: str | None = None
    extra: Mapping[str, float] = field(default_factory=dict)
    mishap: Mishap | None = None
    error: str | None = None


class Scorer:
    """At most `concurrency` calls run at a time, each with `timeout` seconds."""

    def __init__(
        self, pool: Pool, concurrency: int, timeout: float, timeout_score: float | None = None
    ) -> None:
        self._pool, self._timeout, self._timeout_score = pool, timeout, timeout_score
        self._slots = asyncio.Semaphore(concurrency)
        self._functions: dict[str, Function] = {}

    async def load(self, terms: Sequence[Term]) -> None:
        for term in (term for term in terms if repr(term) not in self._functions):
            built_in = term.reference in rewards.__all__
            reference = f"{rewards.__name__}:{term.reference}" if built_in else term.reference
            try:
                self._functions[repr(term)] = await self._pool.load(Reward, reference, term.options)
            except Refusal as error:
                raise Refusal(f"reward {error}") from None

    async def score(self, terms: Sequence[Term], case: Case) -> list[Verdict]:
        parts = await asyncio.gather(*(self._term(term, case) for term in terms))
        return [self._sum(terms, verdicts) for verdicts in zip(*parts, strict=True)]

    async def _term(self, term: Term, case: Case) -> list[Verdict]:
        function, texts = self._functions[repr(term)], list(case.texts)
        context: dict[str, Any] = {"agent": case.agent, "messages": []}
        if term.reference in rewards.__all__ and term.reference not in ("http", "judge"):
            texts = [each[-1] for each in case.turns] or texts
        if function.about["style"] == "trl":
            context |= {"prompt": case.prompt, "ids": case.ids, "step": case.step}
            context |= {"steps": case.steps, "messages": case.replies}
            batches = [(texts, context)]
        elif function.about["messages"]:
            chats = ([*conversation(case.prompt), *each] for each in case.replies)
            batches = [
                ([t], context | {"messages": [c]}) for t, c in zip(texts, chats, strict=True)
            ]
        else:
            batches = [([text], context) for text in texts]
        calls = (
            self._call(term, function, {"texts": texts, "row": case.row, "context": context})
            for texts, context in batches
        )
        return [verdict for verdicts in await asyncio.gather(*calls) for verdict in verdicts]

    async def _call(
        self, term: Term, function: Function, arguments: Mapping[str, Any]
    ) -> list[Verdict]:
        """Any error is tried again twice, and a busy server's until the deadline."""
        size, hide, tries = len(arguments["texts"]), self._pool.hide_secrets, count()
        async with self._slots:
            deadline = math.inf
            while True:
                try:
                    found = await self._pool.call(function, arguments, self._timeout)
                except Overdue as error:
                    return [Verdict(mishap="timeout", error=f"{term.reference} {error}")] * size
                except Failed as error:
                    deadline, tried = min(deadline, time.monotonic() + self._timeout), next(tries)
                    pause = min(8.0, 0.1 * 2**tried) * random.uniform(0.5, 1)
                    if time.monotonic() + pause > deadline if error.passing else tried >= _RETRIES:
                        message = hide(f"{term.reference} failed:\n{error}")
                        return [Verdict(mishap="error", error=message)] * size
                    await asyncio.sleep(pause)
                else:
                    return [
                        Verdict(f["reward"], f["feedback"] and hide(f["feedback"]), f["extra"])
                        for f in found
                    ]

    def _sum(self, terms: Sequence[Term], verdicts: Sequence[Verdict]) -> Verdict:
        if fault := min(
            (v for v in verdicts if v.mishap), key=lambda v: str(v.mishap), default=None
        ):
            score = self._timeout_score if fault.mishap == "timeout" else None
            return Verdict(score, mishap=fault.mishap, error=fault.error)
        scores, extra, whole = [], dict[str, float](), True
        for term, verdict in zip(terms, verdicts, strict=True):
            prefix = f"{term.name}/" if len(terms) > 1 else ""
            extra |= {prefix + name: value for name, value in verdict.extra.items()}
            if verdict.reward is not None:
                scores.append(term.weight * verdict.reward)
                extra |= {term.name: verdict.reward} if prefix else {}
            else:
                # To TRL, None means that this reward does not apply to the row.
                whole &= self._functions[repr(term)].about["style"] == "trl"
        feedback = "\n".join(verdict.feedback for verdict in verdicts if verdict.feedback)
        return Verdict(sum(scores) if scores and whole else None, feedback or None, extra)
