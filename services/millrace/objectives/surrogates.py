"""Per-token policy losses. Each returns the loss [T] and per-token metrics by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from millrace.objectives.example import bounded_exp
from millrace.objectives.settings import Algorithm


@dataclass(frozen=True)
class Tokens:
    """The chosen tokens of one sample, [T] each. Only `logprobs` carries gradient."""

    logprobs: Tensor
    anchor: Tensor
    advantages: Tensor

    @property
    def ratio(self) -> Tensor:
        return bounded_exp(self.logprobs - self.anchor)


Loss = tuple[Tensor, dict[str, Tensor]]
Surrogate = Callable[[Tokens, Algorithm], Loss]


def clip(tokens: Tokens, algorithm: Algorithm) -> Loss:
    return _clipped(tokens.ratio, tokens.advantages, algorithm)


def gspo(tokens: Tokens, algorithm: Algorithm) -> Loss:
    sequence = (tokens.logprobs - tokens.anchor).mean().detach()
    ratio = (sequence + (tokens.logprobs - tokens.logprobs.detach())).clamp(max=10).exp()
    return _clipped(ratio, tokens.advantages, algorithm)


def cispo(tokens: Tokens, algorithm: Algorithm) -> Loss:
    ratio = tokens.ratio.detach()
    weight = ratio.clamp(algorithm.ratio_min, algorithm.ratio_max)
    return -weight * tokens.advantages * tokens.logprobs, {"clip_fraction": weight != ratio}


def sapo(tokens: Tokens, algorithm: Algorithm) -> Loss:
    advantages = tokens.advantages
    tau = torch.full_like(advantages, algorithm.tau_neg)
    tau[advantages > 0] = algorithm.tau_pos
    p = torch.sigmoid(tau * (tokens.ratio - 1))
    return -advantages * 4 / tau * p, {"gate": 4 * p * (1 - p)}


def reinforce(tokens: Tokens, algorithm: Algorithm) -> Loss:
    return -tokens.advantages * tokens.logprobs, {"clip_fraction": torch.zeros_like(tokens.anchor)}


SURROGATES: Mapping[str, Surrogate] = {
    "clip": clip,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
    "reinforce": reinforce,
}


def _clipped(ratio: Tensor, advantages: Tensor, algorithm: Algorithm) -> Loss:
    free = -advantages * ratio
    bound = -advantages * ratio.detach().clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    loss = torch.where(bound > free, bound, free)
    if algorithm.dual_clip is not None:
        cap = -advantages * algorithm.dual_clip
        loss = torch.where((advantages < 0) & (cap < loss), cap, loss)
    return loss, {"clip_fraction": loss != free}
