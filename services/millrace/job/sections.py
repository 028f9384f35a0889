"""The sections of a job file. docs/job-file.md describes each setting."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from millrace import rewards
from millrace.vocabulary import EngineKind


def _reward(reference: str) -> str:
    if reference not in rewards.__all__ and not re.fullmatch(r".+:\w+", reference):
        built_in = ", ".join(rewards.__all__)
        raise ValueError(f"{reference!r} is not FILE.py:NAME, package.module:NAME, or {built_in}")
    return reference


Name = Annotated[str, Field(min_length=1, max_length=200)]
Reward = Annotated[str, AfterValidator(_reward)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
GroupSize = Annotated[int, Field(ge=1, le=4096)]
AlgorithmSettings = Annotated[
    dict[str, Any], BeforeValidator(lambda v: {"name": v} if isinstance(v, str) else v)
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    shorthand: ClassVar[str | None] = None  # the setting that a bare string stands for

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: Any) -> Any:
        return {cls.shorthand: given} if cls.shorthand and isinstance(given, str) else given

    @field_validator("*", mode="before")
    @classmethod
    def _not_a_switch(cls, given: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(given, bool)
            and cls.model_fields[info.field_name or ""].annotation is not bool
        ):
            raise PydanticCustomError("switch", "Input should be a value")
        return given

    def refuse_unless(self, read: bool, key: str, needs: str) -> None:
        if not read and getattr(self, key) != type(self).model_fields[key].default:
            raise ValueError(f"{key}: has no effect without {needs}")


class Pretrained(Section):
    shorthand = "path"
    path: Annotated[str, Field(min_length=1)]
    revision: str | None = None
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


class Source(Section):
    shorthand = "path"
    path: str
    agent: Name | None = None


Sources = Annotated[
    list[Source], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)
]


class Agent(Section):
    reward: Reward | None = None
    algorithm: AlgorithmSettings | None = None


class Prompting(Section):
    system: str | None = None
    template_args: dict[str, Any] = {}


class Sampling(Section):
    group_size: GroupSize = 8
    max_tokens: PositiveInt = 512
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
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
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


class Eval(Section):
    shorthand = "data"
    data: Sources
    every: PositiveInt | None = None
    samples: GroupSize = 1
    temperature: NonNegativeFloat = 1.0
    max_tokens: PositiveInt | None = None
    success_threshold: float = 1.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.refuse_unless(self.temperature > 0, "samples", "a temperature above 0")
        return self


class Checkpoint(Section):
    every: PositiveInt = 50
    keep: PositiveInt = 2


class Rollout(Served):
    max_samples: PositiveInt = 256
    cache_gb: PositiveFloat | None = None
    reward_processes: Annotated[int, Field(ge=1, le=256)] = 4
    reward_timeout: PositiveFloat = 60.0
