"""What the rollout and teacher services ask of an engine."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from millrace.engines.host_copy import HostCopy
from millrace.vocabulary import Finish, Floats, Ids, Trace

Turn = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Version:
    """The policy's weights after `number` steps."""

    number: int
    copy: HostCopy


Borrow = Callable[[], AbstractContextManager[Version | None]]


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, to be completed once for each seed. Temperature 0 is greedy."""

    tokens: Ids
    seeds: Sequence[int]
    max_tokens: int
    temperature: float
    stop_ids: frozenset[int]
    stops: Callable[[list[int]], bool] | None = None  # any other way in which a completion ends
    oldest_version: int = 0
    episode: object = None  # while this lives, an engine may keep what the next turn will repeat

    def ends(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.stop_ids or bool(self.stops and self.stops(tokens))


@dataclass(frozen=True, eq=False)
class Completion:
    """Sampled ids [T], the stop token included, with the log-prob and version of each."""

    tokens: Ids
    logprobs: Floats
    versions: Ids
    finish: Finish


class Engine(Protocol):
    def serving(self, turn: Turn) -> AbstractContextManager[object]:
        """Generates, inside `turn`, until the block ends. Requests and version end with it."""

    def apply(self, borrow: Borrow) -> None:
        """Loads the weights that `borrow` lends, before the next token. Requests carry on."""

    def generate(self, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        """Admits the requests together and in order, once the weights are new enough."""

    def score(
        self, samples: Sequence[Sequence[Trace]], temperature: float, budget: int | None
    ) -> list[Floats]:
        """The log-probs [T] of each sample's chosen tokens."""

    def sleep(self) -> None:
        """Frees the device's memory. Only between turns, and harmless when asleep."""

    def wake(self) -> None:
        """Undoes `sleep`, and is harmless when awake."""

    def close(self) -> None:
        """Unloads the model."""


def require_same_tensors(version: Version, shapes: Mapping[str, Sequence[int]]) -> None:
    theirs = {(slot.name, tuple(slot.shape)) for slot in version.copy.layout}
    if odd := sorted({name for name, _ in theirs ^ {(n, tuple(s)) for n, s in shapes.items()}}):
        raise ValueError(f"version {version.number} does not fit the model at {odd[:5]}")
