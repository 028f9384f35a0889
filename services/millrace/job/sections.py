"""The sections of a job file on models and training. `make docs` lists them in the manual."""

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
    """A name on the hub, a folder, `server:/path` or `job:ID`."""
    revision: Name | None = None
    """A branch, tag or commit on the hub; by default the newest."""
    trust_remote_code: bool = False
    """Lets workers run the model's own code. It still needs a `tokenizer.json`."""


class Served(Section):
    engine: EngineKind = "auto"
    """`auto` is vLLM on a GPU and torch elsewhere."""
    tensor_parallel: PositiveInt = 1
    """GPUs for each worker, under vLLM."""

    @model_validator(mode="after")
    def _can_split(self) -> Self:
        self.refuse_unless(self.engine != "torch", "tensor_parallel", "the vllm engine")
        return self


class Teacher(Pretrained, Served):
    dtype: Literal["bfloat16", "float32"] | None = None
    """By default the student's."""
    max_length: PositiveInt | None = None
    """The longest sample that it may be sent; by default its context."""
    pool: Name | None = None
    """Only workers with this `MILLRACE_POOL` host it."""


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    """Of each adapter."""
    alpha: PositiveInt = 32
    """The update is scaled by `alpha / rank`."""
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Names of the modules to adapt."""


class Model(Pretrained):
    lora: Lora | None = None
    """Trains an adapter; `{}` takes the defaults."""
    freeze_router: bool = False
    """Leaves the routers of a mixture of experts as they are."""
    weights_dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """What the float32 master weights are rounded to for sampling, training and export."""
    compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` is `weights_dtype` on hardware with bfloat16 instructions, else `float32`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.weights_dtype, self.compute_dtype) == ("float32", "bfloat16"):
            raise ValueError("compute_dtype: bfloat16 cannot hold weights_dtype float32")
        if self.lora and self.freeze_router:
            raise ValueError("freeze_router: has no effect under lora, which leaves routers alone")
        return self


class Agent(Section):
    reward: Rewards | None = None
    """In place of the job's."""
    algorithm: AlgorithmSettings | None = None
    """In place of the job's. Without a `name`, it adjusts the job's."""
    tools: Tools = []
    """Functions as `FILE.py:NAME`, or `python` for the sandbox."""
    environment: Reference | None = None
    """A class with `reset` and `step`, as `FILE.py:NAME`."""
    program: Reference | None = None
    """A function that calls the policy as an OpenAI client, as `FILE.py:NAME`."""
    max_turns: Annotated[int, Field(ge=1, le=10_000)] = 8
    """The policy's turns in an episode."""
    episode_tokens: Tokens | None = None
    """The policy's tokens over all turns; by default `max_turns` times `max_tokens`."""
    max_length: Tokens | None = None
    """All tokens of a sequence; by default the prompt, `episode_tokens` and 4,096."""
    timeout: Seconds = 1800.0
    """Seconds for an episode."""
    tool_timeout: Seconds = 60.0
    """Seconds for a tool's call or an environment's step."""
    max_output: Count = 4000
    """Characters of a tool's or an environment's result."""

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
    """Samples a row."""
    max_tokens: Tokens = 512
    """New tokens a sample or turn. One that is cut off is scored and trained as it is."""
    temperature: PositiveFloat = 1.0
    """Used for every log-prob: the sampler's, learner's, reference's and teachers'."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a sample, and stay in it. The model's end-of-sequence ids do too."""

    @model_validator(mode="before")
    @classmethod
    def _whole_distribution(cls, given: Any) -> Any:
        for key in ("top_p", "top_k", "min_p", "repetition_penalty"):
            if isinstance(given, dict) and key in given:
                raise ValueError(f"{key}: not offered, since no correction can undo its bias")
        return given


class Train(Section):
    steps: Annotated[int, Field(ge=0, le=10**9)] | None = None
    """The data repeats as needed. 0 only evaluates."""
    epochs: Count | None = None
    """In place of `steps`; with neither, 1. The last batch may be short."""
    shuffle: bool = True
    """A new order each epoch."""
    groups_per_step: Annotated[int, Field(ge=1, le=65536)] = 8
    """Rows in a batch."""
    minibatches: PositiveInt = 1
    """Optimizer steps a batch, each on whole groups."""
    max_staleness: Annotated[int, Field(ge=0, le=64)] = 1
    """How many versions a group may lag behind the learner. 0 is synchronous."""
    max_tries: Annotated[int, Field(ge=1, le=1000)] = 10
    """A batch draws at most this many times its size to replace dropped groups."""
    learning_rate: NonNegativeFloat = 1e-6
    """Suits long runs of large models; short runs want more."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Over the planned steps."""
    warmup_steps: NonNegativeInt = 0
    """Linear, reaching the full rate at its last step."""
    min_learning_rate: NonNegativeFloat = 0.0
    """Where a decaying schedule ends."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's."""
    max_grad_norm: PositiveFloat | None = 1.0
    """`null` switches clipping off."""
    pack_tokens: PositiveInt | None = None
    """Tokens in a micro-batch. It bounds memory and does not change the result."""
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    """Recomputes layers in the backward pass; `auto` for packs that would not fit."""
    compile: bool = False
    """Runs the layers and the logits through `torch.compile`."""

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
    """Steps between checkpoints. The last step always has one."""
    minutes: PositiveFloat | None = 15.0
    """Also after the first step that ends this long after the last; `null` for never."""
    keep: Count = 2
    """How many are kept."""


class Rollout(Served):
    max_samples: PositiveInt = 256
    """Samples that one worker generates at a time."""
    cache_gb: Annotated[float, Field(gt=0, le=2**20)] | None = None
    """The torch engine's room for keys and values: 4 on a CPU, else its budget."""
    reward_concurrency: Annotated[int, Field(ge=1, le=4096)] = 256
    """Calls of rewards that one worker has under way."""
    reward_timeout: Seconds = 60.0
    """Seconds for one call."""
    reward_timeout_score: float | None = None
    """The reward of a sample whose call overran. Without it, it is unscored."""
    code_memory_gb: Annotated[float, Field(gt=0, le=2**20)] = 4.0
    """Above this, a worker starts no further process for the job's code."""
