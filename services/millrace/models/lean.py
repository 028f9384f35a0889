"""Keeping less for the backward pass: by recomputing, and by leaner norms and MLPs on a CPU."""

import copy
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recomputed[T](function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function`, and keeps only its arguments for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    found: T = checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return found


@torch.no_grad()
def make_lean(model: nn.Module) -> None:
    """Replaces the forward pass of each module whose kind is shown to compute the same."""
    agrees: dict[object, bool] = {}
    for module in model.modules():
        name, parts = type(module).__name__, dict(module.named_children())
        if name.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            lean = norm
        elif name.endswith("MLP") and type(parts.get("down_proj")) is nn.Linear:
            lean = _gated
        else:
            continue
        settings = [v for k, v in vars(module).items() if np.isscalar(v) and k != "layer_idx"]
        if (kind := (type(module), *settings)) not in agrees:
            agrees[kind] = len(signature(module.forward).parameters) == 1 and _agrees(module, lean)
        if agrees[kind]:
            module.forward = partial(lean, module)


def _agrees(module: nn.Module, lean: Any) -> bool:
    """With large random weights and inputs, so that a clamp or an offset would show."""
    trial, random = copy.deepcopy(module).float(), torch.Generator().manual_seed(0)
    try:
        for parameter in trial.parameters():
            parameter.normal_(generator=random)
        inputs = 4 * torch.randn(1, 2, next(trial.parameters()).shape[-1], generator=random)
        plain = trial(inputs)
        return bool((lean(trial, inputs) - plain).norm() <= 1e-5 * plain.norm())
    except (AttributeError, RuntimeError, StopIteration, TypeError):
        return False


def by_hand(*linears: nn.Module) -> bool:
    """Whether a backward pass of ours serves these layers. The compiler makes its own."""
    wanted = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return wanted and all(type(each) is nn.Linear for each in linears)


def _gated(module: Any, inputs: Tensor) -> Tensor:
    return down(module, module.gate_proj(inputs), module.up_proj(inputs))


def down(mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
    """The rest of a gated MLP, from its two projections."""
    linear = mlp.down_proj
    if not torch.is_grad_enabled():
        outputs: Tensor = linear.forward(mlp.act_fn(gate).mul_(up))
    elif by_hand(linear) and linear.bias is None:
        apply: Any = _Down.apply
        outputs = apply(gate, up, linear.weight, mlp.act_fn)
    else:
        outputs = linear(mlp.act_fn(gate) * up)
    return outputs


class _Down(torch.autograd.Function):
    """Keeps neither the activation nor the product, and works in place, which leaves no gaps."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, activation: Any) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        product: Tensor = activation(gate).mul_(up)
        return product @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        with torch.enable_grad():
            active = ctx.activation(gate := gate.detach().requires_grad_())
        of_product, of_weight = gradient @ weight, None
        if ctx.needs_input_grad[2]:
            of_weight = gradient.flatten(0, -2).T @ (active * up).flatten(0, -2)
        of_up = of_product * active
        return *torch.autograd.grad(active, gate, of_product.mul_(up)), of_up, of_weight, None


def norm(module: Any, inputs: Tensor) -> Tensor:
    run: Any = _RmsNorm.apply if torch.is_grad_enabled() else _RmsNorm.forward
    outputs: Tensor = run(inputs, module.weight, module.variance_epsilon)
    return outputs


class _RmsNorm(torch.autograd.Function):
    """On a CPU, torch's own keeps several float32 copies of its input."""

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rms_norm(inputs, weight, epsilon)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.epsilon = inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight = ctx.saved_tensors
        return *norm_backward(gradient, inputs, weight, ctx.epsilon)[:2], None


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _normalised(inputs, epsilon)[0].mul_(weight.float()).to(inputs.dtype)


def _normalised(inputs: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """In float32, and the factor by which each row was multiplied."""
    wide = inputs.to(torch.float32, copy=True)
    lengths = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = torch.full_like(lengths, epsilon).addcmul_(lengths, lengths, value=1 / wide.shape[-1])
    return wide.mul_(scale.rsqrt_()), scale


def norm_backward(
    gradient: Tensor, inputs: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the inputs and of the weight, and the normalised inputs in float32."""
    (normed, scale), weight = _normalised(inputs, epsilon), weight.float()
    wide = gradient.to(torch.float32, copy=True)
    products = wide * normed
    along = (products @ weight)[..., None]
    wide.mul_(weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(scale)
    return wide.to(inputs.dtype), products.sum_to_size(weight.shape), normed
