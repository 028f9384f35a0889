"""What the rollout and teacher services ask of an engine."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from millrace.vocabulary import Finish, Floats, Ids, Trace

Turn = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Version:
    """The policy's weights after `number` steps, by parameter name."""

    number: int
    tensors: Mapping[str, Tensor]


Borrow = Callable[[], AbstractContextManager[Version | None]]


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, to be completed once for each seed. Temperature 0 is greedy."""

    tokens: Ids
    seeds: Sequence[int]
    max_tokens: int
    temperature: float
    stops: Callable[[list[int]], bool]  # whether a completion has just ended
    oldest_version: int = 0


@dataclass(frozen=True, eq=False)
class Completion:
    """Sampled ids [T], the stop token included, with the log-prob and version of each."""

    tokens: Ids
    logprobs: Floats
    versions: Ids
    finish: Finish


class Engine(Protocol):
    def serving(self, turn: Turn, cache_bytes: int) -> AbstractContextManager[object]:
        """Generates, inside `turn`, until the block ends. Requests and version end with it."""

    def apply(self, borrow: Borrow) -> None:
        """Loads the weights that `borrow` lends, before the next token. Requests carry on."""

    def generate(self, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        """Admits the requests together and in order, once the weights are new enough."""

    def score(
        self, samples: Sequence[Sequence[Trace]], temperature: float, budget: int | None
    ) -> list[Floats]:
        """The log-probs [T] of each sample's chosen tokens."""
