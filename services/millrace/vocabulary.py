"""The values that the services pass to one another.

Shapes are given in letters: L tokens in a trace, T tokens that the policy chose in a sample.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["stop", "length", "turns", "time"]
Mishap = Literal["error", "timeout"]  # what befell a sample's reward
Fate = Literal["trained", "filtered", "failed"]
Role = Literal["rollout", "teacher", "learner"]
EngineKind = Literal["auto", "torch", "vllm"]
Message = dict[str, Any]

# What a rollout worker's heartbeat says that it is doing with its samples.
GENERATING, REWARDING = "samples being generated", "samples awaiting their reward"
ACTING = "samples awaiting a tool, environment or program"

MAX_GROUP_SIZE, MAX_TOKENS = 4096, 2**24
# The usual size of a micro-batch.
CPU_PACK_TOKENS, GPU_PACK_TOKENS = 1024, 8192


class Ticket(NamedTuple):
    """Names a group: its place in data order, or in the evaluation after step `evaluation`."""

    number: int
    evaluation: int | None = None


@dataclass(frozen=True, eq=False)
class Prompt:
    """The learner's request for one group."""

    ticket: Ticket
    agent: str
    row: str  # JSON, as the user wrote it
    tokens: Ids
    samples: int
    max_tokens: int
    temperature: float
    oldest_version: int
    chat: str = "{}"  # JSON of the row's `prompt` and `tools`, as the template got them


@dataclass(frozen=True, eq=False)
class Trace:
    """A token sequence [L], and which of its tokens the policy chose [L]. Never the first."""

    tokens: Ids
    chosen: NDArray[np.bool_]

    @classmethod
    def of(cls, prompt: Ids, completion: Ids) -> "Trace":
        tokens = np.concatenate([prompt, completion], dtype=np.int32)
        return cls(tokens, np.arange(len(tokens)) >= len(prompt))

    @property
    def longest_turn(self) -> int:
        """The most chosen tokens in a row."""
        return int(np.diff(np.flatnonzero(~np.r_[self.chosen, False])).max()) - 1


class Thread(TypedDict):
    """One trace as chat messages, of which the first `opening` were its prompt."""

    messages: list[Message]
    tools: Any
    opening: int


def conversation(prompt: str | list[Message]) -> list[Message]:
    """Text is a user's message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def followed_by(messages: list[Message], text: str) -> list[Message]:
    """With a further paragraph from the user, since templates want the roles to alternate."""
    *earlier, last = messages
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": text}]
    return [*earlier, last | {"content": f"{last['content']}\n\n{text}"}]


@dataclass(frozen=True, eq=False)
class Sample:
    """One episode. Per-token arrays [T] cover the chosen tokens of all traces, in order."""

    traces: tuple[Trace, ...]
    logprobs: Floats
    versions: Ids
    finish: Finish
    text: str
    reward: float | None = None
    feedback: str | None = None
    extra: Mapping[str, float] = field(default_factory=dict)
    teacher_logprobs: Floats | None = None
    mishap: Mishap | None = None
    transcript: str | None = None  # of an episode with turns: JSON of a `Thread` for each trace
    counts: Mapping[str, float] = field(default_factory=dict)  # of its turns and tool calls


@dataclass(frozen=True, eq=False)
class Group:
    """All samples of one row. `error` says why the group, or a reward in it, is missing."""

    ticket: Ticket
    agent: str = ""
    samples: tuple[Sample, ...] = ()
    error: str | None = None

    @property
    def versions(self) -> tuple[int, int] | None:
        """The oldest and the newest weights that sampled a token."""
        if not self.samples:
            return None
        versions = np.concatenate([sample.versions for sample in self.samples])
        return int(versions.min()), int(versions.max())


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: int
    targets: tuple[str, ...] | None = None  # all linear layers but the head and the routers
    seed: int = 0


@dataclass(frozen=True)
class ModelSpec:
    """Which model to load and in what precision."""

    path: str
    revision: str | None = None
    weights_dtype: Literal["bfloat16", "float32"] = "bfloat16"
    compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    lora: Lora | None = None
    trust_remote_code: bool = False
    called: str = field(default="", compare=False)  # in the job, if `path` is a copy of it

    @property
    def name(self) -> str:
        return self.called or self.path


@dataclass(frozen=True)
class EngineSpec:
    """How to serve a model. Equal specs can share a loaded engine."""

    model: ModelSpec
    kind: EngineKind = "auto"
    tensor_parallel: int = 1
    max_length: int | None = None
    max_samples: int = 256  # generated at a time
    cache_bytes: int = 2**30  # the torch engine's room for keys and values
    memory_share: float | None = None  # of each of its GPUs
