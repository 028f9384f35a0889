"""Linear layers with their weights in oneDNN's own layout, which a CPU multiplies faster."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from millrace.models.policy import Policy

# Layers that are given the same input, under the name of the first.
_SIBLINGS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


class PackedLinears:
    """For inference only. Where it is safe, the packed weights are the only ones that are kept."""

    def __init__(self, policy: Policy) -> None:
        self._policy, model = policy, policy.model
        native = {torch.float32: True, torch.bfloat16: torch.cpu._is_avx512_bf16_supported()}
        usable = torch.backends.mkldnn.is_available() and policy.device.type == "cpu"
        uses = Counter[Tensor](p for _, p in model.named_parameters(remove_duplicate=False))
        families = defaultdict[object, dict[str, nn.Linear]](dict)
        self._sole: set[str] = set()
        for name, layer in model.named_modules():
            if not (usable and type(layer) is nn.Linear and native.get(layer.weight.dtype)):
                continue
            if uses[layer.weight] > 1:  # a head that is tied would have to be held twice
                if layer.weight.dtype == torch.float32:  # torch's own choice is slow for few rows
                    vars(layer)["forward"] = partial(_linear, layer.weight, layer.bias)
            else:
                parent, _, own = name.rpartition(".")
                family = parent, _SIBLINGS.get(own, own), layer.in_features, layer.bias is None
                families[family][f"{name}.weight"] = layer
                if policy.packs:  # recurrent layers read their linear ones' weights
                    self._sole.add(f"{name}.weight")
        self._products = [_Product(layers) for layers in families.values()]
        for name, parameter in model.named_parameters() if self._sole else ():
            if name not in self._sole:
                parameter.data = parameter.clone()  # lets go of the mapped file
        for product in self._products:
            product.pack(weights := [layer.weight for layer in product.layers.values()])
            for weight in weights if self._sole else ():  # at once, so that the next has its room
                weight.data = weight.new_tensor(torch.nan).expand_as(weight)

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Sets the policy's weights: all of them, or its adapter's."""
        policy = self._policy
        policy.assign({name: t for name, t in tensors.items() if name not in self._sole})
        given = tensors.keys() if policy.spec.lora else None
        stale = [each for each in self._products if not given or given & each.layers.keys()]
        for product in stale:
            product.weight = None  # all first, so that they leave one gap and not many
        for product in stale:
            product.pack(
                [
                    tensors[name].to(policy.weights_dtype) if name in self._sole else layer.weight
                    for name, layer in product.layers.items()
                ]
            )


class _Product:
    """One matrix product that serves several layers."""

    def __init__(self, layers: Mapping[str, nn.Linear]) -> None:
        self.layers, self._sizes = layers, [layer.out_features for layer in layers.values()]
        self.weight: Tensor | None = None
        self._last: tuple[Tensor, Sequence[Tensor]] | None = None
        for index, layer in enumerate(layers.values()):
            vars(layer)["forward"] = (
                partial(self._part, index) if len(layers) > 1 else self._multiply
            )

    @torch.no_grad()
    def pack(self, weights: list[Tensor]) -> None:
        layers = list(self.layers.values())
        joined = (torch.cat(weights) if weights[1:] else weights[0]).to(layers[0].weight.dtype)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(joined, 32)
        self._bias = None if layers[0].bias is None else torch.cat([each.bias for each in layers])

    def _multiply(self, inputs: Tensor) -> Tensor:
        return _linear(self.weight, self._bias, inputs)

    def _part(self, index: int, inputs: Tensor) -> Tensor:
        if not (last := self._last) or last[0] is not inputs:
            last = inputs, self._multiply(inputs).split_with_sizes(self._sizes, -1)
        self._last = last if index + 1 < len(self._sizes) else None
        return last[1][index]


def _linear(weight: Tensor | None, bias: Tensor | None, inputs: Tensor) -> Tensor:
    product = torch.ops.mkldnn._linear_pointwise.default
    outputs: Tensor = product(inputs, weight, bias, "none", [], "")
    return outputs
