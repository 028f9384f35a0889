"""Linear layers with their weights in oneDNN's own layout, which a CPU multiplies faster."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from millrace.models.policy import Policy


class PackedLinears:
    """For inference only. Where it is safe, the packed weights are the only ones that are kept."""

    def __init__(self, policy: Policy) -> None:
        self._policy, model = policy, policy.model
        native = {torch.float32: True, torch.bfloat16: torch.cpu._is_avx512_bf16_supported()}
        usable = torch.backends.mkldnn.is_available() and policy.device.type == "cpu"
        self._layers = {
            f"{name}.weight": layer
            for name, layer in model.named_modules()
            if usable and type(layer) is nn.Linear and native.get(layer.weight.dtype)
        }
        uses = Counter[Tensor](p for _, p in model.named_parameters(remove_duplicate=False))
        # Recurrent layers read the weights of their linear ones; tied ones are embeddings too.
        self._sole = {
            n for n, each in self._layers.items() if policy.packs and uses[each.weight] == 1
        }
        for name, layer in self._layers.items():
            _pack(layer, layer.weight)
            if name in self._sole:
                layer.weight.data = layer.weight.new_tensor(torch.nan).expand_as(layer.weight)
        for parameter in model.parameters() if self._sole else ():
            if any(parameter.stride()):
                parameter.data = parameter.clone()  # lets go of the mapped file

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Sets the policy's weights."""
        self._policy.assign({n: t for n, t in tensors.items() if n not in self._sole})
        stale = {n: each for n, each in self._layers.items() if n in tensors or n not in self._sole}
        for layer in stale.values():
            vars(layer).pop("forward", None)  # all first, so that they leave one gap and not many
        for name, layer in stale.items():
            given = tensors[name].to(self._policy.weights_dtype) if name in self._sole else None
            _pack(layer, layer.weight if given is None else given.to(layer.weight.dtype))


def _pack(layer: nn.Linear, weight: Tensor) -> None:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
    layer.forward = partial(_linear, packed, layer)  # type: ignore[method-assign]


def _linear(packed: Tensor, layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        inputs, packed, layer.bias, "none", [], ""
    )
    return outputs
