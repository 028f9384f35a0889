"""The sections of a job file on models and training. docs/job-file.md describes each setting."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from millrace.job.code_sections import Reference, Rewards, Tools
from millrace.job.section import Count, GroupSize, Location, Name, Section, Tokens
from millrace.vocabulary import EngineKind

Fraction = Annotated[float, Field(ge=0, lt=1)]
Seconds = Annotated[float, Field(gt=0, le=86400)]
AlgorithmSettings = Annotated[
    dict[str, Any],
    BeforeValidator(lambda v: {"name": v} if isinstance(v, str) else v, dict[str, Any] | str),
]


class Pretrained(Section):
    shorthand = "path"
    path: Location
    revision: Name | None = None
    trust_remote_code: bool = False


class Served(Section):
    engine: EngineKind = "auto"
    tensor_parallel: PositiveInt = 1

    @model_validator(mode="after")
    def _can_split(self) -> Self:
        self.refuse_unless(self.engine != "torch", "tensor_parallel", "the vllm engine")
        return self


class Teacher(Pretrained, Served):
    dtype: Literal["bfloat16", "float32"] | None = None
    max_length: PositiveInt | None = None
    pool: Name | None = None


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    alpha: PositiveInt = 32
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None


class Model(Pretrained):
    lora: Lora | None = None
    freeze_router: bool = False
    weights_dtype: Literal["bfloat16", "float32"] = "bfloat16"
    compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.weights_dtype, self.compute_dtype) == ("float32", "bfloat16"):
            raise ValueError("compute_dtype: bfloat16 cannot hold weights_dtype float32")
        if self.lora and self.freeze_router:
            raise ValueError("freeze_router: has no effect under lora, which leaves routers alone")
        return self


class Agent(Section):
    reward: Rewards | None = None
    algorithm: AlgorithmSettings | None = None
    tools: Tools = []
    environment: Reference | None = None
    program: Reference | None = None
    max_turns: Annotated[int, Field(ge=1, le=10_000)] = 8
    episode_tokens: Tokens | None = None
    max_length: Tokens | None = None
    timeout: Seconds = 1800.0
    tool_timeout: Seconds = 60.0
    max_output: Count = 4000

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("max_turns", "episode_tokens", "max_length", "timeout"):
            self.refuse_unless(self.takes_turns, key, "tools, an environment or a program")
        for key in ("tool_timeout", "max_output"):
            self.refuse_unless(bool(self.tools or self.environment), key, "tools or an environment")
        if self.program and (self.tools or self.environment):
            raise ValueError("program: brings its own tools, and takes no others or environment")
        names = [tool.rpartition(":")[2] for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("tools: two have the same name")
        return self

    @property
    def takes_turns(self) -> bool:
        return bool(self.references)

    def token_budget(self, max_tokens: int) -> int:
        """The most that the policy may write in one sample, with `max_tokens` for a turn."""
        return self.episode_tokens or max_tokens * (self.max_turns if self.takes_turns else 1)

    @property
    def scores_itself(self) -> bool:
        return bool(self.environment or self.program)

    @property
    def references(self) -> list[str]:
        return list(filter(None, [*self.tools, self.environment, self.program]))


class Sampling(Section):
    group_size: GroupSize = 8
    max_tokens: Tokens = 512
    temperature: PositiveFloat = 1.0
    stop: list[Annotated[str, Field(min_length=1)]] = []

    @model_validator(mode="before")
    @classmethod
    def _whole_distribution(cls, given: Any) -> Any:
        for key in ("top_p", "top_k", "min_p", "repetition_penalty"):
            if isinstance(given, dict) and key in given:
                raise ValueError(f"{key}: not offered, since no correction can undo its bias")
        return given


class Train(Section):
    steps: Annotated[int, Field(ge=0, le=10**9)] | None = None
    epochs: Count | None = None
    shuffle: bool = True
    groups_per_step: Annotated[int, Field(ge=1, le=65536)] = 8
    minibatches: PositiveInt = 1
    max_staleness: Annotated[int, Field(ge=0, le=64)] = 1
    max_tries: Annotated[int, Field(ge=1, le=1000)] = 10
    learning_rate: NonNegativeFloat = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    min_learning_rate: NonNegativeFloat = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    adam_eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    pack_tokens: PositiveInt | None = None
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    compile: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("steps: contradicts epochs; give one, and leave the other out or null")
        if self.minibatches > self.groups_per_step:
            raise ValueError("minibatches: hold whole groups, so cannot exceed groups_per_step")
        self.refuse_unless(self.schedule != "constant", "min_learning_rate", "a decaying schedule")
        if self.min_learning_rate > self.learning_rate:
            raise ValueError("min_learning_rate: is above learning_rate")
        return self


class Checkpoint(Section):
    every: PositiveInt = 50
    minutes: PositiveFloat | None = 15.0
    keep: Count = 2


class Rollout(Served):
    max_samples: PositiveInt = 256
    cache_gb: Annotated[float, Field(gt=0, le=2**20)] | None = None
    reward_concurrency: Annotated[int, Field(ge=1, le=4096)] = 256
    reward_timeout: Seconds = 60.0
    reward_timeout_score: float | None = None
    code_memory_gb: Annotated[float, Field(gt=0, le=2**20)] = 4.0
