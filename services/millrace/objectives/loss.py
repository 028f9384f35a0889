"""The loss of one sample, scaled so that the samples of an optimizer step simply add up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from millrace.objectives import advantages
from millrace.objectives.example import Example, bounded_exp, need
from millrace.objectives.settings import Algorithm, Correction, Kl
from millrace.objectives.surrogates import SURROGATES, Loss, Surrogate, Tokens


@dataclass(frozen=True)
class Totals:
    """The denominators of a whole optimizer step, however it is split."""

    samples: int
    tokens: int
    self_taught_tokens: int

    @classmethod
    def of(cls, step: Sequence[Example]) -> "Totals":
        return cls(
            samples=sum(len(example) > 0 for example in step),
            tokens=sum(len(example) for example in step),
            self_taught_tokens=sum(len(example) for example in step if example.self_taught),
        )


def example_loss(
    example: Example,
    logprobs: Tensor,
    algorithm: Algorithm,
    totals: Totals,
    divergence: Tensor | None = None,
    surrogates: Mapping[str, Surrogate] = SURROGATES,
) -> Loss:
    """The example's scalar share of the step's loss, and per-token metrics.

    `logprobs` [T] are the current ones. `divergence` [T] is that from the self-teacher, under
    the forms of SDPO that compare whole distributions.
    """
    total = logprobs[:0].sum()
    if not len(example):
        return total, {}

    def reduce(losses: Tensor, tokens: int = totals.tokens) -> Tensor:
        denominators = {
            "token_mean": tokens,
            "seq_mean": totals.samples * len(example),
            "constant": totals.samples * (algorithm.max_length or 0),
        }
        return losses.sum() / denominators[algorithm.reduction]

    anchor = _anchor(example, logprobs, algorithm)
    ratio = bounded_exp(logprobs - anchor)
    weight = correction_weight(anchor - example.behaviour, algorithm.correction)
    metrics: dict[str, Tensor] = {}
    if algorithm.policy_weight:
        tokens = Tokens(logprobs, anchor, _advantages(example, logprobs, algorithm))
        losses, metrics = surrogates[algorithm.surrogate](tokens, algorithm)
        total = total + algorithm.policy_weight * reduce(weight * losses)
    if algorithm.kl is not None:
        kl = reference_kl(logprobs - need(example.reference), ratio, algorithm.kl)
        total = total + algorithm.kl.coef * reduce(kl)
    if example.self_taught:
        if divergence is None:
            divergence = (logprobs.detach() - need(example.teacher)) * logprobs
        if algorithm.is_clip is not None:
            divergence = ratio.detach().clamp(max=algorithm.is_clip) * divergence
        distilled = reduce(weight * divergence, totals.self_taught_tokens)
        total = total + algorithm.distill_weight * distilled
    return total, {**metrics, "correction_weight": weight, **_gaps(example, logprobs.detach())}


def is_dead(example: Example, algorithm: Algorithm) -> bool:
    """Whether loss and gradient are zero whatever the log-probs, so that no pass is needed."""
    if not len(example):
        return True
    if algorithm.distils or algorithm.kl is not None or example.self_taught:
        return False
    if not algorithm.policy_weight:
        return True
    return algorithm.surrogate in SURROGATES and not need(example.advantages).any()


def correction_weight(log_ratio: Tensor, correction: Correction | None) -> Tensor:
    """The off-policy weight [T], from the anchor's log-probs minus the sampler's [T]."""
    if correction is None:
        return torch.ones_like(log_ratio)
    ratio = bounded_exp(log_ratio)
    if correction.kind == "truncate":
        return ratio.clamp(correction.low, correction.high)
    judged = ratio if correction.kind == "mask" else ratio.log().mean().exp()
    return torch.where((correction.low <= judged) & (judged <= correction.high), ratio, 0.0)


def reference_kl(log_ratio: Tensor, ratio: Tensor, kl: Kl) -> Tensor:
    """A KL estimate [T], from the current log-probs minus the reference's [T]."""
    if kl.estimator == "k2":
        return log_ratio.square() / 2
    return _k3(log_ratio).clamp(max=10) if kl.estimator == "k3" else ratio * _k3(log_ratio)


def _k3(log_ratio: Tensor) -> Tensor:
    return bounded_exp(-log_ratio) - 1 + log_ratio.clamp(-20, 20)


def _anchor(example: Example, logprobs: Tensor, algorithm: Algorithm) -> Tensor:
    if algorithm.anchor == "proximal":
        return need(example.proximal)
    return example.behaviour if algorithm.anchor == "behaviour" else logprobs.detach()


def _advantages(example: Example, logprobs: Tensor, algorithm: Algorithm) -> Tensor:
    if not algorithm.distils:
        return need(example.advantages)
    signal = advantages.opd(example, logprobs, algorithm)
    return signal if example.advantages is None else signal + example.advantages


def _gaps(example: Example, current: Tensor) -> dict[str, Tensor]:
    """How far the learner is from the sampler, the reference and the teacher."""
    learner = current if example.proximal is None else example.proximal
    gaps = {
        "sampler_gap": (example.behaviour - learner).abs(),
        "sampler_kl": _k3(example.behaviour - learner),
    }
    if example.reference is not None:
        gaps["reference_kl"] = _k3(learner - example.reference)
    if example.teacher is not None:
        gaps["teacher_kl"] = learner - example.teacher
    return gaps
