"""From final hidden states to logits, a chunk at a time."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from millrace.models.lean import recomputed

# How many logits are widened to float32 at a time. On a CPU they stay in its cache.
_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**26


class Head:
    """The model's own forward pass with its backbone cut out.

    Whatever an architecture does to its logits (scale, bias, soft-capping) is therefore kept.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = copy.copy(model)
        self._model._modules = {**model._modules, model.base_model_prefix: _Bypass()}

    def __call__(self, hidden: Tensor) -> Tensor:
        """Logits [N, V] for hidden states [N, E]."""
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits
        return logits.squeeze(0)

    def log_softmax(self, hidden: Tensor, temperature: float) -> Tensor:
        """Float32 log-probs [N, V] at a temperature."""
        return _log_softmax(self(hidden), temperature)

    def logprobs(self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        """Entries [T] of `log_softmax`, without its table. They are sorted by row, and distinct."""
        entries: Any = _Entries
        found: Tensor = entries.apply(self(hidden), rows, tokens, temperature)
        return found


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)


class _Entries(torch.autograd.Function):
    """The logits are overwritten, with the probabilities and then with their own gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> Tensor:
        size = max(2, (_CPU_BLOCK if logits.is_cpu else _GPU_BLOCK) // logits.shape[1])
        starts = range(0, len(logits), size)
        edges = torch.searchsorted(rows, rows.new_tensor([*starts, len(logits)])).tolist()
        found = logits.new_empty(len(rows), dtype=torch.float32)
        for start, part in zip(starts, map(slice, edges, edges[1:]), strict=False):
            table = _log_softmax(block := logits.detach()[start : start + size], temperature)
            found[part] = table[rows[part] - start, tokens[part]]
            if ctx.needs_input_grad[0]:
                block.copy_(table.softmax(-1))
        ctx.save_for_backward(logits.detach(), rows, tokens, found)
        ctx.temperature = temperature
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        probs, rows, tokens, found = ctx.saved_tensors
        gradient = gradient / ctx.temperature
        totals = gradient.new_zeros(len(probs)).index_add_(0, rows, gradient)
        probs.mul_(-totals[:, None].to(probs.dtype))
        # In float32, since 1 - p of a likely token is lost when p is rounded first.
        probs[rows, tokens] = (gradient - totals[rows] * found.exp()).to(probs.dtype)
        return probs, None, None, None


def in_chunks(function: Callable[[slice], Tensor], size: int, chunk: int) -> Tensor:
    """Joins `function` over consecutive slices, holding the inner tensors of one at a time.

    The backward pass recomputes every chunk but the last, which it reaches first.
    """
    *early, last = (slice(start, min(start + chunk, size)) for start in range(0, size, chunk))
    return torch.cat([*(recomputed(function, part) for part in early), function(last)])


class _Bypass(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> BaseModelOutput:
        return _Output(last_hidden_state=inputs_embeds)

    # OPT and its kin call `self.model.decoder`.
    decoder = forward


class _Output(BaseModelOutput):
    def __getattr__(self, name: str) -> None:
        """Caches, router logits and the like, which each architecture passes on unread."""
        if name.startswith("_"):
            raise AttributeError(name)
