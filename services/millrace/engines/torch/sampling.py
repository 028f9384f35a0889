"""Drawing tokens from logits with random numbers that the caller supplies."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256


def draw(
    logits: Tensor, temperatures: list[float], rows: Tensor, uniforms: list[float]
) -> tuple[Tensor, Tensor]:
    """Tokens [N] and their log-probs [N], each from a row of logits [U, V] and a uniform number.

    Inverts the cumulative distribution in two stages, blocks and then tokens, so that the long
    sum is short and in float64. Temperature 0 takes the likeliest token, with its raw log-prob.
    """
    logits = logits.float()
    if any(temperature not in (0, 1) for temperature in temperatures):
        logits = logits / logits.new_tensor([each or 1 for each in temperatures])[:, None]
    probs = logits.softmax(-1)
    spare = -probs.shape[1] % _BLOCK
    blocks = (pad(probs, (0, spare)) if spare else probs).view(len(probs), -1, _BLOCK)
    masses = blocks.sum(-1)
    if not masses.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    block, rest = _invert(masses[rows], logits.new_tensor(uniforms, dtype=torch.float64))
    tokens = block * _BLOCK + _invert(blocks[rows, block], rest)[0]
    if 0 in temperatures:
        tokens = tokens.where(logits.new_tensor(temperatures)[rows] > 0, probs.argmax(-1)[rows])
    return tokens, probs[rows, tokens].log()


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The bin [N] of masses [N, B] in which each number falls, and how far into that bin."""
    masses = masses.double()
    edges = masses.cumsum(-1)
    target = uniforms.clamp(0, 1 - 1e-12)[:, None] * edges[:, -1:]
    found = torch.searchsorted(edges, target, right=True)
    rest = 1 - (edges.gather(1, found) - target) / masses.gather(1, found)
    return found[:, 0], rest[:, 0]
