"""A user's own advantage or surrogate, held to the shape that the built-in ones return."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from millrace.errors import Failure
from millrace.objectives.advantages import Estimator, Outcomes
from millrace.objectives.settings import Algorithm
from millrace.objectives.surrogates import Loss, Surrogate, Tokens
from millrace.usercode.loading import their_traceback


def as_estimator(name: str, function: Callable[..., Any]) -> Estimator:
    def estimator(group: Outcomes, algorithm: Algorithm) -> Tensor:
        return _shaped(name, _call(name, function, group, algorithm), group.rewards, "sample")

    return estimator


def as_surrogate(name: str, function: Callable[..., Any]) -> Surrogate:
    def surrogate(tokens: Tokens, algorithm: Algorithm) -> Loss:
        result = _call(name, function, tokens, algorithm)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        if not _shaped(name, losses, tokens.logprobs, "token").requires_grad:
            raise Failure(f"{name} must depend on tokens.logprobs or tokens.ratio")
        return losses, {f"extra/{key}": values for key, values in metrics.items()}

    return surrogate


def _call(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise Failure(f"{name} failed:\n{their_traceback(error)}") from error


def _shaped(name: str, result: object, like: Tensor, unit: str) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != like.shape:
        got = (
            f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        )
        raise Failure(f"{name} must return a tensor with one value a {unit}, not {got}")
    return result
