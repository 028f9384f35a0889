"""AdamW on float32 master weights, behind a model that computes in a narrower type."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from millrace.models.policy import Policy, load_model


@dataclass(frozen=True)
class AdamSettings:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0


class Optimizer:
    def __init__(self, policy: Policy, settings: AdamSettings) -> None:
        self._policy, self._max_norm = policy, settings.max_grad_norm
        self.master = {
            name: parameter.detach().to(policy.device, copy=True)
            for name, parameter in load_model(policy.spec, torch.float32).named_parameters()
        }
        self.gradients = {name: torch.zeros_like(master) for name, master in self.master.items()}
        self._adam = torch.optim.AdamW(
            self.master.values(),
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        for name, master in self.master.items():
            master.grad = self.gradients[name]
            # Made now, not at the first step, so that a checkpoint has something to load into.
            self._adam.state[master] = {
                "step": master.new_zeros(()),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
            parameter = policy.parameters[name].requires_grad_()
            parameter.register_post_accumulate_grad_hook(partial(_collect, master.grad))

    def step(self, learning_rate: float) -> float:
        """Applies and clears the gradient, and returns its norm. A non-finite one is dropped."""
        gradients = list(self.gradients.values())
        # Row by row, because one float32 sum over millions of squares loses digits.
        norms = [torch.atleast_2d(gradient).norm(dim=-1).double().norm() for gradient in gradients]
        norm = torch.stack(norms).norm()
        if norm.isfinite():
            if self._max_norm is not None and norm > self._max_norm:
                torch._foreach_mul_(gradients, self._max_norm / (float(norm) + 1e-6))
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
            self.refresh()
        torch._foreach_zero_(gradients)
        return float(norm)

    def refresh(self) -> None:
        """Makes the model's weights the rounded master weights."""
        for name, master in self.master.items():
            self._policy.assign(name, master)

    def state(self) -> dict[str, Any]:
        """The live tensors, to save or to load into."""
        adam = {name: self._adam.state[master] for name, master in self.master.items()}
        return {"master": self.master, "adam": adam}


def _collect(total: Tensor, parameter: Tensor) -> None:
    """Gradients add up in float32, and the narrow copy is freed as soon as it exists."""
    if parameter.grad is not None:
        total.add_(parameter.grad)
        parameter.grad = None
