"""The keys and values of episodes' last turns, so that the next computes only what is new.

Shapes: K key heads, L tokens, D the size of a head, E the hidden size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from millrace.engines.protocol import Request
from millrace.models.attention import Call, attend_block, bias_from
from millrace.models.policy import Policy
from millrace.vocabulary import Ids


@dataclass(frozen=True, eq=False)
class Past:
    tokens: Ids  # [L]
    layers: dict[nn.Module, list[Tensor]]  # keys and values, [K, L or more, D] each


class Histories:
    """Holds at most `room` tokens, each for as long as its episode lives."""

    def __init__(self, room: int) -> None:
        self._room, self._kept = room, WeakKeyDictionary[object, Past]()

    @property
    def size(self) -> int:
        return sum(len(past.tokens) for past in list(self._kept.values()))

    def keep(self, request: Request, tokens: Ids, make: Callable[[], Past]) -> None:
        if self.size + len(tokens) <= self._room:
            self._kept[request.episode] = make()

    def take(self, request: Request) -> Past | None:
        """What is known of the prompt, if that saves more than sharing it with others could."""
        if request.episode is None or not (past := self._kept.pop(request.episode, None)):
            return None
        size = min(len(past.tokens), len(request.tokens) - 1)
        known = int(np.r_[past.tokens[:size] != request.tokens[:size], True].argmax())
        whole = known == len(past.tokens)
        return Past(past.tokens[:known], past.layers) if whole or 2 * known > size else None

    def clear(self) -> None:
        self._kept.clear()


def extend(
    policy: Policy,
    prompts: Sequence[Ids],
    pasts: Sequence[Past],
    stores: Callable[[Call], Sequence[Sequence[Tensor]]],
) -> Tensor:
    """Computes each prompt from where its past ends, and returns the last state [E] of each.

    `stores` gives, for each prompt, the keys and values [K, L or more, D] to be filled.
    """
    spans = [(len(past.tokens), len(prompt)) for prompt, past in zip(prompts, pasts, strict=True)]
    edges = np.cumsum([0, *(stop - start for start, stop in spans)])
    biases: dict[tuple[int, int | None], Tensor] = {}

    def bias(index: int, window: int | None) -> Tensor:
        if (index, window) not in biases:
            places = torch.arange(spans[index][1], device=policy.device)
            distance = places[spans[index][0] :, None] - places
            visible = (distance >= 0) & (distance < (window or len(places)))
            biases[index, window] = bias_from(visible, policy.dtype)
        return biases[index, window]

    def attend(call: Call) -> Tensor:
        outputs = []
        for index, (pair, past, (start, stop)) in enumerate(
            zip(stores(call), pasts, spans, strict=True)
        ):
            own, earlier = slice(edges[index], edges[index + 1]), past.layers.pop(call.layer)
            for store, old, new in zip(pair, earlier, (call.key, call.value), strict=True):
                store[:, :start], store[:, start:stop] = old[:, :start], new[:, own]
            key, value = (store[:, :stop] for store in pair)
            outputs.append(
                attend_block(call.query[:, own], key, value, bias(index, call.window), call)
            )
        return torch.cat(outputs, 1).transpose(0, 1)

    tokens = np.concatenate(
        [prompt[start:] for prompt, (start, _) in zip(prompts, spans, strict=True)]
    )
    positions = np.concatenate([np.arange(*span) for span in spans])
    return policy.run(tokens.astype(np.int64), positions, attend)[policy.tensor(edges[1:] - 1)]
