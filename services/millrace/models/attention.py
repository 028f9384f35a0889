"""Attention over a tree of tokens, reached through the attention interface of `transformers`.

Shapes: H query heads, K key heads, N tokens, D the size of a head.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from millrace.models.lean import recomputed
from millrace.models.tree import Nodes, Tree

IMPLEMENTATION = "millrace"
_KEY_MULTIPLE = 32


@dataclass(frozen=True)
class Call:
    """What one layer asks of attention."""

    layer: nn.Module
    query: Tensor  # [H, N, D]
    key: Tensor  # [K, N, D]
    value: Tensor  # [K, N, D]
    scale: float
    window: int | None
    softcap: float | None


Attend = Callable[[Call], Tensor]  # returns [N, H, D]


def _dispatch(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """Hands each layer's call to the `attend` keyword that the model's forward was given."""
    if options.get("s_aux") is not None or options.get("position_bias") is not None:
        raise NotImplementedError("attention sinks and position biases")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window, softcap = options.get("sliding_window"), options.get("softcap")
    call = Call(layer, query[0], key[0], value[0], scale, window, softcap)
    return options["attend"](call)[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attention_weights(products: Tensor, bias: Tensor, call: Call) -> Tensor:
    """From the products of queries and keys, for where the fused kernels are slow or unable."""
    if call.softcap is None:
        return torch.add(bias, products, alpha=call.scale).softmax(-1)
    capped = (products.float() * (call.scale / call.softcap)).tanh() * call.softcap
    return (capped + bias).softmax(-1).to(products.dtype)


def bias_from(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """An additive mask. It is finite, so that a query that sees nothing gives no NaN."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -1e30)


class TreeAttention:
    """Each node attends to itself and its ancestors.

    Queries are taken in blocks of consecutive nodes. In depth-first order a block needs only its
    own keys and those above its first node, so the cost follows depth, not the size of the pack.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        size, self._deep = len(tree.tokens), tree.depths.max() > 1024
        self._block = 1024 if device.type != "cpu" else 512 if self._deep else 128
        keys = [_keys(tree, start, start + self._block) for start in range(0, size, self._block)]
        joined = torch.from_numpy(np.concatenate(keys)).to(device)
        self._keys = joined.split_with_sizes([len(nodes) for nodes in keys])
        self._queries = torch.arange(size, device=device)[:, None].split(self._block)
        self._depths = torch.from_numpy(tree.depths).to(device)
        self._ends = torch.from_numpy(tree.ends).to(device)
        self._biases: dict[int | None, list[Tensor]] = {}

    def __call__(self, call: Call) -> Tensor:
        # Otherwise each block's `index_select` would copy all of them first.
        key, value = call.key.contiguous(), call.value.contiguous()
        query, bare = call.query, _bare(call)
        if self._deep or call.softcap:
            # Each block's mask is made anew: kept, they would grow with the square of the depth.
            blocks = enumerate(query.split(self._block, 1))
            return torch.cat([recomputed(self._block_of, *b, key, value, bare) for b in blocks])
        if call.window not in self._biases:
            self._biases[call.window] = [self._bias(i, call) for i in range(len(self._keys))]
        attend: Any = _Blocks.apply
        found: Tensor = attend(query, key, value, self._keys, self._biases[call.window], bare)
        return found

    def _block_of(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, call: Call
    ) -> Tensor:
        return _attend_to(self._keys[index], query, key, value, self._bias(index, call), call)

    def _bias(self, index: int, call: Call) -> Tensor:
        query, key = self._queries[index], self._keys[index]
        visible = (key <= query) & (query < self._ends[key])
        if call.window is not None:
            visible &= self._depths[query] - call.window < self._depths[key]
        return bias_from(visible, call.query.dtype)


def _keys(tree: Tree, start: int, stop: int) -> Nodes:
    """What a block's queries see, rounded up with what they do not, so that shapes come back."""
    seen = tree.ends > start
    seen[stop:] = False
    seen[np.flatnonzero(~seen)[: -seen.sum() % _KEY_MULTIPLE]] = True
    return np.flatnonzero(seen)


class _Blocks(torch.autograd.Function):
    """Keeps only its inputs. The weights would be a quarter of all that a layer keeps."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        nodes: Sequence[Tensor],
        biases: Sequence[Tensor],
        call: Call,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.blocks = nodes, biases, call
        blocks = zip(nodes, query.split(len(biases[0]), 1), biases, strict=True)
        return torch.cat([_attend_to(n, q, key, value, bias, call) for n, q, bias in blocks])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), (nodes, biases, call) = ctx.saved_tensors, ctx.blocks
        of_query, of_key, of_value = [], key.new_zeros(key.shape), value.new_zeros(value.shape)
        queries, gradients = (x.split(len(biases[0]), 1) for x in (query, gradient.transpose(0, 1)))
        for own, bias, *pair in zip(nodes, biases, queries, gradients, strict=True):
            folded, of_output = (x.reshape(len(key), -1, x.shape[-1]) for x in pair)
            keys, values = key.index_select(1, own), value.index_select(1, own)
            weights = _folded_weights(folded, keys, bias, call)
            of_scores = torch._softmax_backward_data(of_output @ values.mT, weights, -1, key.dtype)
            of_query.append((of_scores @ keys).view(pair[0].shape))
            of_key.index_add_(1, own, of_scores.mT @ folded)
            of_value.index_add_(1, own, weights.mT @ of_output)
        scaled = torch.cat(of_query, 1).mul_(call.scale), of_key.mul_(call.scale)
        return *scaled, of_value, None, None, None


def _attend_to(
    nodes: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, call: Call
) -> Tensor:
    key, value = key.index_select(1, nodes), value.index_select(1, nodes)
    # Faster than the CPU's fused kernel while the scores are few, if each shape comes back.
    unfused = query.is_cpu and query.dtype == torch.bfloat16 and len(nodes) <= 1024
    attend = _attend_unfused if unfused else attend_block
    return attend(query, key, value, bias, call).transpose(0, 1)


def _attend_unfused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, call: Call) -> Tensor:
    weights = _folded_weights(query.reshape(len(key), -1, query.shape[-1]), key, bias, call)
    return (weights @ value).view(len(query), len(bias), -1)


def _folded_weights(folded: Tensor, key: Tensor, bias: Tensor, call: Call) -> Tensor:
    """For queries [K, H N / K, D], in which those that share a key head stand together."""
    products = folded @ key.mT
    return attention_weights(products.view(-1, *bias.shape), bias, call).view_as(products)


def _bare(call: Call) -> Call:
    """The call's settings without its tensors, which a checkpoint would otherwise keep alive."""
    empty = call.query.new_empty(0)
    return replace(call, query=empty, key=empty, value=empty)


def attend_block(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, call: Call) -> Tensor:
    if call.softcap:
        return _attend_unfused(query, key, value, bias, call)
    heads = len(query)
    # On CUDA, grouped heads together with a mask would select the slowest kernel.
    if query.is_cuda:
        key, value = (x.repeat_interleave(heads // len(x), 0) for x in (key, value))
    return scaled_dot_product_attention(
        query[None], key[None], value[None], bias, scale=call.scale, enable_gqa=len(key) < heads
    )[0]
