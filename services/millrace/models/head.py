"""From final hidden states to logits, a chunk at a time."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput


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
        logits = self(hidden).float()
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def in_chunks(function: Callable[[slice], Tensor], size: int, chunk: int) -> Tensor:
    """Joins `function` over consecutive slices, holding the inner tensors of one at a time.

    The backward pass recomputes every chunk but the last, which it reaches first.
    """
    *early, last = (slice(start, min(start + chunk, size)) for start in range(0, size, chunk))
    if not torch.is_grad_enabled():
        return torch.cat([function(part) for part in (*early, last)])
    kept = [checkpoint(function, p, use_reentrant=False, preserve_rng_state=False) for p in early]
    return torch.cat([*kept, function(last)])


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
