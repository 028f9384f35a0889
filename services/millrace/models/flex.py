"""Tree attention as one FlexAttention kernel, which skips the blocks that no query can see."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from millrace.errors import describe
from millrace.models.attention import Call, TreeAttention
from millrace.models.fusion import fused
from millrace.models.tree import Tree, build_tree

log = logging.getLogger(__name__)

_BLOCK = 128


class FlexTreeAttention:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._size, self._spare = len(tree.tokens), -len(tree.tokens) % _BLOCK
        # Nodes are padded to whole blocks with ones that see only themselves.
        alone = np.arange(self._size, self._size + self._spare) + 1
        self._ends = torch.tensor(np.r_[tree.ends, alone], dtype=torch.int32, device=device)
        self._depths = torch.tensor(np.r_[tree.depths, 0 * alone], dtype=torch.int32, device=device)
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(self, call: Call) -> Tensor:
        if call.window not in self._masks:
            self._masks[call.window] = self.block_mask(call.window)
        softcap = call.softcap or 0.0

        def cap(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (score / softcap).tanh() * softcap

        # Only CUDA compiles it with a backward pass. Elsewhere it runs densely, for tests.
        kernel: Any = fused(flex_attention) if call.query.is_cuda else flex_attention
        output: Tensor = kernel(
            *(pad(x, (0, 0, 0, self._spare))[None] for x in (call.query, call.key, call.value)),
            score_mod=cap if softcap else None,
            block_mask=self._masks[call.window],
            scale=call.scale,
            enable_gqa=True,
        )
        return output[0, :, : self._size].transpose(0, 1)

    def block_mask(self, window: int | None) -> BlockMask:
        """Made from each block's extremes, so that nothing of size N x N exists."""
        ends, depths = self._ends, self._depths
        oldest = depths - (window or 2**30)

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (depths[key] > oldest[query])

        start = torch.arange(0, len(ends), _BLOCK, device=ends.device)[:, None]
        (soonest, latest), (shallowest, deepest), (earliest, last) = (
            x.view(-1, _BLOCK).aminmax(dim=1) for x in (ends, depths, oldest)
        )
        some = (start >= start.T) & (start < latest) & (deepest > earliest[:, None])
        full = (start > start.T) & (start + _BLOCK <= soonest) & (shallowest > last[:, None])
        return BlockMask.from_kv_blocks(
            *_listed(some & ~full), *_listed(full), BLOCK_SIZE=_BLOCK, mask_mod=visible
        )


def flex_agrees(calls: list[Call], device: torch.device) -> bool:
    """Whether the kernel compiles for these layers, and gives the right values and gradients."""
    kinds = {(c.query.shape, c.key.shape, c.value.shape, c.window, c.softcap): c for c in calls}
    try:
        # Two sizes, because the second compiles the kernel for sizes in general.
        return all(_agrees(call, size, device) for call in kinds.values() for size in (150, 300))
    except Exception as error:
        log.warning("FlexAttention is not used: %s", describe(error))
        return False


def _agrees(call: Call, size: int, device: torch.device) -> bool:
    tree = build_tree([np.array([0] * size + [n] * size, np.int32) for n in (1, 2)])
    query, key, value = inputs = [
        torch.randn(len(x), 3 * size, x.shape[-1], dtype=x.dtype, device=device, requires_grad=True)
        for x in (call.query, call.key, call.value)
    ]
    call, results = replace(call, query=query, key=key, value=value), []
    for kind in (FlexTreeAttention, TreeAttention):
        with torch.enable_grad():
            output = kind(tree, device)(call).float()
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    return all((a - b).norm() <= 0.05 * b.norm() for a, b in zip(*results, strict=True))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and those first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]
