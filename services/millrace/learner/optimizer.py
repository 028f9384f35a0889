"""AdamW on float32 master weights, behind a model that computes in a narrower type.

With several ranks, each holds the rows of every tensor that it holds of the model.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from millrace.errors import Refusal
from millrace.models.loading import is_router, load_model
from millrace.models.policy import Policy
from millrace.models.ranks import Ranks

_LOW = 2**16 - 1  # the bits of a float32 that bfloat16 lacks


@dataclass(frozen=True)
class AdamSettings:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0


class Optimizer:
    def __init__(self, policy: Policy, settings: AdamSettings, freeze_router: bool = False) -> None:
        self._policy, self._max_norm, ranks = policy, settings.max_grad_norm, policy.ranks
        names = [name for name in policy.parameters if not (freeze_router and is_router(name))]
        if freeze_router and len(names) == len(policy.parameters):
            raise Refusal("model.freeze_router: no router was found among the trained weights")
        if policy.spec.lora:
            start = {name: ranks.local(policy.parameters[name]) for name in names}
        else:
            # As stored, since the model's own values have been rounded.
            stored = dict(load_model(policy.spec, "auto").named_parameters())
            start = {name: ranks.part(stored[name].detach()) for name in names}
        self.master = {
            n: t.to(policy.device, torch.float32, copy=True).contiguous() for n, t in start.items()
        }
        if policy.weights_dtype == torch.bfloat16:
            for number, (name, master) in enumerate(self.master.items()):
                dither(master, policy.parameters[name].shape, ranks, number)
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
            if ranks.size == 1:  # so that the narrow gradients never all exist at once
                # The garbage collector cannot see through a hook, so it must not hold `self`.
                collect = partial(_collect, ranks, self.gradients[name])
                parameter.register_post_accumulate_grad_hook(collect)
        if ranks.size == 1 and policy.device.type == "cpu":
            # A pack reads few of its rows, and a dense gradient would be a pass over them all.
            policy.model.get_input_embeddings().sparse = True  # type: ignore[assignment]
            policy.head.train_in_slices(
                {policy.parameters[name]: total for name, total in self.gradients.items()}
            )

    def backward(self, loss: Tensor) -> None:
        """Adds the gradient of this rank's loss, and of the others', to the float32 total."""
        (loss * self._policy.ranks.size).backward()  # FSDP2 averages over the ranks
        for name, total in self.gradients.items():
            _collect(self._policy.ranks, total, self._policy.parameters[name])

    def step(self, learning_rate: float) -> float:
        """Applies and clears the gradient, and returns its norm. A non-finite one is dropped."""
        gradients = list(self.gradients.values())
        # Row by row, because one float32 sum over millions of squares loses digits.
        norms = [torch.atleast_2d(gradient).norm(dim=-1).double().norm() for gradient in gradients]
        norm = math.hypot(*self._policy.ranks.gather(torch.stack(norms).norm().item()))
        if math.isfinite(norm):
            if self._max_norm is not None and norm > self._max_norm:
                torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
            self.refresh()
        self.clear()
        return norm

    def clear(self) -> None:
        torch._foreach_zero_(list(self.gradients.values()))

    def refresh(self) -> None:
        """Makes the model's weights the rounded master weights."""
        self._policy.assign(self.master)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, to save or to load into."""
        return {
            f"{kind}/{name}": tensor
            for name, master in self.master.items()
            for kind, tensor in {"master": master, **self._adam.state[master]}.items()
        }

    def tensors(self) -> list[Tensor]:
        moments = [tensor for state in self._adam.state.values() for tensor in state.values()]
        return [*self.master.values(), *self.gradients.values(), *moments]


def dither(master: Tensor, whole: torch.Size, ranks: Ranks, seed: int) -> None:
    """Moves each weight that bfloat16 holds exactly to a random place that still rounds to it.

    From the middle of that range, no update would show until they add up to half of it. From a
    random place, the rounded weights are right on average after the first.
    """
    random = torch.Generator().manual_seed(seed)
    draw = partial(torch.randint, _LOW + 1, dtype=torch.int32, generator=random)
    # One number for each row and each column, so that every rank can find its own.
    rows = ranks.part(draw((*whole[:1], *(1 for _ in whole[1:])))).to(master.device)
    offsets = (rows + draw(whole[1:]).to(master.device)).bitwise_and_(_LOW)
    offsets.clamp_(max=_LOW - 1).sub_(_LOW // 2)  # short of a tie on both sides
    bits = master.view(torch.int32)
    exact = (bits & _LOW == 0) & (master / 2 != master)  # zero and infinity stay
    bits.add_(offsets.mul_(exact))


def _collect(ranks: Ranks, total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.is_sparse:
        total.add_(parameter.grad.float())
    elif parameter.grad is not None:
        parts = total.view(-1), ranks.local(parameter.grad).reshape(-1)
        # A CPU widens the whole operand first, which should stay in its cache.
        size = 2**20 if total.is_cpu else max(1, total.numel())
        for into, part in zip(*(each.split(size) for each in parts), strict=True):
            into.add_(part)
    parameter.grad = None
