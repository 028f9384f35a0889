"""Linear layers with their weights in oneDNN's own layout, which a CPU multiplies faster."""

from functools import partial

import torch
from torch import Tensor, nn


def prepack(model: nn.Module) -> None:
    """For inference only. Call it again whenever the weights change."""
    if not torch.backends.mkldnn.is_available():
        return
    native = {torch.float32: True, torch.bfloat16: torch.cpu._is_avx512_bf16_supported()}
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and native.get(layer.weight.dtype):
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
            layer.forward = partial(_linear, packed, layer.bias)  # type: ignore[method-assign]


def _linear(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        inputs, packed, bias, "none", [], ""
    )
    return outputs
