"""One attempt's work on a rollout worker: take prompts, generate, reward, route."""

import logging
import math
import threading
from concurrent.futures import Future
from functools import partial

from prometheus_client import Counter

from millrace.bus.streams import READY, Claim, Consumer, score_stream
from millrace.bus.worker import Session
from millrace.engines.protocol import Completion, Engine
from millrace.errors import describe
from millrace.job.schema import Job
from millrace.rewards.pool import RewardPool, Verdict
from millrace.rollout.episodes import Episodes, rewarded
from millrace.vocabulary import Group, Prompt

log = logging.getLogger(__name__)

TOKENS = Counter("millrace_generated_tokens", "Tokens sampled")
GROUPS = Counter("millrace_generated_groups", "Groups passed on")
REWARD_ERRORS = Counter("millrace_reward_errors", "Rewards that failed or timed out")


class Pipeline:
    def __init__(
        self,
        job: Job,
        prompts: Consumer[Prompt],
        engine: Engine,
        episodes: Episodes,
        rewards: RewardPool,
    ) -> None:
        self._job, self._prompts, self._engine = job, prompts, engine
        self._episodes, self._rewards = episodes, rewards
        self._generating = 0  # samples
        self._events = threading.Condition()
        self._generated: list[tuple[Claim[Prompt], Future[list[Completion]]]] = []
        self._scored: list[tuple[Claim[Prompt], Group, list[Future[Verdict]]]] = []

    def feed(self, session: Session) -> None:
        """Hands the engine every waiting prompt that fits in this replica's share."""
        job = self._job
        window = (job.train.max_staleness + 1) * job.train.groups_per_step
        share = math.ceil(window / session.record.rollout_replicas) * job.sampling.group_size
        if session.record.rollout_replicas == 1:
            share = job.rollout.max_samples
        limit = min(job.rollout.max_samples, share)
        with self._events:
            if not self._events.wait_for(lambda: self._generating < limit, timeout=0.2):
                return
        claims: list[Claim[Prompt]] = []
        room = limit - self._generating
        while room > 0:
            count = math.ceil(room / job.sampling.group_size)
            if not (more := self._prompts.take(count, wait=0 if claims else 0.2)):
                break
            claims += more
            room -= sum(claim.message.samples for claim in more)
        with self._events:
            self._generating += sum(claim.message.samples for claim in claims)
        futures = self._engine.generate([self._episodes.request(claim.message) for claim in claims])
        for claim, future in zip(claims, futures, strict=True):
            future.add_done_callback(partial(self._on_generated, claim))

    def drain(self) -> None:
        """Moves finished work on, away from the engine's thread and the rewards'."""
        with self._events:
            self._events.wait_for(lambda: self._generated or self._scored, timeout=0.2)
            generated, self._generated = self._generated, []
            scored, self._scored = self._scored, []
        for claim, future in generated:
            if error := future.exception():
                self._prompts.retry(claim, f"generation failed: {describe(error)}")
            else:
                self._reward(claim, self._episodes.group(claim.message, future.result()))
        for claim, group, verdicts in scored:
            REWARD_ERRORS.inc(sum(verdict.result().error is not None for verdict in verdicts))
            self._route(claim, rewarded(group, [verdict.result() for verdict in verdicts]))

    def _on_generated(self, claim: Claim[Prompt], future: Future[list[Completion]]) -> None:
        with self._events:
            self._generating -= claim.message.samples
            self._generated.append((claim, future))
            self._events.notify_all()

    def _reward(self, claim: Claim[Prompt], group: Group) -> None:
        if (reward := self._job.reward_for(group.agent)) is None:
            self._route(claim, group)
            return
        verdicts = [self._rewards.score(reward, s.text, claim.message.row) for s in group.samples]
        pending = set(verdicts)

        def on_scored(verdict: Future[Verdict]) -> None:
            with self._events:
                pending.remove(verdict)
                if not pending:
                    self._scored.append((claim, group, verdicts))
                    self._events.notify_all()

        for verdict in verdicts:
            verdict.add_done_callback(on_scored)

    def _route(self, claim: Claim[Prompt], group: Group) -> None:
        if group.error:
            log.warning("group %d: reward %s", group.ticket.number, group.error)
        job, destination = self._job, READY
        if group.ticket.evaluation is None and (alias := job.teacher_for(group.agent)):
            destination = score_stream(job.router.instance(alias))
        self._prompts.finish(claim.entry, destination, group)
        TOKENS.inc(sum(len(sample.logprobs) for sample in group.samples))
        GROUPS.inc()
