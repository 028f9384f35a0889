"""Attention over a tree of tokens, reached through the attention interface of `transformers`.

Shapes: H query heads, K key heads, N tokens, D the size of a head.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from millrace.models.lean import recomputed
from millrace.models.tree import Tree

IMPLEMENTATION = "millrace"
_KEPT_WEIGHTS = 3 * 2**17  # for each head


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
        keys = [
            np.r_[np.flatnonzero(tree.ends[:start] > start), start : min(start + self._block, size)]
            for start in range(0, size, self._block)
        ]
        self._sizes = [len(nodes) for nodes in keys]
        # A CPU would keep the weights, which can be a third of all that a layer keeps.
        many = sum(self._sizes) * self._block > _KEPT_WEIGHTS
        self._recomputes = device.type == "cpu" and many and not self._deep
        self._all_keys = torch.from_numpy(np.concatenate(keys)).to(device)
        self._keys = self._all_keys.split_with_sizes(self._sizes)
        self._queries = torch.arange(size, device=device)[:, None].split(self._block)
        self._depths = torch.from_numpy(tree.depths).to(device)
        self._ends = torch.from_numpy(tree.ends).to(device)
        self._biases: dict[int | None, list[Tensor]] = {}

    def __call__(self, call: Call) -> Tensor:
        tensors = call.query, call.key, call.value
        if self._recomputes:
            return recomputed(self._attend, *tensors, _bare(call))
        return self._attend(*tensors, call)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        queries = query.split(self._block, 1)
        if self._deep:
            # Each block's keys and mask are made again for the backward pass: kept, they would
            # grow with the square of the depth.
            outputs = [
                recomputed(self._lean, index, block, key, value, _bare(call))
                for index, block in enumerate(queries)
            ]
        else:
            if call.window not in self._biases:
                self._biases[call.window] = [self._bias(i, call) for i in range(len(queries))]
            keys, values = (
                x.index_select(1, self._all_keys).split_with_sizes(self._sizes, 1)
                for x in (key, value)
            )
            blocks = zip(queries, keys, values, self._biases[call.window], strict=True)
            outputs = [attend_block(*block, call) for block in blocks]
        return torch.cat([output.transpose(0, 1) for output in outputs])

    def _lean(self, index: int, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        key, value = (x.index_select(1, self._keys[index]) for x in (key, value))
        return attend_block(query, key, value, self._bias(index, call), call)

    def _bias(self, index: int, call: Call) -> Tensor:
        query, key = self._queries[index], self._keys[index]
        visible = (key <= query) & (query < self._ends[key])
        if call.window is not None:
            visible &= self._depths[query] - call.window < self._depths[key]
        return bias_from(visible, call.query.dtype)


def _bare(call: Call) -> Call:
    """The call's settings without its tensors, which a checkpoint would otherwise keep alive."""
    empty = call.query.new_empty(0)
    return replace(call, query=empty, key=empty, value=empty)


def attend_block(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, call: Call) -> Tensor:
    heads = len(query)
    # Three times as fast as the CPU's fused kernel, while the scores are few enough to keep.
    if call.softcap or (query.is_cpu and query.dtype == torch.bfloat16 and bias.shape[1] <= 1024):
        folded = query.reshape(len(key), -1, query.shape[-1])
        weights = attention_weights((folded @ key.mT).view(heads, *bias.shape), bias, call)
        return (weights.view(len(key), -1, bias.shape[1]) @ value).view(heads, len(bias), -1)
    # On CUDA, grouped heads together with a mask would select the slowest kernel.
    if query.is_cuda:
        key, value = (x.repeat_interleave(heads // len(x), 0) for x in (key, value))
    return scaled_dot_product_attention(
        query[None], key[None], value[None], bias, scale=call.scale, enable_gqa=len(key) < heads
    )[0]
