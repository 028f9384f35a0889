"""The decoder layer of Llama and Qwen in fewer operations, or as two compiled halves.

Shapes: N tokens, E the hidden size, H heads, D the size of a head.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from millrace.models.attention import Call
from millrace.models.fusion import fused
from millrace.models.lean import by_hand, down, norm_backward, rms_norm

_KINDS = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")


def shorten(layers: Sequence[Any], compiled: bool = False) -> list[Any]:
    """Returns the layers of other kinds. Only passes that are given `attend` change."""
    halves = (fused(_before), fused(_after)) if compiled else (_before, _after)
    others = []
    for layer in layers:
        kind = type(layer)
        if kind.__name__ in _KINDS and kind.__module__.startswith("transformers.models."):
            layer.forward = partial(_forward, layer, layer.forward, *halves)
        else:
            others.append(layer)
    return others


def _forward(
    layer: Any,
    plain: Callable[..., Tensor],
    before: Any,
    after: Any,
    hidden: Tensor,
    **options: Any,
) -> Tensor:
    if "attend" not in options:
        return plain(hidden, **options)
    own, hidden = layer.self_attn, hidden.squeeze(0)
    query, key, value = before(layer, hidden, *_rotation(*options["position_embeddings"]))
    call = Call(own, query, key, value, own.scaling, vars(own).get("sliding_window"), None)
    outputs: Tensor = after(layer, hidden, options["attend"](call).flatten(1))
    return outputs[None]


def _before(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Queries, keys and values [H, N, D] of states [N, E]."""
    own = layer.self_attn
    projected = _project(hidden, layer.input_layernorm, own.q_proj, own.k_proj, own.v_proj)
    query, key, value = (each.view(len(hidden), -1, own.head_dim) for each in projected)
    if "q_norm" in own._modules:
        query, key = own.q_norm.forward(query), own.k_norm.forward(key)
    query, key = (x.roll(own.head_dim // 2, -1).mul_(sin).addcmul_(x, cos) for x in (query, key))
    return [each.transpose(0, 1) for each in (query, key, value)]


def _after(layer: Any, hidden: Tensor, mixed: Tensor) -> Tensor:
    """The layer's outputs, from its inputs [N, E] and what attention made of them [N, H D]."""
    mlp, hidden = layer.mlp, layer.self_attn.o_proj.forward(mixed).add_(hidden)
    gate, up = _project(hidden, layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
    return torch.add(hidden, down(mlp, gate, up))


@lru_cache(maxsize=1)
def _rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Tables [N, 1, D] for all layers of a pass. The sine has the sign of the rotated half."""
    first, second = sin.transpose(0, 1).chunk(2, -1)
    return cos.transpose(0, 1), torch.cat([-first, second], -1)


def _project(hidden: Tensor, normaliser: Any, *linears: Any) -> list[Tensor]:
    """What each linear layer makes of the normalised states [N, E]."""
    if not by_hand(*linears):
        normed = normaliser.forward(hidden)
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
