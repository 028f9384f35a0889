"""A sample while it is being generated."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from millrace.engines.protocol import Completion, Request
from millrace.models.tree import Nodes
from millrace.vocabulary import Finish, Ids


@dataclass(eq=False)
class Branch:
    """One sample. It has its own generator, so its draws do not depend on what runs beside it."""

    request: Request
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    completion: Completion | None = None
    lineage: Hashable = field(init=False)  # equal among live samples that are equal so far

    def __post_init__(self) -> None:
        self.lineage = self.request.tokens.tobytes(), self.request.temperature

    @property
    def sequence(self) -> Ids:
        return np.concatenate([self.request.tokens, np.array(self.tokens, np.int32)])

    def append(self, token: int, logprob: float, version: int, kind: int) -> None:
        """`kind` is from `twins` of all live samples."""
        self.lineage = kind, token
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        if self.request.ends(self.tokens):
            self._end("stop")
        elif len(self.tokens) == self.request.max_tokens:
            self._end("length")

    def _end(self, finish: Finish) -> None:
        self.completion = Completion(
            tokens=np.array(self.tokens, np.int32),
            logprobs=np.array(self.logprobs, np.float32),
            versions=np.array(self.versions, np.int32),
            finish=finish,
        )


def twins(branches: Sequence[Branch]) -> tuple[Nodes, Nodes]:
    """Samples that are equal so far are of one kind, and only one of them needs computing.

    Returns one sample [U] of each kind, and each sample's kind [B].
    """
    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(branch.lineage, len(numbers)) for branch in branches])
    return np.unique(kinds, return_index=True)[1], kinds
