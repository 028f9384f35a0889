"""A sample while it is being generated."""

from dataclasses import dataclass, field

import numpy as np

from millrace.engines.protocol import Completion, Request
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

    @property
    def sequence(self) -> Ids:
        return np.concatenate([self.request.tokens, np.array(self.tokens, np.int32)])

    def append(self, token: int, logprob: float, version: int) -> None:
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
