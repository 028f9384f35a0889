"""Algorithm presets, and the rules that refuse an inert or contradictory setting."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter

from millrace.objectives.settings import Algorithm, Correction, Overlong

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "grpo": {},
    "dapo": {
        "clip_high": 0.28,
        "reduction": "token_mean",
        "dynamic_sampling": True,
        "overlong": {},
    },
    "dr_grpo": {"estimator": "dr_grpo", "reduction": "constant"},
    "gspo": {"surrogate": "gspo", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"surrogate": "cispo", "reduction": "token_mean"},
    "sapo": {"surrogate": "sapo"},
    "rloo": {"estimator": "rloo", "surrogate": "reinforce", "reduction": "token_mean"},
    "reinforce_pp": {"estimator": "reinforce_pp", "kl_coef": 0.01},
    "reinforce_pp_baseline": {"estimator": "reinforce_pp_baseline", "kl": {"estimator": "k2"}},
    "mopd": {
        "estimator": "opd",
        "surrogate": "reinforce",
        "reduction": "token_mean",
        "correction": {"kind": "mask", "low": 0.2},
    },
    "sdpo": {"form": "hybrid"},
}
_PAPER_FORM = {
    "policy_weight": 0,
    "divergence": "topk",
    "reduction": "token_mean",
    "demonstration": "first_other",
    "feedback": "fallback",
    "teacher": "ema",
}
_ESTIMATORS = ("grpo", "dr_grpo", "rloo", "reinforce_pp", "reinforce_pp_baseline", "opd")
_SURROGATES = ("clip", "gspo", "cispo", "sapo", "reinforce")


def _own(name: str) -> bool:
    return ":" in name


def _surrogate(*names: str) -> Callable[[Algorithm], bool]:
    return lambda a: bool(a.policy_weight) and (a.surrogate in names or _own(a.surrogate))


def _normalises(a: Algorithm) -> bool:
    name = a.outcome_estimator if a.distils else a.estimator
    return a.compares_samples and (name == "grpo" or _own(name))


# Settings that only some algorithms read: the names, when they are read, and that in words.
_READ_WHEN: list[tuple[str, Callable[[Algorithm], bool], str]] = [
    ("estimator surrogate", lambda a: bool(a.policy_weight), "with a policy_weight above 0"),
    ("eps", _normalises, "by the grpo estimator"),
    ("gamma", lambda a: a.estimator == "reinforce_pp", "by reinforce_pp"),
    ("kl_coef", lambda a: a.estimator == "reinforce_pp", "by reinforce_pp; others take kl.coef"),
    ("advantage_clip outcome_weight", lambda a: a.distils, "by the opd estimator"),
    ("outcome_estimator", lambda a: bool(a.outcome_weight), "with an outcome_weight"),
    ("clip_low clip_high", _surrogate("clip", "gspo"), "by the clip and gspo surrogates"),
    ("dual_clip", _surrogate("clip"), "by the clip surrogate"),
    ("ratio_min ratio_max", _surrogate("cispo"), "by the cispo surrogate"),
    ("tau_pos tau_neg", _surrogate("sapo"), "by the sapo surrogate"),
    ("dynamic_sampling", lambda a: not a.distils, "without opd, under which flat groups teach"),
    (
        "overlong",
        lambda a: a.needs_reward and bool(a.policy_weight),
        "where rewards are trained on",
    ),
    (
        "max_length",
        lambda a: a.reduction == "constant" or a.overlong is not None,
        "by the constant reduction and the overlong penalty",
    ),
    (
        "form policy_weight distill_weight divergence alpha is_clip demonstration feedback teacher",
        lambda a: a.name == "sdpo",
        "by sdpo",
    ),
    (
        "success_threshold strip_reasoning",
        lambda a: a.teaches_itself and a.demonstration != "never",
        "by sdpo with demonstrations",
    ),
    ("top_k tail", lambda a: a.divergence == "topk", "by sdpo's topk divergence"),
    ("ema_rate", lambda a: a.teacher == "ema", "by sdpo's ema teacher"),
]


def resolve(given: Mapping[str, Any], minibatches: int, max_tokens: int) -> Algorithm:
    """The named preset, under the user's settings, over the defaults that follow from both."""
    name = given.get("name", "grpo")
    if not isinstance(name, str) or name not in PRESETS:
        raise ValueError(f"name: {name!r} is not one of {', '.join(PRESETS)}")
    preset = {**PRESETS[name], **(_PAPER_FORM if given.get("form") == "paper" else {})}
    settings = {**preset, **given}
    for key in ("correction", "kl", "overlong"):
        base, own = preset.get(key, {}), settings.get(key)
        if isinstance(own, dict) and own.get("kind", base.get("kind")) == base.get("kind"):
            settings[key] = {**base, **own}
    if isinstance(own := settings.get("correction"), dict) and "mask" in str(own.get("kind")):
        settings["correction"] = {"low": 0.5, "high": 5, **own}
    if isinstance(own := settings.get("overlong"), dict):
        settings["overlong"] = {**asdict(Overlong(buffer=max(1, max_tokens // 5))), **own}
    algorithm = TypeAdapter(Algorithm).validate_python(settings)

    def default(key: str, value: object) -> None:
        nonlocal algorithm
        if key not in given and key not in _unread(algorithm):
            algorithm = replace(algorithm, **{key: value})  # type: ignore[arg-type]

    if algorithm.surrogate != "reinforce" and minibatches > 1:
        default("anchor", "proximal")
    elif algorithm.surrogate in ("sapo", "cispo") or _own(algorithm.surrogate):
        default("anchor", "behaviour")
    if algorithm.anchor == "behaviour":
        default("correction", None)
        default("dual_clip", 3.0 if algorithm.surrogate == "clip" else None)
    default("alpha", 1.0 if algorithm.divergence == "sampled" else 0.5)
    default("max_length", max_tokens)
    for key, reason in _unread(algorithm).items():
        if given.get(key) is not None:
            raise ValueError(f"{key}: has no effect here; it is read only {reason}")
    return algorithm


def settings_of(algorithm: Algorithm) -> dict[str, Any]:
    """Every setting that the algorithm reads. `resolve` gives the same algorithm back."""
    unread = _unread(algorithm)
    return {key: value for key, value in asdict(algorithm).items() if key not in unread}


def faults(a: Algorithm, group_size: int, minibatches: int, staleness: int) -> Iterator[str]:
    """What is contradictory in an algorithm, or between it and the job around it."""
    correction = a.correction or Correction()
    rules = {
        f"estimator: {a.estimator!r} is not one of {', '.join(_ESTIMATORS)}, or FILE.py:NAME": (
            a.estimator not in _ESTIMATORS and not _own(a.estimator)
        ),
        f"surrogate: {a.surrogate!r} is not one of {', '.join(_SURROGATES)}, or FILE.py:NAME": (
            a.surrogate not in _SURROGATES and not _own(a.surrogate)
        ),
        f"estimator: {a.estimator} compares samples, so sampling.group_size must be at least 2": (
            a.compares_samples and group_size < 2
        ),
        "dynamic_sampling: would drop every group of one; raise sampling.group_size": (
            a.dynamic_sampling and group_size < 2
        ),
        "demonstration: needs a sibling; raise sampling.group_size, or switch feedback on": (
            a.teaches_itself and a.feedback == "never" and group_size < 2
        ),
        "demonstration: with feedback also never, the self-teacher is shown nothing": (
            a.demonstration == a.feedback == "never"
        ),
        "form: must be hybrid or paper": a.name == "sdpo" and a.form is None,
        "kl: reinforce_pp puts the KL in the reward; set kl_coef instead": (
            a.estimator == "reinforce_pp" and a.kl is not None
        ),
        "kl.estimator: k1 has no gradient as a loss; use k2, k3 or k3_ratio": (
            a.kl is not None and a.kl.estimator == "k1"
        ),
        "kl.coef: must be above 0; kl: null switches the term off": (
            a.kl is not None and a.kl.coef <= 0
        ),
        "dual_clip: must be above 1": a.dual_clip is not None and a.dual_clip <= 1,
        "reduction: gspo needs seq_mean": a.surrogate == "gspo" and a.reduction != "seq_mean",
        "max_length: the constant reduction and the overlong penalty need one above 0": (
            (a.reduction == "constant" or a.overlong is not None) and (a.max_length or 0) < 1
        ),
        "overlong: buffer must be from 1 to max_length, and factor above 0": (
            a.overlong is not None
            and not (0 < a.overlong.buffer <= (a.max_length or 0) and a.overlong.factor > 0)
        ),
        "correction.low: must be from 0 to correction.high": (
            not 0 <= correction.low <= correction.high
        ),
        "ratio_min: must be from 0 to ratio_max": not 0 <= a.ratio_min <= a.ratio_max,
        f"anchor: under current the ratio is 1, so {a.surrogate} would do nothing": (
            a.anchor == "current" and a.surrogate in ("sapo", "cispo")
        ),
        "anchor: current needs train.minibatches: 1; use proximal": (
            a.anchor == "current" and minibatches > 1 and a.surrogate != "reinforce"
        ),
        "anchor: the reinforce surrogate has no ratio, and needs current": (
            a.surrogate == "reinforce" and a.anchor != "current"
        ),
        "correction: the behaviour anchor already sees the sampler's gap; set it to null": (
            a.anchor == "behaviour" and a.correction is not None
        ),
        "correction: stale samples need one, or the behaviour anchor, or train.max_staleness: 0": (
            staleness > 0 and a.anchor != "behaviour" and a.correction is None
        ),
        "estimator: opd cannot be combined with sdpo": a.distils and a.teaches_itself,
        "alpha: the sampled divergence estimates the reverse KL only, so it must be 1": (
            a.divergence == "sampled" and a.alpha != 1
        ),
    }
    yield from (message for message, broken in rules.items() if broken)
    for key in ("alpha", "ema_rate", "gamma", "clip_low"):
        if not 0 <= getattr(a, key) <= 1:
            yield f"{key}: must be from 0 to 1"
    for key in ("tau_pos", "tau_neg", "is_clip", "distill_weight", "advantage_clip", "top_k"):
        if getattr(a, key) is not None and getattr(a, key) <= 0:
            yield f"{key}: must be above 0"
    for key in ("eps", "clip_high", "outcome_weight", "policy_weight", "kl_coef"):
        if (getattr(a, key) or 0) < 0:
            yield f"{key}: must not be negative"


def _unread(algorithm: Algorithm) -> dict[str, str]:
    return {
        key: reason
        for keys, is_read, reason in _READ_WHEN
        if not is_read(algorithm)
        for key in keys.split()
    }
