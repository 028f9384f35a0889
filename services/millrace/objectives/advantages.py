"""From the rewards of a closed batch to an advantage for every token."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from millrace.objectives.example import Example, need
from millrace.objectives.settings import Algorithm


@dataclass(frozen=True)
class Outcomes:
    """The G scored samples of one group."""

    rewards: Tensor  # [G]
    lengths: Tensor  # [G]

    @property
    def centred(self) -> Tensor:
        """Rewards minus their mean: exactly zero when all are equal, with no rounding residue."""
        shifted = self.rewards - self.rewards[0]
        return shifted - shifted.mean()


Estimator = Callable[[Outcomes, Algorithm], Tensor]


def grpo(group: Outcomes, algorithm: Algorithm) -> Tensor:
    centred = group.centred
    return centred / (centred.std() + algorithm.eps) if centred.any() else centred


def dr_grpo(group: Outcomes, algorithm: Algorithm) -> Tensor:
    return group.centred


def rloo(group: Outcomes, algorithm: Algorithm) -> Tensor:
    size = len(group.rewards)
    return group.centred * size / max(size - 1, 1)


ESTIMATORS: Mapping[str, Estimator] = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}


def advantages(
    batch: Sequence[Example],
    algorithm: Algorithm,
    estimators: Mapping[str, Estimator] = ESTIMATORS,
) -> list[Tensor]:
    """One tensor [T] an example. Under `opd`, only the part that comes from the reward."""
    match algorithm.estimator:
        case "reinforce_pp":
            return whiten([returns(example, algorithm) for example in batch])
        case "reinforce_pp_baseline":
            return whiten(_by_group(batch, algorithm, dr_grpo))
        case "opd":
            outcome = _by_group(batch, algorithm, estimators[algorithm.outcome_estimator])
            return [algorithm.outcome_weight * values for values in outcome]
        case name:
            return _by_group(batch, algorithm, estimators[name])


def opd(example: Example, logprobs: Tensor, algorithm: Algorithm) -> Tensor:
    """The distillation signal [T], given the current log-probs [T]."""
    student = need(example.proximal) if algorithm.anchor == "proximal" else logprobs.detach()
    signal = need(example.teacher) - student
    bound = algorithm.advantage_clip
    return signal if bound is None else signal.clamp(-bound, bound)


def returns(example: Example, algorithm: Algorithm) -> Tensor:
    """REINFORCE++ returns [T]: the KL still to come and the final reward, discounted."""
    earned = torch.zeros_like(example.behaviour)
    if example.reward is None or not len(example):
        return earned
    if algorithm.kl_coef:
        policy = example.behaviour if example.proximal is None else example.proximal
        earned -= algorithm.kl_coef * (policy - need(example.reference))
    earned[-1] += example.reward
    backwards = accumulate(earned.flip(0).tolist(), lambda to, now: now + algorithm.gamma * to)
    return earned.new_tensor(list(backwards)).flip(0)


def whiten(values: list[Tensor]) -> list[Tensor]:
    """To zero mean and unit (biased) variance over all tokens together."""
    pooled = torch.cat(values)
    if not len(pooled):
        return values
    centred = pooled - pooled[0]
    centred -= centred.mean()
    whitened = centred / centred.square().mean().clamp(min=1e-8).sqrt()
    return list(whitened.split_with_sizes([len(each) for each in values]))


def overlong_penalty(length: int, algorithm: Algorithm) -> float:
    """What DAPO adds to the reward of a sample that runs into the end of its budget."""
    if algorithm.overlong is None or algorithm.max_length is None:
        return 0.0
    buffer = algorithm.overlong.buffer
    overrun = (length - (algorithm.max_length - buffer)) / buffer
    return -algorithm.overlong.factor * min(max(overrun, 0.0), 1.0)


def _by_group(batch: Sequence[Example], algorithm: Algorithm, estimator: Estimator) -> list[Tensor]:
    groups = defaultdict(list)
    for example in batch:
        if example.reward is not None:
            groups[example.group].append(example)
    found: dict[Example, float] = {}
    for members in groups.values():
        outcomes = Outcomes(
            rewards=torch.tensor([member.reward for member in members], dtype=torch.float64),
            lengths=torch.tensor([len(member) for member in members], dtype=torch.float64),
        )
        found.update(zip(members, estimator(outcomes, algorithm).tolist(), strict=True))
    return [torch.full_like(example.behaviour, found.get(example, 0.0)) for example in batch]
