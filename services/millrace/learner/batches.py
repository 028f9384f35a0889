"""The staleness gate: which prompts may be out, and which groups make each batch."""

import math
from typing import NamedTuple

from millrace.data.order import Draw
from millrace.errors import Failure
from millrace.job.schema import Job
from millrace.learner.exchange import Exchange
from millrace.learner.prompting import Prompter
from millrace.objectives.settings import Algorithm
from millrace.vocabulary import Fate, Group


class Entry(NamedTuple):
    draw: Draw
    group: Group
    fate: Fate


class Starved(Failure):
    """No batch can be filled. The weights are still those of the last step."""


def fate_of(group: Group, algorithm: Algorithm) -> Fate:
    rewards = [sample.reward for sample in group.samples if sample.reward is not None]
    needed = 2 if algorithm.compares_samples else int(algorithm.needs_reward)
    if not group.samples or len(rewards) < needed:
        return "failed"
    if algorithm.distils and any(sample.teacher_logprobs is None for sample in group.samples):
        return "failed"
    return "filtered" if algorithm.dynamic_sampling and is_flat(group) else "trained"


def is_flat(group: Group) -> bool:
    return len({sample.reward for sample in group.samples} - {None}) == 1


class Batches:
    """A batch is the next groups by number, so the data position is one integer."""

    def __init__(self, job: Job, prompter: Prompter, exchange: Exchange, position: int) -> None:
        self.position = self._issued = position
        self._job, self._prompter, self._exchange = job, prompter, exchange
        train = job.train
        self._total = math.inf if train.steps else prompter.order.draws(train.epochs or 1)
        self._entries: dict[int, Entry] = {}
        self._failures_in_a_row = 0

    def take(self, step: int) -> list[Entry]:
        """Waits for the step's groups, in order, with those that were dropped among them.

        None of them is trained when the job has run out of steps or data.
        """
        train = self._job.train
        if train.steps and step > train.steps:
            return []
        while True:
            self._issue(step)
            numbers = range(self.position, self._end(self.position))
            if all(number in self._entries for number in numbers):
                break
            for group in self._exchange.receive(None):
                self._admit(group)
        batch = [self._entries.pop(number) for number in numbers]
        if any(entry.fate == "trained" for entry in batch):
            self.position = numbers.stop
        elif numbers.stop < self._total or step == 1:
            raise Starved(_why_none(batch))
        return batch

    def _issue(self, step: int) -> None:
        """Issues what the next `max_staleness + 1` batches need if nothing more is dropped.

        A drop only moves later groups to an earlier batch, so none can grow too stale.
        """
        train = self._job.train
        if not train.max_staleness and len(self._entries) < self._issued - self.position:
            return  # replacements go out together, so that timing does not decide the result
        ahead = train.max_staleness + 1
        horizon = self.position
        for _ in range(min(ahead, train.steps - step + 1) if train.steps else ahead):
            horizon = self._end(horizon)
        if horizon > self._issued:
            self._exchange.issue(self._prompter.prompts(range(self._issued, horizon), step - 1))
            self._issued = horizon

    def _end(self, start: int) -> int:
        """Where the batch from `start` ends: when it is full, or out of data or of tries."""
        train = self._job.train
        limit = min(self._total, start + train.max_tries * train.groups_per_step)
        number, kept = start, 0
        while kept < train.groups_per_step and number < limit:
            kept += number not in self._entries or self._entries[number].fate == "trained"
            number += 1
        return number

    def _admit(self, group: Group) -> None:
        draw = self._prompter.order[group.ticket.number]
        entry = Entry(draw, group, fate_of(group, self._job.algorithm_for(draw.row.agent)))
        self._entries[group.ticket.number] = entry
        # Pure distillation trains without its reward, but one that never works is still a fault.
        broken = group.error is not None and all(s.reward is None for s in group.samples)
        self._failures_in_a_row = self._failures_in_a_row + 1 if broken else 0
        if self._failures_in_a_row >= max(16, 2 * self._job.train.groups_per_step):
            raise Starved(f"{self._failures_in_a_row} groups in a row failed. {_cause(entry)}")


def _why_none(batch: list[Entry]) -> str:
    failed = [entry for entry in batch if entry.fate == "failed"]
    message = f"none of {len(batch)} groups in a row could be trained."
    if filtered := len(batch) - len(failed):
        message += (
            f" Dynamic sampling filtered {filtered}, whose rewards were all equal: the task is"
            " too easy or too hard for the model as it stands."
        )
    return f"{message} {len(failed)} failed. {_cause(failed[-1])}" if failed else message


def _cause(entry: Entry) -> str:
    reason = entry.group.error or "the reward returned None for too many samples"
    return f"The last, {entry.draw.row.place}: {reason}"
