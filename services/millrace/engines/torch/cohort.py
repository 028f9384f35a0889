"""The keys and values of samples that were admitted together, and so advance in step.

A prompt's keys are stored once and shared by its group; each sample stores only its own tokens.
Both are allocated at full size on admission, so growing never copies them.

Shapes: B live samples, P prompts, L the longest prompt, T the token limit, K key heads,
R query heads for each key head, D the size of a head, E the hidden size.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from millrace.engines.protocol import Request
from millrace.engines.torch.branch import Branch
from millrace.engines.torch.history import Histories, Past, extend
from millrace.models.attention import Call, attention_scores, bias_from
from millrace.models.policy import Policy
from millrace.models.tree import build_tree
from millrace.vocabulary import Ids


def cache_tokens(requests: Sequence[Request]) -> int:
    """How many tokens a cohort of these requests allocates room for."""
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
        edges = np.cumsum([0, *(len(cohort.branches) for cohort in cohorts)]).tolist()

        def attend(call: Call) -> Tensor:
            parts = [c._attend(call, slice(*edges[i : i + 2])) for i, c in enumerate(cohorts)]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        tokens = np.array([branch.tokens[-1] for branch in branches])
        positions = np.array([len(b.request.tokens) + len(b.tokens) - 1 for b in branches])
        return policy.run(tokens, positions, attend)

    def retire(self) -> None:
        """Drops finished samples. The last live ones move into their rows."""
        live = [row for row, branch in enumerate(self.branches) if not branch.completion]
        if len(live) == len(self.branches):
            return
        written = len(self.branches[0].tokens) - 1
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
                    store[target, :, :written] = store[source, :, :written]
        if 2 * len(live) <= self._room:
            self._shrink(written)
        self._arrange()

    def _shrink(self, written: int) -> None:
        """Gives memory back, so that a few long samples do not keep new prompts out."""
        needed = {branch.request for branch in self.branches}
        kept = [slot for slot, request in enumerate(self._requests) if request in needed]
        self._requests = [self._requests[slot] for slot in kept]
        self._room = len(self.branches)
        for layer in self._layers.values():
            layer.prompts = [store[kept] for store in layer.prompts]
            for index, store in enumerate(layer.own):
                layer.own[index] = store.new_empty(self._room, *store.shape[1:])
                layer.own[index][:, :, :written] = store[: self._room, :, :written]

    def _arrange(self) -> None:
        """Seats the live samples in a grid of P prompts by the size of the largest group."""
        slot = {request: index for index, request in enumerate(self._requests)}
        seated: Counter[Request] = Counter()
        seats = []
        for branch in self.branches:
            seats.append((slot[branch.request], seated[branch.request]))
            seated[branch.request] += 1
        self._slots, ranks = np.array(seats).T
        self._width = max(seated.values())
        self._seats = self._policy.tensor(self._slots * self._width + ranks)
        sitters = np.zeros(len(slot) * self._width, np.int64)
        sitters[self._slots * self._width + ranks] = np.arange(len(seats))
        self._sitters = self._policy.tensor(sitters)
        lengths = self._policy.tensor(np.array([len(r.tokens) for r in self._requests]))
        # How far each stored prompt token lies before the first sampled one: [P, 1, 1, L].
        places = torch.arange(self._longest, device=lengths.device)
        self._distance = (lengths[:, None] - places)[:, None, None]
        self._bias = bias_from(self._distance > 0, self._policy.dtype)

    def _fill(self, rows: list[int]) -> Tensor:
        tensor = self._policy.tensor
        tree = build_tree([self.branches[row].sequence for row in rows])
        attention = self._policy.attention(tree, self._policy.device)
        written = len(self.branches[0].tokens)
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
            self._layers[call.layer] = _Layer(
                prompts=[x.new_zeros(prompts, len(x), self._longest, x.shape[-1]) for x in pair],
                own=[x.new_empty(self._room, len(x), self._limit, x.shape[-1]) for x in pair],
            )
        return self._layers[call.layer]

    def _attend(self, call: Call, rows: slice) -> Tensor:
        """Attends to the prompt a group at a time and to the rest a sample at a time; merges."""
        layer, live = self._layers[call.layer], len(self.branches)
        written, heads = len(self.branches[0].tokens), len(call.key)
        first, bias = 0, self._bias
        if call.window is not None:
            first = max(0, written - call.window)
            visible = (self._distance > 0) & (self._distance + written <= call.window)
            bias = bias_from(visible, bias.dtype)
        for store, new in zip(layer.own, (call.key, call.value), strict=True):
            store[:live, :, written - 1] = new[:, rows].transpose(0, 1)
        query = call.query[:, rows].transpose(0, 1).unflatten(1, (heads, -1))  # [B, K, R, D]
        key, value = (store[:live, :, first:written] for store in layer.own)
        own, own_mass = _partial(query, key, value, None, call)
        grid = query[self._sitters].unflatten(0, (-1, self._width)).transpose(1, 2).flatten(2, 3)
        shared, shared_mass = (
            x.unflatten(2, (self._width, -1)).transpose(1, 2).flatten(0, 1)[self._seats]
            for x in _partial(grid, layer.prompts[0], layer.prompts[1], bias, call)
        )
        weight = (shared_mass - own_mass).sigmoid()[..., None]
        return own.float().lerp(shared.float(), weight).to(own.dtype).flatten(1, 2)


def _partial(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, call: Call
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the log of the mass that they hold."""
    if query.is_cpu and call.softcap is None and key.shape == value.shape:
        # The public function hides the mass that its kernel returns.
        return torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=bias, scale=call.scale
        )
    scores = attention_scores(query, key, bias, call)
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
