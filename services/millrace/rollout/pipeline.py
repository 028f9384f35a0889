"""One attempt's work on a rollout worker: take prompts, play and reward them, route the groups."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress

from prometheus_client import Counter

from millrace.bus.streams import READY, Claim, Consumer, score_stream
from millrace.bus.worker import Session
from millrace.errors import describe
from millrace.job.schema import Job
from millrace.rollout.episodes import Episodes
from millrace.vocabulary import Group, Prompt

log = logging.getLogger(__name__)

TOKENS = Counter("millrace_generated_tokens", "Tokens sampled")
GROUPS = Counter("millrace_generated_groups", "Groups passed on")
MISHAPS = Counter("millrace_reward_mishaps", "Samples whose reward failed or timed out", ["kind"])
MISHAPS.labels("error"), MISHAPS.labels("timeout")


class Pipeline:
    def __init__(self, job: Job, prompts: Consumer[Prompt], episodes: Episodes) -> None:
        self._job, self._prompts, self._episodes = job, prompts, episodes

    async def run(self, session: Session, connected: Callable[[], bool]) -> None:
        """Until the session is over, the weights are out of reach, or the worker has drained."""
        tasks: set[asyncio.Task[None]] = set()
        async with asyncio.TaskGroup() as group:
            while not session.over.is_set() and connected():
                limit = self._limit(session)
                if self._episodes.playing < limit and not session.worker.leaving:
                    for claim in await asyncio.to_thread(self._take, limit):
                        tasks.add(task := group.create_task(self._work(claim)))
                        task.add_done_callback(tasks.discard)
                    await asyncio.sleep(0)  # for the tasks to be counted
                elif not tasks:
                    break
                else:
                    self._episodes.moved.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._episodes.moved.wait(), 0.2)
            for task in tasks:
                task.cancel()

    def _limit(self, session: Session) -> int:
        """This replica's share of the samples in flight."""
        job, replicas = self._job, session.record.rollout_replicas
        window = (job.train.max_staleness + 1) * job.train.groups_per_step
        share = math.ceil(window / replicas) * job.sampling.group_size
        if replicas == 1 and job.train.max_staleness == 0:
            # The whole batch at once, so that timing has no say in what is computed together.
            return max(share, job.rollout.max_samples)
        return job.rollout.max_samples if replicas == 1 else min(share, job.rollout.max_samples)

    def _take(self, limit: int) -> list[Claim[Prompt]]:
        """Room that comes free during the wait counts, or timing would split the next batch."""
        claims: list[Claim[Prompt]] = []
        while (room := limit - self._episodes.playing) > 0:
            count = math.ceil(room / self._job.sampling.group_size)
            if not (more := self._prompts.take(count, wait=0 if claims else 0.2)):
                break
            claims += more
            limit -= sum(claim.message.samples for claim in more)
        return claims

    async def _work(self, claim: Claim[Prompt]) -> None:
        try:
            group = await self._episodes.group(claim.message)
        except Exception as error:
            first = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            await asyncio.to_thread(
                self._prompts.retry, claim, f"generation failed: {describe(first)}"
            )
        else:
            await asyncio.to_thread(self._route, claim, group)

    def _route(self, claim: Claim[Prompt], group: Group) -> None:
        job, destination, number = self._job, READY, group.ticket.number
        if group.error:
            log.warning("group %d: %s", number, group.error, extra={"group": number})
        if (
            group.samples
            and group.ticket.evaluation is None
            and (alias := job.teacher_for(group.agent))
        ):
            destination = score_stream(job.router.instance(alias))
        self._prompts.finish(claim.entry, destination, group)
        TOKENS.inc(sum(len(sample.logprobs) for sample in group.samples))
        GROUPS.inc()
        for sample in (sample for sample in group.samples if sample.mishap):
            MISHAPS.labels(sample.mishap).inc()
