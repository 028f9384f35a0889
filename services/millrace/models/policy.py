"""A causal language model that gives the log-probs of chosen tokens.

Shapes: N positions computed, T chosen tokens, E the hidden size.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from millrace.errors import Refusal, describe
from millrace.models.attention import IMPLEMENTATION, Attend, Call, TreeAttention
from millrace.models.device import compute_dtype, dtype_named
from millrace.models.head import Head, in_chunks
from millrace.models.tree import Nodes, build_tree, cut_packs
from millrace.vocabulary import Floats, Ids, ModelSpec, Trace

log = logging.getLogger(__name__)

# For an id that only a student with a larger padded vocabulary can sample.
UNKNOWN_LOGPROB = -30.0

Traces = Sequence[Trace]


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


def load_model(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            spec.path,
            revision=spec.revision,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:
        raise Refusal(f"model {spec.path} does not load: {describe(error)}") from error
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        raise Refusal(f"model {spec.path} has no weights for {', '.join(missing[:5])}")
    return model


class Policy:
    """Dropout is off, and the weights are values that `weights_dtype` can hold."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.dtype = compute_dtype(spec, device)
        self.weights_dtype = dtype_named(spec.weights_dtype)
        self.model = load_model(spec, self.dtype)
        torch.nn.Module.to(self.model, device).eval().requires_grad_(False)
        self.parameters = dict(self.model.named_parameters())
        for name, parameter in self.parameters.items():
            self.assign(name, parameter)
        self.head = Head(self.model)
        self.vocabulary = len(self.model.get_input_embeddings().get_parameter("weight"))
        self.chunk = max(1, (2**24 if device.type == "cpu" else 2**27) // self.vocabulary)
        self.cache_bytes_per_token = 0
        self.packs = False
        self._probe()

    @torch.no_grad()
    def assign(self, name: str, values: Tensor) -> None:
        """Sets a parameter to `values`, rounded to `weights_dtype`."""
        parameter = self.parameters[name]
        rounded = parameter.dtype == self.weights_dtype
        parameter.copy_(values if rounded else values.to(self.weights_dtype))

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
        rows, slots = np.unique(np.concatenate(states.rows), return_inverse=True)
        order = np.argsort(slots, kind="stable")
        slots, tokens = slots[order], self.tensor(np.concatenate(states.tokens)[order])
        hidden = states.hidden[self.tensor(rows)]

        def chosen(part: slice) -> Tensor:
            start, stop = np.searchsorted(slots, [part.start, part.stop])
            table = self.head.log_softmax(hidden[part], temperature)
            ids, known = tokens[start:stop], table.shape[1]
            found = table[self.tensor(slots[start:stop] - part.start), ids.clamp(max=known - 1)]
            return found.where(ids < known, UNKNOWN_LOGPROB)

        return in_chunks(chosen, len(rows), self.chunk)[self.tensor(np.argsort(order))]

    def cut(self, samples: Sequence[Traces], budget: int | None) -> list[list[int]]:
        """Splits samples, by index, into packs of at most `budget` tokens computed."""
        sequences = [[trace.tokens[:-1] for trace in traces] for traces in samples]
        return self.cut_sequences(sequences, budget)

    def cut_sequences(
        self, samples: Sequence[Sequence[Ids]], budget: int | None
    ) -> list[list[int]]:
        if not self.packs:
            return [[index] for index in range(len(samples))]
        if budget is None:
            usual = 1024 if self.device.type == "cpu" else 8192
            # Long samples still need room for their siblings, or each would repeat the prompt.
            longest = max((sum(map(len, sequences)) for sequences in samples), default=0)
            budget = max(usual, longest + usual // 2)
        return cut_packs(samples, budget)

    @torch.no_grad()
    def score(
        self, samples: Sequence[Traces], temperature: float, budget: int | None = None
    ) -> list[Floats]:
        """The log-probs [T] of each sample's chosen tokens, a pack at a time."""
        found: dict[int, Tensor] = {}
        for pack in self.cut(samples, budget):
            states = self.states([samples[index] for index in pack])
            scores = states.split(self.logprobs(states, temperature).cpu())
            found.update(zip(pack, scores, strict=True))
        return [found[index].numpy() for index in range(len(samples))]

    def _inputs(self, trace: Trace) -> Ids:
        tokens = trace.tokens[:-1]
        return np.where(tokens < self.vocabulary, tokens, 0).astype(np.int32)

    def _hidden(self, sequences: Sequence[Ids]) -> tuple[Tensor, list[Nodes]]:
        """Hidden states [N, E], and for each sequence the row of each of its tokens."""
        if self.packs:
            tree = build_tree(sequences)
            return self.run(tree.tokens, tree.depths, TreeAttention(tree, self.device)), tree.paths
        backbone = self.model.base_model
        alone = [backbone(input_ids=self.tensor(s)[None], use_cache=False)[0][0] for s in sequences]
        hidden = torch.cat(alone)
        return hidden, np.split(np.arange(len(hidden)), np.cumsum([len(s) for s in sequences[:-1]]))

    @torch.no_grad()
    def _probe(self) -> None:
        """Holds the head and tree packing to the model's plain forward pass, on a few tokens."""
        sequences = list(np.array([[5, 6, 7, 8, 9, 10], [5, 6, 11, 12, 13, 14]], np.int32))
        plain = self.model(input_ids=self.tensor(np.stack(sequences)), use_cache=False).logits
        plain = plain.flatten(0, 1).float()
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.1

        def agrees(hidden: Tensor) -> bool:
            return bool((self.head(hidden) - plain).norm() <= tolerance * plain.norm())

        if not agrees(self._hidden(sequences)[0]):
            raise Refusal(f"model {self.spec.path} has an output layer that cannot be run apart")
        tree, calls = build_tree(sequences), []
        attention = TreeAttention(tree, self.device)

        def attend(call: Call) -> Tensor:
            calls.append(call)
            return attention(call)

        original = self.model.config._attn_implementation
        if _only_attends(self.model):
            self.model.set_attn_implementation(IMPLEMENTATION)
            try:
                hidden = self.run(tree.tokens, tree.depths, attend)
                self.packs = agrees(hidden[self.tensor(np.concatenate(tree.paths))])
            except Exception as error:
                log.info("%s declines tree attention: %s", self.spec.path, describe(error))
        # A window too wide to show on a few tokens must have been passed to us.
        if _has_window(self.model) and not any(call.window for call in calls):
            self.packs = False
        if self.packs:
            self.cache_bytes_per_token = sum(
                c.key[:, 0].nbytes + c.value[:, 0].nbytes for c in calls
            )
        else:
            self.model.set_attn_implementation(original)
            log.warning("%s cannot be packed, so each sample runs alone", self.spec.path)


def _only_attends(model: PreTrainedModel) -> bool:
    """Whether tokens meet only in attention, in a way that ignores the length of the batch."""
    config = model.config.get_text_config()
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        model.is_backend_compatible()
        and set(getattr(config, "layer_types", None) or ())
        <= {"full_attention", "sliding_attention"}
        and rope not in ("dynamic", "longrope")
    )


def _has_window(model: PreTrainedModel) -> bool:
    config = model.config.get_text_config()
    if kinds := getattr(config, "layer_types", None):
        return "sliding_attention" in kinds
    return bool(getattr(config, "sliding_window", None))
