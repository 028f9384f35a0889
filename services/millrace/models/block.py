"""The decoder layer of Llama and Qwen in fewer operations, each of which costs a CPU time.

Shapes: N tokens, E the hidden size, H heads, D the size of a head.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from millrace.models.attention import Call
from millrace.models.lean import down, norm, norm_backward, rms_norm

_KINDS = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")


def shorten(layers: Sequence[Any]) -> None:
    """Only passes that are given `attend` change, so the probe holds them to the plain one."""
    for layer in layers:
        kind = type(layer)
        if kind.__name__ in _KINDS and kind.__module__.startswith("transformers.models."):
            layer.forward = partial(_forward, layer, layer.forward)


def _forward(layer: Any, plain: Callable[..., Tensor], hidden: Tensor, **options: Any) -> Tensor:
    if "attend" not in options:
        return plain(hidden, **options)
    own, mlp, hidden = layer.self_attn, layer.mlp, hidden.squeeze(0)
    projected = _project(hidden, layer.input_layernorm, own.q_proj, own.k_proj, own.v_proj)
    query, key, value = (each.view(len(hidden), -1, own.head_dim) for each in projected)
    if "q_norm" in own._modules:
        query, key = own.q_norm.forward(query), own.k_norm.forward(key)
    cos, sin = _rotation(*options["position_embeddings"])
    query, key = (x.roll(own.head_dim // 2, -1).mul_(sin).addcmul_(x, cos) for x in (query, key))
    heads = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
    mixed = options["attend"](Call(own, *heads, own.scaling, vars(own).get("sliding_window"), None))
    hidden = own.o_proj.forward(mixed.flatten(1)).add_(hidden)
    gate, up = _project(hidden, layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
    return torch.add(hidden, down(mlp, gate, up))[None]


@lru_cache(maxsize=1)
def _rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Tables [N, 1, D] for all layers of a pass. The sine has the sign of the rotated half."""
    first, second = sin.transpose(0, 1).chunk(2, -1)
    return cos.transpose(0, 1), torch.cat([-first, second], -1)


def _project(hidden: Tensor, normaliser: Any, *linears: Any) -> list[Tensor]:
    """What each linear layer makes of the normalised states [N, E]."""
    if not torch.is_grad_enabled() or any(type(each) is not nn.Linear for each in linears):
        normed = norm(normaliser, hidden)
        return [each.forward(normed) for each in linears]
    apply: Any = _Projections.apply
    weights = (each.weight for each in linears)
    products = apply(hidden, normaliser.weight, normaliser.variance_epsilon, *weights)
    pairs = zip(products, linears, strict=True)
    return [product if each.bias is None else product + each.bias for product, each in pairs]


class _Projections(torch.autograd.Function):
    """Does not keep the normalised states, which the norm's backward pass makes anyway."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, scale: Tensor, epsilon: float, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(hidden, scale, *weights)
        ctx.epsilon = epsilon
        normed = rms_norm(hidden, scale, epsilon)
        return tuple(normed @ weight.T for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, scale, *weights = ctx.saved_tensors
        of_normed = gradients[0] @ weights[0]
        for gradient, weight in zip(gradients[1:], weights[1:], strict=True):
            of_normed.addmm_(gradient, weight)
        of_hidden, of_scale, normed = norm_backward(of_normed, hidden, scale, ctx.epsilon)
        normed = normed.mul_(scale).to(hidden.dtype)
        wanted = zip(gradients, ctx.needs_input_grad[3:], strict=True)
        return (
            of_hidden,
            of_scale,
            None,
            *(g.T @ normed if needed else None for g, needed in wanted),
        )
