"""A causal language model that gives the log-probs of chosen tokens.

Shapes: N positions computed, T chosen tokens, E the hidden size.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from millrace import pulse
from millrace.models.attention import Attend, TreeAttention
from millrace.models.block import shorten
from millrace.models.device import compute_dtype, dtype_named
from millrace.models.flex import FlexTreeAttention, flex_agrees
from millrace.models.head import Head, in_chunks
from millrace.models.lean import make_lean, recomputed
from millrace.models.loading import add_adapter, load_model, versioned
from millrace.models.probe import probe
from millrace.models.ranks import ALONE, Ranks, Root
from millrace.models.tree import Nodes, Tree, build_tree, cut_packs
from millrace.sizing import Shape
from millrace.vocabulary import CPU_PACK_TOKENS, GPU_PACK_TOKENS, Floats, Ids, ModelSpec, Trace

# For an id that only a student with a larger padded vocabulary can sample.
UNKNOWN_LOGPROB = -30.0

Traces = Sequence[Trace]
_FILLER = (Trace.of(np.zeros(1, np.int32), np.zeros(1, np.int32)),)


@dataclass(frozen=True)
class States:
    """For each sample, its chosen tokens [T] and the row of `hidden` [N, E] that predicts each."""

    hidden: Tensor
    rows: list[Nodes]
    tokens: list[Ids]

    def select(self, samples: Sequence[int]) -> "States":
        return States(
            self.hidden, [self.rows[i] for i in samples], [self.tokens[i] for i in samples]
        )

    def split(self, values: Tensor) -> list[Tensor]:
        """Cuts values for all chosen tokens into one tensor a sample."""
        return list(values.split_with_sizes([len(tokens) for tokens in self.tokens]))


class Policy:
    """Dropout is off, and the weights are values that `weights_dtype` can hold.

    When it is sharded, every rank must make the same calls, each with its own samples.
    """

    def __init__(
        self, spec: ModelSpec, device: torch.device, ranks: Ranks = ALONE, compiled: bool = False
    ) -> None:
        self.spec, self.device, self.ranks = spec, device, ranks
        self.dtype = compute_dtype(spec, device)
        self.weights_dtype = dtype_named(spec.weights_dtype)
        self.model = model = load_model(spec, self.dtype)
        if spec.lora:
            add_adapter(model, spec.lora)
        for parameter in model.eval().requires_grad_(False).parameters():
            if parameter.dtype != self.weights_dtype:
                parameter.copy_(parameter.to(self.weights_dtype))
        self.head, self.shape = Head(model, compiled), Shape.of(model.config.get_text_config())
        self.vocabulary = len(model.get_input_embeddings().get_parameter("weight"))
        self.chunk = max(1, (3 * 2**24 if device.type == "cpu" else 2**28) // self.vocabulary)
        self.layers = [
            m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())
        ]
        self._root: Any = Root(model).to(device if ranks.size == 1 else "cpu")
        if device.type == "cpu" and not compiled:
            make_lean(model)
        others = shorten(self.layers, compiled) if compiled or device.type == "cpu" else []
        # Kernels are tuned to the first size that they meet, which should not be the probe's.
        with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            calls = probe(model, self.head)
        if ranks.size > 1:
            self._root = ranks.shard(model, reversed(self.layers))
        self.parameters = versioned(model, spec)
        self._lent = False
        self.packs = bool(calls)
        self.cache_bytes_per_token = sum(c.key[:, 0].nbytes + c.value[:, 0].nbytes for c in calls)
        self.attention: Callable[[Tree, torch.device], Attend] = TreeAttention
        if device.type == "cuda" and calls and flex_agrees(calls, device):
            self.attention = FlexTreeAttention
        # A pack whose activations would be larger has its layers recomputed in the backward pass.
        self.activation_bytes: float = math.inf
        self._recomputes = False
        for layer in self.layers:
            layer.forward = partial(self._run_layer, layer.forward)
        for module in (m for layer in others for m in layer.modules()) if compiled else ():
            if type(module).__name__.endswith(("MLP", "RMSNorm")):
                module.compile(dynamic=True)

    @torch.no_grad()
    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Sets parameters, or this rank's rows of them, to values rounded to `weights_dtype`."""
        self._reshard()
        for name, values in tensors.items():
            if self._lent:
                self.parameters[name].data = values.to(self.weights_dtype, copy=True)
                continue
            target = self.ranks.local(self.parameters[name])
            target.copy_(
                values if target.dtype == self.weights_dtype else values.to(self.weights_dtype)
            )

    def version(self) -> dict[str, Tensor]:
        """On rank 0, the weights on the host. Later assignments leave them alone."""
        dtypes = {self.weights_dtype, *(p.dtype for p in self.parameters.values())}
        if self.device.type == "cpu" and self.ranks.size == 1 and len(dtypes) == 1:
            self._lent = True  # from now on they are replaced, not changed, which spares a copy
            return {name: p.detach().contiguous() for name, p in self.parameters.items()}
        wholes = ((n, self.ranks.whole(p, self.weights_dtype)) for n, p in self.parameters.items())
        return {name: whole.cpu() for name, whole in wholes if self.ranks.index == 0}

    def sleep(self) -> None:
        """Moves the weights to the host."""
        self._reshard()
        self._root.cpu()
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self._root.to(self.device)

    def tensor(self, array: Nodes | Ids) -> Tensor:
        return torch.tensor(array, dtype=torch.int64, device=self.device)

    def run(self, tokens: Nodes, positions: Nodes, attend: Attend) -> Tensor:
        """Final hidden states [N, E] of tokens [N] that see one another as `attend` decides."""
        hidden: Tensor = self.model.base_model(
            input_ids=self.tensor(tokens)[None],
            position_ids=self.tensor(positions)[None],
            use_cache=False,
            attend=attend,
        ).last_hidden_state
        return hidden.squeeze(0)

    def states(self, samples: Sequence[Traces]) -> States:
        """One pass over the samples, which should fit in a pack."""
        hidden, paths = self._hidden([self._inputs(t) for traces in samples for t in traces])
        path = iter(paths)
        rows = [np.concatenate([next(path)[t.chosen[1:]] for t in traces]) for traces in samples]
        tokens = [np.concatenate([t.tokens[t.chosen] for t in traces]) for traces in samples]
        return States(hidden, rows, tokens)

    def logprobs(self, states: States, temperature: float) -> Tensor:
        """Float32 log-probs of all chosen tokens. Logits are made once a row, in chunks."""
        tokens = np.concatenate(states.tokens)
        rows, slots = np.unique(np.concatenate(states.rows), return_inverse=True)
        places = slots * self.vocabulary + tokens.clip(max=self.vocabulary - 1)
        entries, order = np.unique(places, return_inverse=True)
        slots, ids = np.divmod(entries, self.vocabulary)
        hidden = states.hidden[self.tensor(rows)]

        def chosen(part: slice) -> Tensor:
            own = slice(*np.searchsorted(slots, [part.start, part.stop]))
            where = self.tensor(slots[own] - part.start), self.tensor(ids[own])
            return self.head.logprobs(hidden[part], *where, temperature)

        found = in_chunks(chosen, len(rows), self.chunk)
        return found[self.tensor(order)].where(
            self.tensor(tokens) < self.vocabulary, UNKNOWN_LOGPROB
        )

    def passes(
        self, samples: Sequence[Traces], budget: int | None
    ) -> Iterator[tuple[list[int], States]]:
        """Runs the samples a pack at a time, and yields each pack's indices and states.

        A rank with fewer packs than another makes up the number with filler, which has no indices.
        """
        packs = self.cut([[trace.tokens[:-1] for trace in traces] for traces in samples], budget)
        for pack in packs + [[]] * (max(self.ranks.gather(len(packs))) - len(packs)):
            yield pack, self.states([samples[index] for index in pack] or [_FILLER])

    def cut(self, samples: Sequence[Sequence[Ids]], budget: int | None) -> list[list[int]]:
        """Splits samples, by index, into packs of at most `budget` tokens computed."""
        if not self.packs:
            return [[index] for index in range(len(samples))]
        if budget is None:
            # Long samples still need room for their siblings, or each would repeat the prompt.
            longest = max((sum(map(len, sequences)) for sequences in samples), default=0)
            budget = max(self.usual_budget, longest + self.usual_budget // 2)
        return cut_packs(samples, budget)

    @property
    def usual_budget(self) -> int:
        return CPU_PACK_TOKENS if self.device.type == "cpu" else GPU_PACK_TOKENS

    @torch.no_grad()
    def score(
        self, samples: Sequence[Traces], temperature: float, budget: int | None = None
    ) -> list[Floats]:
        """The log-probs [T] of each sample's chosen tokens."""
        found: dict[int, Tensor] = {}
        for pack, states in self.passes(samples, budget):
            scores = states.split(self.logprobs(states, temperature).cpu())
            found.update(zip(pack, scores, strict=False))
        return [found[index].numpy() for index in range(len(samples))]

    def _inputs(self, trace: Trace) -> Ids:
        tokens = trace.tokens[:-1]
        return np.where(tokens < self.vocabulary, tokens, 0).astype(np.int32)

    def _hidden(self, sequences: Sequence[Ids]) -> tuple[Tensor, list[Nodes]]:
        """Hidden states [N, E], and for each sequence the row of each of its tokens."""
        if self.packs:
            tree = build_tree(sequences)
            paths, size = tree.paths, len(tree.tokens)
            forward = partial(self.run, tree.tokens, tree.depths, self.attention(tree, self.device))
        else:
            ends = np.cumsum([len(sequence) for sequence in sequences])
            paths, size = np.split(np.arange(ends[-1]), ends[:-1]), int(ends[-1])
            forward = partial(self._run_each, sequences)
        kept = self.shape.activation_values(size, recomputed=False) * self.dtype.itemsize
        self._recomputes = kept > self.activation_bytes
        return self._root(forward), paths

    def _run_each(self, sequences: Sequence[Ids]) -> Tensor:
        run = partial(self.model.base_model, use_cache=False)
        return torch.cat([run(input_ids=self.tensor(each)[None])[0][0] for each in sequences])

    def _run_layer(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        pulse.beat()
        # The checkpointing of `transformers` acts only in training mode, which has dropout.
        if self._recomputes:
            return recomputed(partial(forward, **options), *arguments)
        return forward(*arguments, **options)

    def _reshard(self) -> None:
        """Drops the gathered head, which would otherwise outlive a change to its shards."""
        if self.ranks.size > 1:
            self._root.reshard()
