"""From a prompt to a group: its samples are generated or played, and then rewarded."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from millrace.data.tokenizer import Vocabulary
from millrace.engines.protocol import Completion, Request
from millrace.job.schema import Job
from millrace.rewards.scorer import Case, Verdict
from millrace.rollout.dialogue import Dialogue, Limits
from millrace.rollout.play import Player
from millrace.rollout.sampler import Sampler
from millrace.vocabulary import (
    ACTING,
    GENERATING,
    REWARDING,
    Group,
    Ids,
    Prompt,
    Sample,
    Ticket,
    Trace,
)

_PLAYING = "playing"


def sample_seed(job_seed: int, ticket: Ticket, index: int, turn: int = 0) -> int:
    """Every evaluation uses the same seeds, so that two of them differ by the weights alone."""
    entropy = [int(ticket.evaluation is not None), ticket.number, index, turn, job_seed]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> 1)


def request_for(prompt: Prompt, vocabulary: Vocabulary, seed: int, stop: Sequence[str]) -> Request:
    def stops(tokens: list[int]) -> bool:
        # A token has at least one byte, so a stop string spans no more tokens than it has bytes.
        decode = vocabulary.tokenizer.decode
        return any(text in decode(tokens[-len(text.encode()) - 1 :]) for text in stop)

    return Request(
        tokens=prompt.tokens,
        seeds=[sample_seed(seed, prompt.ticket, index) for index in range(prompt.samples)],
        max_tokens=prompt.max_tokens,
        temperature=prompt.temperature,
        stop_ids=vocabulary.stop_ids,
        stops=stops if stop else None,
        oldest_version=prompt.oldest_version,
    )


class Episodes:
    """`longest` is the most tokens that the engine and the learner expect in a sequence."""

    def __init__(self, job: Job, sampler: Sampler, player: Player, longest: int) -> None:
        self._job, self._sampler, self._player, self._longest = job, sampler, player, longest
        self._vocabulary = player.renderer.vocabulary
        self._samples = Counter(dict.fromkeys((_PLAYING, GENERATING, REWARDING), 0))
        self.moved = asyncio.Event()

    @property
    def playing(self) -> int:
        return self._samples[_PLAYING]

    def work(self) -> dict[str, int]:
        counts = self._samples
        acting = counts[_PLAYING] - counts[GENERATING]
        return dict(
            +Counter({GENERATING: counts[GENERATING], ACTING: acting, REWARDING: counts[REWARDING]})
        )

    async def group(self, prompt: Prompt) -> Group:
        """Raises only if the engine failed."""
        job, agent, dialogues = self._job, self._job.agent(prompt.agent), list[Dialogue]()
        with self._counting(_PLAYING, prompt.samples):
            if agent.takes_turns:
                dialogues = [self._dialogue(prompt, index) for index in range(prompt.samples)]
                async with asyncio.TaskGroup() as tasks:
                    played = [
                        tasks.create_task(self._player.play(agent, prompt, d)) for d in dialogues
                    ]
                found = [each.sample() for each in dialogues]
                own = [task.result() for task in played]
            else:
                found, own = [*await self._answers(prompt)], [Verdict()] * prompt.samples
        error = next((verdict.error for verdict in own if verdict.error), None)
        kept = [index for index, sample in enumerate(found) if sample]
        if len(kept) < len(found):
            error = error or "an episode ended before the policy had a turn; is there room for one?"
        samples, verdicts = [sample for sample in found if sample], [own[index] for index in kept]
        if samples and (terms := job.reward_for(prompt.agent)):
            case = self._case(prompt, samples, [dialogues[index] for index in kept if dialogues])
            with self._counting(REWARDING, len(samples)):
                scored = await self._player.code.scorer.score(terms, case)
            verdicts = [
                _added(*pair, agent.scores_itself) for pair in zip(verdicts, scored, strict=True)
            ]
            error = error or next((f"reward {v.error}" for v in scored if v.error), None)
        rewarded = tuple(
            replace(sample, reward=v.reward, feedback=v.feedback, extra=v.extra, mishap=v.mishap)
            for sample, v in zip(samples, verdicts, strict=True)
        )
        return Group(prompt.ticket, prompt.agent, rewarded, error)

    async def _answers(self, prompt: Prompt) -> list[Sample]:
        request = request_for(prompt, self._vocabulary, self._job.seed, self._job.sampling.stop)
        with self._counting(GENERATING, prompt.samples):
            completions = await self._sampler.generate(request)
        return [
            Sample(
                traces=(Trace.of(prompt.tokens, completion.tokens),),
                logprobs=completion.logprobs,
                versions=completion.versions,
                finish=completion.finish,
                text=self._vocabulary.decode(completion.tokens),
            )
            for completion in completions
        ]

    def _dialogue(self, prompt: Prompt, index: int) -> Dialogue:
        agent, tokens = self._job.agent(prompt.agent), prompt.max_tokens
        length = min(
            self._longest, self._job.sequence_limit(prompt.agent, len(prompt.tokens), tokens)
        )
        limits = Limits(agent.max_turns, agent.token_budget(tokens), tokens, length)
        return Dialogue(self._player.renderer.chat, partial(self._turn, prompt, index), limits)

    async def _turn(
        self,
        prompt: Prompt,
        index: int,
        tokens: Ids,
        turn: int,
        max_tokens: int,
        stop: Sequence[str],
        episode: object,
    ) -> Completion:
        job, asked = self._job, replace(prompt, tokens=tokens, samples=0, max_tokens=max_tokens)
        request = request_for(asked, self._vocabulary, job.seed, [*job.sampling.stop, *stop])
        seeds = [sample_seed(job.seed, prompt.ticket, index, turn)]
        with self._counting(GENERATING, 1):
            return (await self._sampler.generate(replace(request, seeds=seeds, episode=episode)))[0]

    def _case(self, prompt: Prompt, samples: list[Sample], dialogues: list[Dialogue]) -> Case:
        return Case(
            texts=[sample.text for sample in samples],
            row=prompt.row,
            prompt=json.loads(prompt.chat).get("prompt"),
            agent=prompt.agent,
            ids=[np.concatenate([t.tokens[t.chosen] for t in s.traces]).tolist() for s in samples],
            step=prompt.oldest_version,
            steps=self._job.train.steps or 0,
            turns=[dialogue.texts for dialogue in dialogues],
            exchanges=[dialogue.exchange for dialogue in dialogues],
        )

    @contextmanager
    def _counting(self, doing: str, samples: int) -> Iterator[None]:
        self._samples[doing] += samples
        try:
            yield
        finally:
            self._samples[doing] -= samples
            if doing != GENERATING:
                self.moved.set()


def _added(own: Verdict, scored: Verdict, counts: bool) -> Verdict:
    """The reward's verdict, with the episode's own if that `counts`."""
    if own.mishap or not counts or scored.mishap:
        return own if own.mishap else scored
    reward = None if own.reward is None or scored.reward is None else own.reward + scored.reward
    feedback = "\n".join(filter(None, (own.feedback, scored.feedback)))
    return Verdict(reward, feedback or None, {**own.extra, **scored.extra})
