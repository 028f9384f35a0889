"""From final hidden states to logits, a chunk at a time."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from millrace.models.fusion import fused
from millrace.models.lean import recomputed

# How many logits are widened to float32 at a time. On a CPU they stay in its cache.
_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**26
_SLICE = 2048  # tokens of the vocabulary


class Head:
    """The model's own forward pass with its backbone cut out.

    Whatever an architecture does to its logits (scale, bias, soft-capping) is therefore kept.
    """

    def __init__(self, model: PreTrainedModel, compiled: bool = False) -> None:
        self._log_sum = fused(_log_sum) if compiled else _log_sum_in_blocks
        self._model = copy.copy(model)
        self._model._modules = {**model._modules, model.base_model_prefix: _Bypass()}
        self._linear: Any = model.get_output_embeddings()
        self._sliced: Callable[[Tensor], Sequence[Tensor]] | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        """Logits [N, V] for hidden states [N, E]."""
        first, *rest = self._slices(hidden)
        return torch.cat([first, *rest], 1) if rest else first

    @torch.no_grad()
    def train_in_slices(self, totals: Mapping[Tensor, Tensor]) -> None:
        """Whole, the logits and the weight's gradient would fit no gap in a CPU's heap.

        Acts if the logits are a bare product. `totals` has each trained parameter's gradient.
        """
        linear = self._linear
        if type(linear) is nn.Linear and linear.bias is None and linear.weight in totals:
            large = linear.weight.new_full((1, linear.in_features), 1000)  # so that a cap shows
            if torch.equal(self(large), linear(large[None])[0]):
                self._sliced = partial(_Slices.apply, linear.weight, totals[linear.weight])

    def log_softmax(self, hidden: Tensor, temperature: float) -> Tensor:
        """Float32 log-probs [N, V] at a temperature."""
        return _tempered(self(hidden), temperature).log_softmax(-1)

    def logprobs(self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        """Entries [T] of `log_softmax`, without its table. They must be distinct."""
        entries: Any = _Entries
        found: Tensor = entries.apply(
            rows, tokens, temperature, self._log_sum, *self._slices(hidden)
        )
        return found

    def _slices(self, hidden: Tensor) -> Sequence[Tensor]:
        """The columns of the logits, in equal parts but for the last."""
        if self._sliced:
            return self._sliced(hidden)
        return [self._model(inputs_embeds=hidden[None], use_cache=False).logits.squeeze(0)]


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


class _Slices(torch.autograd.Function):
    """A linear layer's outputs in slices. The weight's gradient goes straight into `total`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(weight, hidden)
        ctx.total = total
        return tuple(hidden @ part.T for part in weight.split(_SLICE))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        weight, hidden = ctx.saved_tensors
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        parts = zip(gradients, weight.split(_SLICE), ctx.total.split(_SLICE), strict=True)
        for gradient, part, total in parts:
            total.add_(gradient.T @ hidden)
            of_hidden.add_(gradient @ part)
        return None, None, of_hidden.to(hidden.dtype)


class _Entries(torch.autograd.Function):
    """Each of S slices of the logits is overwritten: with its own softmax, then its gradient."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, tokens: Tensor, temperature: float, log_sum: Any, *slices: Tensor
    ) -> Tensor:
        width, slices = slices[0].shape[1], tuple(each.detach() for each in slices)
        ctx.places = [(tokens // width == n).nonzero()[:, 0] for n in range(len(slices))]
        columns, found = tokens % width, torch.empty_like(rows, dtype=torch.float64)
        for logits, own in zip(slices, ctx.places, strict=True):
            found[own] = _tempered(logits[rows[own], columns[own]], temperature).double()
        keep = any(ctx.needs_input_grad)
        sums = torch.stack([log_sum(each, temperature, keep) for each in slices])  # [S, N]
        whole = sums.logsumexp(0)
        found = (found - whole[rows]).float()
        ctx.save_for_backward(rows, columns, found, (sums - whole).exp().float(), *slices)
        ctx.temperature = temperature
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, found, shares, *slices = ctx.saved_tensors
        gradient = gradient / ctx.temperature
        totals = gradient.new_zeros(shares.shape[1]).index_add_(0, rows, gradient)
        # In float32, since 1 - p of a likely token is lost when p is rounded first.
        chosen = (gradient - totals[rows] * found.exp()).to(slices[0].dtype)
        for probs, share, own in zip(slices, shares, ctx.places, strict=True):
            probs.mul_((-totals * share)[:, None].to(probs.dtype))
            probs[rows[own], columns[own]] = chosen[own]
        return None, None, None, None, *slices


def _log_sum(logits: Tensor, temperature: float, overwrite: bool) -> Tensor:
    """Each row's log-sum-exp in float64. Softmax is one fused pass, and its peak tells the sum."""
    wide = _tempered(logits, temperature)
    probs = wide.softmax(-1)
    sums = wide.amax(-1).double() - probs.amax(-1).double().log()
    if overwrite:
        logits.copy_(probs)
    return sums


def _log_sum_in_blocks(logits: Tensor, temperature: float, overwrite: bool) -> Tensor:
    size = max(2, (_CPU_BLOCK if logits.is_cpu else _GPU_BLOCK) // logits.shape[1])
    return torch.cat([_log_sum(block, temperature, overwrite) for block in logits.split(size)])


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
