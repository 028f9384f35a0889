"""An algorithm, as plain data. docs/algorithms.md gives the meaning of each setting."""

from dataclasses import dataclass
from typing import ClassVar, Literal

GroupEstimator = Literal["grpo", "dr_grpo", "rloo"]


class _Closed:
    # Lets the job schema validate these classes without this module importing pydantic.
    __pydantic_config__: ClassVar[dict[str, object]] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True)
class Correction(_Closed):
    kind: Literal["truncate", "mask", "seq_mask"] = "truncate"
    low: float = 0.0
    high: float = 2.0


@dataclass(frozen=True)
class Kl(_Closed):
    estimator: Literal["k1", "k2", "k3", "k3_ratio"] = "k3_ratio"
    coef: float = 0.01


@dataclass(frozen=True)
class Overlong(_Closed):
    buffer: int
    factor: float = 1.0


@dataclass(frozen=True)
class Algorithm(_Closed):
    name: str = "grpo"

    estimator: str = "grpo"
    eps: float = 1e-6
    gamma: float = 1.0
    kl_coef: float | None = None
    advantage_clip: float | None = None
    outcome_weight: float = 0.0
    outcome_estimator: GroupEstimator = "grpo"

    surrogate: str = "clip"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    ratio_min: float = 0.0
    ratio_max: float = 5.0
    tau_pos: float = 1.0
    tau_neg: float = 1.05

    anchor: Literal["current", "proximal", "behaviour"] = "current"
    correction: Correction | None = Correction()
    kl: Kl | None = None
    reduction: Literal["token_mean", "seq_mean", "constant"] = "seq_mean"
    max_length: int | None = None

    dynamic_sampling: bool = False
    overlong: Overlong | None = None
    mask_truncated: bool = False

    form: Literal["hybrid", "paper"] | None = None
    policy_weight: float = 1.0
    distill_weight: float = 1.0
    divergence: Literal["sampled", "topk", "full"] = "sampled"
    top_k: int = 100
    tail: bool = True
    alpha: float = 1.0
    is_clip: float | None = 2.0
    demonstration: Literal["best", "first_other", "never"] = "best"
    feedback: Literal["always", "fallback", "never"] = "never"
    success_threshold: float = 1.0
    strip_reasoning: bool = True
    teacher: Literal["live", "ema", "frozen"] = "live"
    ema_rate: float = 0.05

    @property
    def distils(self) -> bool:
        """Whether groups need the scores of a teacher service."""
        return self.estimator == "opd"

    @property
    def teaches_itself(self) -> bool:
        return self.form is not None

    @property
    def needs_reward(self) -> bool:
        return not self.distils or self.outcome_weight != 0

    @property
    def compares_samples(self) -> bool:
        """Whether a sample's advantage comes from the other rewards of its group."""
        return self.needs_reward and self.estimator != "reinforce_pp" and self.policy_weight != 0

    @property
    def needs_reference(self) -> bool:
        return self.kl is not None or bool(self.kl_coef)
