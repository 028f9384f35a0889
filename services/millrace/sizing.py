"""A model's dimensions, read from its configuration, for estimates of memory."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    """Exact for the usual decoder, apart from biases and norms; a guide for other kinds."""

    layers: int
    hidden: int
    vocabulary: int
    tied: bool
    query_width: int
    key_width: int
    inner: int  # of one feed-forward block or expert
    matrices: int  # in a feed-forward block: 3 if it is gated
    experts: int
    active_experts: int

    @classmethod
    def of(cls, config: Any) -> "Shape":
        def first(*names: str, default: int) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value), default)

        hidden, heads = first("hidden_size", default=1), first("num_attention_heads", default=1)
        head = first("head_dim", default=hidden // heads)
        inner = first("moe_intermediate_size", "intermediate_size", default=0)
        return cls(
            layers=first("num_hidden_layers", default=1),
            hidden=hidden,
            vocabulary=first("vocab_size", default=1),
            tied=bool(getattr(config, "tie_word_embeddings", False)),
            query_width=heads * head,
            key_width=first("num_key_value_heads", default=heads) * head,
            inner=inner or 4 * hidden,
            matrices=3 if inner else 2,
            experts=first("num_experts", "num_local_experts", "n_routed_experts", default=1),
            active_experts=first("num_experts_per_tok", default=1),
        )

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.query_width + self.key_width)
        return self.hidden * (attention + self.experts * self.matrices * self.inner)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + self.embedding_parameters

    def adapter_parameters(self, rank: int) -> int:
        attention = 4 * self.hidden + 2 * (self.query_width + self.key_width)
        feed_forward = self.matrices * (self.hidden + self.inner) if self.experts == 1 else 0
        return self.layers * rank * (attention + feed_forward)

    def cache_values(self, tokens: int) -> int:
        return tokens * self.layers * 2 * self.key_width

    def activation_values(self, tokens: int, recomputed: bool) -> int:
        """What the backward pass keeps. When layers are recomputed: their inputs, and one layer."""
        layer = 8 * self.hidden + 6 * self.query_width + 4 * self.inner * self.active_experts
        return tokens * (
            self.layers * self.hidden + 2 * layer if recomputed else self.layers * layer
        )
