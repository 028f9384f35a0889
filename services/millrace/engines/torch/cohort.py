"""The keys and values of samples that were admitted together, and so advance in step.

A prompt's keys are stored once and shared by its group; each sample stores only its own tokens.
Room for those is made a few at a time, and what is not yet written is masked.

Shapes: B live samples, P prompts, L the longest prompt, T the room for sampled tokens, K key heads,
R query heads for each key head, D the size of a head, E the hidden size, W the largest group.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from millrace.engines.protocol import Request
from millrace.engines.torch.branch import Branch, twins
from millrace.engines.torch.history import Histories, Past, extend
from millrace.models.attention import Call, attention_weights, bias_from
from millrace.models.policy import Policy
from millrace.models.tree import build_tree
from millrace.vocabulary import Ids

_FEW = 4  # twins, which cost less to compute than to leave out
_RESERVE = 128  # tokens of room for growth, which spares the heap the gaps of outgrown stores


def cache_tokens(requests: Sequence[Request]) -> int:
    """How many tokens a cohort of these requests may come to hold."""
    samples = sum(len(request.seeds) for request in requests)
    longest = max(len(request.tokens) for request in requests)
    return len(requests) * longest + samples * max(request.max_tokens for request in requests)


@dataclass
class _Layer:
    prompts: list[Tensor]  # keys and values, [P, K, L, D] each
    own: list[Tensor]  # keys and values, [B, K, T, D] each


class Cohort:
    def __init__(self, policy: Policy, branches: list[Branch], histories: Histories) -> None:
        self.branches = branches
        self._policy, self._histories = policy, histories
        self._requests = list(dict.fromkeys(branch.request for branch in branches))
        self._layers: dict[nn.Module, _Layer] = {}
        self._biases: dict[int | None, Tensor] = {}
        self._room = len(branches)
        self._longest = max(len(request.tokens) for request in self._requests)
        self._limit = max(request.max_tokens for request in self._requests)
        self._arrange()

    @property
    def cache_tokens(self) -> int:
        return len(self._requests) * self._longest + self._room * self._limit

    def prefill(self) -> Tensor:
        """Computes everything so far; returns the state [B, E] that predicts each next token."""
        policy, rows = self._policy, list(enumerate(self.branches))
        self._grow()
        taken = ((row, self._histories.take(b.request)) for row, b in rows if not b.tokens)
        pasts = {row: past for row, past in taken if past}
        fresh = [row for row, _ in rows if row not in pasts]
        cuts = policy.cut([[self.branches[row].sequence] for row in fresh], None)
        packs = [[fresh[index] for index in cut] for cut in cuts]
        states = [self._fill(pack) for pack in packs]
        sizes = [len(self.branches[row].request.tokens) - len(p.tokens) for row, p in pasts.items()]
        numbers = np.cumsum(sizes) // policy.usual_budget
        for number in np.unique(numbers):
            packs.append(np.array(list(pasts))[numbers == number].tolist())
            states.append(self._extend(packs[-1], [pasts[row] for row in packs[-1]]))
        hidden = torch.cat(states)
        return hidden[self._policy.tensor(np.argsort(np.concatenate(packs)))]

    @staticmethod
    def decode(policy: Policy, cohorts: Sequence["Cohort"]) -> Tensor:
        """Runs the newest token of every sample, as one batch. Returns states [B, E]."""
        branches = [branch for cohort in cohorts for branch in cohort.branches]
        for cohort in cohorts:
            cohort._biases.clear()
            cohort._grow()
        edges = np.cumsum([0, *(len(cohort.branches) for cohort in cohorts)]).tolist()

        def attend(call: Call) -> Tensor:
            parts = [c._attend(call, slice(*edges[i : i + 2])) for i, c in enumerate(cohorts)]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        tokens = np.array([branch.tokens[-1] for branch in branches])
        positions = np.array([len(b.request.tokens) + len(b.tokens) - 1 for b in branches])
        firsts, kinds = twins(branches)
        if len(branches) - len(firsts) <= _FEW:
            return policy.run(tokens, positions, attend)
        gather, spread = policy.tensor(firsts), policy.tensor(kinds)

        def attend_all(call: Call) -> Tensor:
            """Each twin stores keys and values of its own, for when they part."""
            query, key, value = (
                x.transpose(0, 1).index_select(0, spread).transpose(0, 1)
                for x in (call.query, call.key, call.value)
            )
            return attend(replace(call, query=query, key=key, value=value)).index_select(0, gather)

        return policy.run(tokens[firsts], positions[firsts], attend_all)[spread]

    def retire(self) -> None:
        """Drops finished samples. The last live ones move into their rows."""
        live = [row for row, branch in enumerate(self.branches) if not branch.completion]
        if len(live) == len(self.branches):
            return
        for row, branch in enumerate(self.branches):
            if branch.completion and branch.request.episode is not None:
                tokens = branch.sequence[:-1]
                self._histories.keep(branch.request, tokens, partial(self._past, row, tokens))
        gaps = [row for row in range(len(live)) if self.branches[row].completion]
        movers = live[len(live) - len(gaps) :]
        for gap, mover in zip(gaps, movers, strict=True):
            self.branches[gap] = self.branches[mover]
        del self.branches[len(live) :]
        if not live:
            return
        if gaps:
            target, source = (self._policy.tensor(np.array(rows)) for rows in (gaps, movers))
            for layer in self._layers.values():
                for store in layer.own:
                    store[target] = store[source]
        if 2 * len(live) <= self._room:
            self._shrink()
        self._arrange()

    @property
    def _written(self) -> int:
        return len(self.branches[0].tokens)

    @property
    def _length(self) -> int:
        """T. Attention multiplies all of it, since it would have to copy a part."""
        step = max(16, 2 ** self._written.bit_length() // 16)
        return min(self._limit, self._written + -self._written % step)

    def _grow(self) -> None:
        for layer in self._layers.values():
            if more := self._length - layer.own[0].shape[2]:
                for store in layer.own:
                    longer = pad(store[: len(self.branches)], (0, 0, 0, more))
                    store.resize_(longer.shape).copy_(longer)

    def _shrink(self) -> None:
        """Gives memory back, so that a few long samples do not keep new prompts out."""
        needed = {branch.request for branch in self.branches}
        kept = [slot for slot, request in enumerate(self._requests) if request in needed]
        self._requests = [self._requests[slot] for slot in kept]
        self._room = len(self.branches)
        for layer in self._layers.values():
            layer.prompts = [store[kept] for store in layer.prompts]
            layer.own = [store[: self._room].clone() for store in layer.own]

    def _arrange(self) -> None:
        """Seats the live samples in a grid of P prompts by the size of the largest group."""
        slot = {request: index for index, request in enumerate(self._requests)}
        seated: Counter[Request] = Counter()
        seats = []
        for branch in self.branches:
            seats.append((slot[branch.request], seated[branch.request]))
            seated[branch.request] += 1
        self._slots, self._ranks = np.array(seats).T
        self._width = max(seated.values())
        lengths = np.array([len(branch.request.tokens) for branch in self.branches])
        # How far each stored prompt token lies before the first sampled one: [B, L].
        self._distance = self._policy.tensor(lengths[:, None] - np.arange(self._longest))
        self._seatings: dict[int, tuple[Tensor, Tensor]] = {}

    def _seating(self, heads: int) -> tuple[Tensor, Tensor]:
        """For each row of [B, K], its row in the grid [P, K, W]; and the other way round."""
        if heads not in self._seatings:
            slots, ranks = self._slots[:, None], self._ranks[:, None]
            seats = ((slots * heads + np.arange(heads)) * self._width + ranks).ravel()
            sitters = np.zeros(len(self._requests) * heads * self._width, np.int64)
            sitters[seats] = np.arange(len(seats))
            self._seatings[heads] = self._policy.tensor(seats), self._policy.tensor(sitters)
        return self._seatings[heads]

    def _bias(self, window: int | None) -> Tensor:
        """[B, 1, L + T], made once a token."""
        if window not in self._biases:
            own = -torch.arange(self._length, device=self._policy.device)
            ages = torch.cat([self._distance, own.expand(len(self._distance), -1)], 1)
            ages += self._written
            visible = (ages > 0) & pad(self._distance > 0, (0, self._length), value=True)
            if window is not None:
                visible &= ages <= window
            self._biases[window] = bias_from(visible, self._policy.dtype)[:, None]
        return self._biases[window]

    def _fill(self, rows: list[int]) -> Tensor:
        tensor = self._policy.tensor
        tree = build_tree([self.branches[row].sequence for row in rows])
        attention = self._policy.attention(tree, self._policy.device)
        written = self._written
        prompts = {
            self._slots[row]: path[: len(path) - written]
            for row, path in zip(rows, tree.paths, strict=True)
        }
        slots = tensor(np.repeat(list(prompts), [len(path) for path in prompts.values()]))
        nodes = np.concatenate(list(prompts.values()))
        places, prompt_nodes = tensor(tree.depths[nodes]), tensor(nodes)
        own_rows = tensor(np.array(rows))
        own_nodes = tensor(np.stack([path[len(path) - written :] for path in tree.paths]))

        def attend(call: Call) -> Tensor:
            layer = self._layer(call)
            for prompt, own, new in zip(
                layer.prompts, layer.own, (call.key, call.value), strict=True
            ):
                prompt[slots, :, places] = new.transpose(0, 1)[prompt_nodes]
                if written:
                    own[own_rows, :, :written] = new[:, own_nodes].transpose(0, 1)
            return attention(call)

        hidden = self._policy.run(tree.tokens, tree.depths, attend)
        return hidden[tensor(np.array([path[-1] for path in tree.paths]))]

    def _extend(self, rows: list[int], pasts: list[Past]) -> Tensor:
        def stores(call: Call) -> list[list[Tensor]]:
            return [[each[self._slots[row]] for each in self._layer(call).prompts] for row in rows]

        prompts = [self.branches[row].request.tokens for row in rows]
        return extend(self._policy, prompts, pasts, stores)

    def _past(self, row: int, tokens: Ids) -> Past:
        slot, size = self._slots[row], len(self.branches[row].request.tokens)
        layers = {
            module: [
                torch.cat([prompt[slot, :, :size], own[row, :, : len(tokens) - size]], 1)
                for prompt, own in zip(layer.prompts, layer.own, strict=True)
            ]
            for module, layer in self._layers.items()
        }
        return Past(tokens, layers)

    def _layer(self, call: Call) -> _Layer:
        if call.layer not in self._layers:
            pair, prompts = (call.key, call.value), len(self._requests)
            reserved = min(self._limit, self._length + _RESERVE)
            own = (x.new_empty(self._room, len(x), reserved, x.shape[-1]) for x in pair)
            self._layers[call.layer] = _Layer(
                prompts=[x.new_zeros(prompts, len(x), self._longest, x.shape[-1]) for x in pair],
                own=[x.resize_(x[:, :, : self._length].shape).zero_() for x in own],
            )
        return self._layers[call.layer]

    def _attend(self, call: Call, rows: slice) -> Tensor:
        """Multiplies with the prompt a group at a time, and with the rest a sample at a time."""
        layer, live = self._layers[call.layer], len(self.branches)
        heads, _, size = call.key.shape
        seats, sitters = self._seating(heads)

        def product(left: Tensor, prompts: Tensor) -> Tensor:
            _, count, width = left.shape
            grid = left.index_select(0, sitters).view(prompts.shape[0], -1, width).bmm(prompts)
            return grid.view(sitters.shape[0], count, -1).index_select(0, seats)

        for store, new in zip(layer.own, (call.key, call.value), strict=True):
            store[:live, :, self._written - 1] = new[:, rows].transpose(0, 1)
        own = [store[:live].flatten(0, 1) for store in layer.own]
        keys, values = (store.flatten(0, 1) for store in layer.prompts)
        query = call.query[:, rows].transpose(0, 1).reshape(live * heads, -1, size)  # [B K, R, D]
        products = torch.cat([product(query, keys.mT), query.bmm(own[0].mT)], -1)
        bias = self._bias(call.window)
        weights = attention_weights(products.view(live, -1, bias.shape[-1]), bias, call)
        shared, rest = weights.view_as(products).tensor_split([self._longest], -1)
        outputs = product(shared, values).add_(rest.contiguous().bmm(own[1]))
        return outputs.view(live, -1, outputs.shape[-1])
