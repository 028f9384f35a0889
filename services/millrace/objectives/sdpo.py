"""Self-distillation: what the self-teacher is shown, and how it is compared with the student."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from millrace.objectives.settings import Algorithm


class Hint(NamedTuple):
    demonstration: int | None  # a sibling's index in the group
    feedback: str | None


def hints(
    rewards: Sequence[float | None], feedback: Sequence[str | None], algorithm: Algorithm
) -> list[Hint]:
    """One hint for each sample of a group. No sample is its own demonstration."""
    successes = {
        index: reward
        for index, reward in enumerate(rewards)
        if reward is not None and reward >= algorithm.success_threshold
    }
    candidates = []
    if algorithm.demonstration == "first_other":
        candidates = list(successes)
    elif algorithm.demonstration == "best" and successes:
        candidates = [max(successes, key=successes.__getitem__)]
    found = []
    for index, text in enumerate(feedback):
        sibling = next((other for other in candidates if other != index), None)
        wanted = {"always": True, "fallback": sibling is None, "never": False}[algorithm.feedback]
        found.append(Hint(sibling, text if wanted and text and text.strip() else None))
    return found


def divergence(student: Tensor, teacher: Tensor, algorithm: Algorithm) -> Tensor:
    """The `topk` or `full` divergence [T] between two log-softmax outputs [T, V]."""
    teacher = teacher.detach()
    if algorithm.divergence == "topk":
        student, likeliest = student.topk(min(algorithm.top_k, student.shape[-1]))
        student = _complete(student, algorithm.tail)
        teacher = _complete(teacher.gather(-1, likeliest), algorithm.tail)
    alpha = algorithm.alpha
    if alpha == 1:
        return _kl(student, teacher)
    if alpha == 0:
        return _kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-alpha), teacher + math.log(alpha))
    return (1 - alpha) * _kl(student, mixture) + alpha * _kl(teacher, mixture)


def follow(teacher: Tensor, student: Tensor, rate: float) -> None:
    """Moves an EMA teacher's weights, in place, toward the student's."""
    teacher.lerp_(student, rate)


def _complete(logprobs: Tensor, tail: bool) -> Tensor:
    """Makes the top k [T, K] a distribution, with one more bucket or by renormalising."""
    # The tail is a small difference from 1, which float32 cannot resolve.
    logprobs = logprobs.double()
    mass = logprobs.logsumexp(-1, keepdim=True)
    if not tail:
        return logprobs - mass
    return torch.cat([logprobs, (-mass.clamp(max=-1e-7).expm1()).log()], -1)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(-1)
