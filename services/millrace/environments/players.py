"""Environments, which answer the policy's turns, and programs, which ask for them."""

import inspect
import json
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from millrace.errors import Refusal
from millrace.rewards.styles import verdict_of
from millrace.usercode.results import then


class Environment:
    """Makes a new instance of the user's class for each episode."""

    about = None

    def __init__(self, reference: str, kind: Callable[..., Any], _: Mapping[str, Any]) -> None:
        if not all(callable(getattr(kind, name, None)) for name in ("reset", "step")):
            raise Refusal(f"{reference} must be a class with reset(row) and step(action)")
        self._kind = kind
        self._instance: Any = None

    def __call__(self, method: str, argument: str) -> Any:
        if method == "reset":
            self._instance = instance = self._kind()
            return then(instance.reset(json.loads(argument)), _opening)
        if method == "step":
            return then(self._instance.step(argument), _outcome)
        closing, self._instance = getattr(self._instance, "close", lambda: None), None
        return then(closing(), lambda _: None)


@dataclass(frozen=True)
class Endpoint:
    """Where a program reaches the policy. The key is good for its own episode only."""

    base_url: str
    api_key: str
    model: str


class Program:
    about = None

    def __init__(self, reference: str, play: Callable[..., Any], _: Mapping[str, Any]) -> None:
        self._play = play
        try:
            inspect.signature(play, annotation_format=Format.STRING).bind(None, {})
        except TypeError:
            raise Refusal(f"{reference} must take two arguments: endpoint and row") from None

    def __call__(self, endpoint: dict[str, str], row: str) -> Any:
        return then(self._play(Endpoint(**endpoint), json.loads(row)), verdict_of)


def _opening(result: object) -> str | None:
    observation = result[0] if isinstance(result, tuple) else result  # Gymnasium adds its info
    return None if observation is None else str(observation)


def _outcome(result: Any) -> dict[str, Any]:
    """From `(observation, reward, done)`, or Gymnasium's five."""
    if not isinstance(result, tuple) or len(result) not in (3, 5):
        raise ValueError(f"step returned {result!r:.80}, not (observation, reward, done)")
    observation, reward, *ends = result[:4]
    verdict = verdict_of(0 if reward is None else reward)
    return verdict | {
        "observation": "" if observation is None else str(observation),
        "done": any(ends),
    }
