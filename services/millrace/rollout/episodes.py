"""From a prompt to a group: what the engine is asked, and how its answers become samples."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from millrace.data.tokenizer import Vocabulary
from millrace.engines.protocol import Completion, Request
from millrace.rewards.scorer import Case, Verdict
from millrace.vocabulary import Group, Prompt, Sample, Ticket, Trace


def sample_seed(job_seed: int, ticket: Ticket, index: int, turn: int = 0) -> int:
    """Every evaluation uses the same seeds, so that two of them differ by the weights alone."""
    entropy = [int(ticket.evaluation is not None), ticket.number, index, turn, job_seed]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> 1)


@dataclass(frozen=True)
class Episodes:
    vocabulary: Vocabulary
    seed: int
    stop: Sequence[str]

    def request(self, prompt: Prompt) -> Request:
        return Request(
            tokens=prompt.tokens,
            seeds=[sample_seed(self.seed, prompt.ticket, index) for index in range(prompt.samples)],
            max_tokens=prompt.max_tokens,
            temperature=prompt.temperature,
            stop_ids=self.vocabulary.stop_ids,
            stops=self._stops if self.stop else None,
            oldest_version=prompt.oldest_version,
        )

    def group(self, prompt: Prompt, completions: Sequence[Completion]) -> Group:
        samples = tuple(
            Sample(
                traces=(Trace.of(prompt.tokens, completion.tokens),),
                logprobs=completion.logprobs,
                versions=completion.versions,
                finish=completion.finish,
                text=self.vocabulary.decode(completion.tokens.tolist()),
            )
            for completion in completions
        )
        return Group(prompt.ticket, prompt.agent, samples)

    def _stops(self, tokens: list[int]) -> bool:
        # A token has at least one byte, so a stop string spans no more tokens than it has bytes.
        decode = self.vocabulary.tokenizer.decode
        return any(text in decode(tokens[-len(text.encode()) - 1 :]) for text in self.stop)


def case_of(prompt: Prompt, group: Group, steps: int) -> Case:
    return Case(
        texts=[sample.text for sample in group.samples],
        row=prompt.row,
        prompt=json.loads(prompt.chat).get("prompt"),
        agent=prompt.agent,
        ids=[[i for t in s.traces for i in t.tokens[t.chosen].tolist()] for s in group.samples],
        step=prompt.oldest_version,
        steps=steps,
    )


def rewarded(group: Group, verdicts: Sequence[Verdict]) -> Group:
    samples = tuple(
        replace(sample, reward=v.reward, feedback=v.feedback, extra=v.extra, mishap=v.mishap)
        for sample, v in zip(group.samples, verdicts, strict=True)
    )
    error = next((verdict.error for verdict in verdicts if verdict.error), None)
    return replace(group, samples=samples, error=error)
