"""Holds the head and tree packing to a model's plain forward pass, on a few tokens."""

import logging

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from millrace.errors import Refusal, describe
from millrace.models.attention import IMPLEMENTATION, Call, TreeAttention
from millrace.models.head import Head
from millrace.models.tree import build_tree

log = logging.getLogger(__name__)

_SEQUENCES = np.array([[5, 6, 7, 8, 9, 10], [5, 6, 11, 12, 13, 14]], np.int32)


@torch.no_grad()
def probe(model: PreTrainedModel, head: Head) -> list[Call]:
    """Switches the model to tree attention and returns its layers' calls; none if it cannot be."""

    def tensor(array: object) -> Tensor:
        return torch.tensor(array, dtype=torch.int64, device=model.device)

    plain = model(input_ids=tensor(_SEQUENCES), use_cache=False).logits.flatten(0, 1).float()
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1

    def agrees(hidden: Tensor) -> bool:
        return bool((head(hidden) - plain).norm() <= tolerance * plain.norm())

    if not agrees(model.base_model(input_ids=tensor(_SEQUENCES), use_cache=False)[0].flatten(0, 1)):
        raise Refusal(f"model {model.name_or_path} has an output layer that cannot be run apart")
    tree, calls = build_tree(list(_SEQUENCES)), []
    attention, original = TreeAttention(tree, model.device), model.config._attn_implementation

    def attend(call: Call) -> Tensor:
        calls.append(call)
        return attention(call)

    if _only_attends(model):
        model.set_attn_implementation(IMPLEMENTATION)
        try:
            hidden = model.base_model(
                input_ids=tensor(tree.tokens)[None],
                position_ids=tensor(tree.depths)[None],
                use_cache=False,
                attend=attend,
            ).last_hidden_state
            # A window too wide to show on a few tokens must have been passed to us.
            told = not _has_window(model) or any(call.window for call in calls)
            if told and agrees(hidden[0, tensor(np.concatenate(tree.paths))]):
                return calls
        except Exception as error:
            log.info("%s declines tree attention: %s", model.name_or_path, describe(error))
        model.set_attn_implementation(original)
    log.warning("%s cannot be packed, so each sample runs alone", model.name_or_path)
    return []


def _only_attends(model: PreTrainedModel) -> bool:
    """Whether tokens meet only in attention, in a way that ignores the length of the batch."""
    config = model.config.get_text_config()
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        model.is_backend_compatible()
        and kinds <= {"full_attention", "sliding_attention"}
        and rope not in ("dynamic", "longrope")
    )


def _has_window(model: PreTrainedModel) -> bool:
    config = model.config.get_text_config()
    if kinds := getattr(config, "layer_types", None):
        return "sliding_attention" in kinds
    return bool(getattr(config, "sliding_window", None))
