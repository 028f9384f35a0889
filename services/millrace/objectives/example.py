"""A sample as the objectives see it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class Example:
    """Tensors are [T], over the tokens that count: masked ones are selected away beforehand.

    The learner fills in the optional fields that the algorithm needs.
    """

    group: int
    reward: float | None
    behaviour: Tensor
    proximal: Tensor | None = None
    reference: Tensor | None = None
    teacher: Tensor | None = None
    advantages: Tensor | None = None
    self_taught: bool = False

    def __len__(self) -> int:
        return len(self.behaviour)


def need(value: Tensor | None) -> Tensor:
    """A field that a valid algorithm guarantees."""
    if value is None:
        raise ValueError("the algorithm needs log-probs or advantages that were not computed")
    return value


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-20, 20).exp()
