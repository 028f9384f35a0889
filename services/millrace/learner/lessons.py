"""A closed batch as the trainer takes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from millrace.objectives.advantages import overlong_penalty
from millrace.objectives.example import Example
from millrace.objectives.settings import Algorithm
from millrace.vocabulary import Floats, Group, Trace


@dataclass(frozen=True, eq=False)
class Lesson:
    """A group and how to learn from it."""

    group: Group
    algorithm: Algorithm
    scopes: tuple[str, ...] = ()  # the prefixes under which its metrics are also pooled
    # Under SDPO, each sample as its self-teacher reads it, or None if it has no teacher.
    contexts: Sequence[tuple[Trace, ...] | None] | None = None


@dataclass(eq=False)
class Item:
    """One sample on its way through a step."""

    lesson: Lesson
    traces: tuple[Trace, ...]
    context: tuple[Trace, ...]
    example: Example
    teacher_states: Tensor | None = None  # [T, E], when whole distributions are compared

    @property
    def algorithm(self) -> Algorithm:
        return self.lesson.algorithm


def items_of(lesson: Lesson) -> list[Item]:
    """Unscored samples leave altogether. Masked ones stay, empty, for the group's statistics."""
    algorithm, items = lesson.algorithm, []
    contexts = lesson.contexts or [None] * len(lesson.group.samples)
    for sample, context in zip(lesson.group.samples, contexts, strict=True):
        reward = sample.reward
        if reward is not None:
            reward += overlong_penalty(
                max(trace.longest_turn for trace in sample.traces), algorithm
            )
        elif algorithm.needs_reward:
            continue
        example = Example(lesson.group.ticket.number, reward, exact(sample.logprobs))
        if algorithm.mask_truncated and sample.finish == "length":
            example.behaviour = example.behaviour[:0]
        elif sample.teacher_logprobs is not None:
            example.teacher = exact(sample.teacher_logprobs)
        example.self_taught = context is not None
        items.append(Item(lesson, sample.traces, context or (), example))
    return items


def by_algorithm(items: Sequence[Item]) -> dict[Algorithm, list[Item]]:
    found: dict[Algorithm, list[Item]] = {}
    for item in items:
        found.setdefault(item.algorithm, []).append(item)
    return found


def exact(values: Floats) -> Tensor:
    """Objectives are small, so they run in float64 on the host."""
    return torch.tensor(values, dtype=torch.float64)
