import pytest

from millrace.errors import Refusal
from millrace.job.algorithms import PRESETS
from millrace.job.schema import parse_job
from millrace.objectives.settings import Correction, Kl, Overlong
from tests.support import algorithm_of, job_with

TEACHERS = {"teachers": {"a": "org/a"}}
TWO_STEPS = {"train": {"minibatches": 2}}
ALONE = {"sampling": {"group_size": 1}}


def test_the_smallest_job_has_the_documented_defaults():
    job = job_with()
    train = job.train
    assert (train.schedule, train.warmup_steps, train.max_staleness) == ("constant", 0, 1)
    assert (job.algorithm["name"], job.sampling.temperature) == ("grpo", 1)
    assert job_with(eval="test.jsonl").eval.temperature == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", ("grpo", "clip", "seq_mean", "current", Correction(), None)),
        ("dapo", ("grpo", "clip", "token_mean", "current", Correction(), None)),
        ("dr_grpo", ("dr_grpo", "clip", "constant", "current", Correction(), None)),
        ("gspo", ("grpo", "gspo", "seq_mean", "current", Correction(), None)),
        ("cispo", ("grpo", "cispo", "token_mean", "behaviour", None, None)),
        ("sapo", ("grpo", "sapo", "seq_mean", "behaviour", None, None)),
        ("rloo", ("rloo", "reinforce", "token_mean", "current", Correction(), None)),
        ("reinforce_pp", ("reinforce_pp", "clip", "seq_mean", "current", Correction(), None)),
        (
            "reinforce_pp_baseline",
            ("reinforce_pp_baseline", "clip", "seq_mean", "current", Correction(), Kl("k2", 0.01)),
        ),
        ("mopd", ("opd", "reinforce", "token_mean", "current", Correction("mask", 0.2, 5), None)),
        ("sdpo", ("grpo", "clip", "seq_mean", "current", Correction(), None)),
    ],
)
def test_each_preset_is_the_published_combination(name, expected):
    a = algorithm_of(name)
    assert (a.estimator, a.surrogate, a.reduction, a.anchor, a.correction, a.kl) == expected


@pytest.mark.parametrize(
    ("settings", "minibatches", "expected"),
    [
        ("dapo", 1, {"clip_high": 0.28, "overlong": Overlong(3), "max_length": 18}),
        ("gspo", 1, {"clip_low": 3e-4, "clip_high": 4e-4}),
        ("reinforce_pp", 1, {"kl_coef": 0.01, "gamma": 1}),
        ("sapo", 4, {"anchor": "proximal", "correction": Correction()}),
        ("rloo", 4, {"anchor": "current"}),
        ({"anchor": "behaviour"}, 1, {"dual_clip": 3, "correction": None}),
        ({"kl": {"coef": "4e-2"}}, 1, {"kl": Kl("k3_ratio", 0.04)}),
        ({"correction": {"kind": "mask"}}, 1, {"correction": Correction("mask", 0.5, 5)}),
        (
            {"name": "mopd", "correction": {"high": 3}},
            1,
            {"correction": Correction("mask", 0.2, 3)},
        ),
        ({"name": "mopd", "correction": {"kind": "truncate"}}, 1, {"correction": Correction()}),
        ("sdpo", 1, {"divergence": "sampled", "demonstration": "best", "teacher": "live"}),
        (
            {"name": "sdpo", "form": "paper"},
            1,
            {
                "policy_weight": 0,
                "alpha": 0.5,
                "top_k": 100,
                "teacher": "ema",
                "feedback": "fallback",
            },
        ),
    ],
)
def test_defaults_follow_from_the_other_settings(settings, minibatches, expected):
    algorithm = algorithm_of(settings, minibatches)
    assert {key: getattr(algorithm, key) for key in expected} == expected


@pytest.mark.parametrize("algorithm", [*PRESETS, {"name": "sdpo", "form": "paper"}])
@pytest.mark.parametrize("minibatches", [1, 2])
def test_a_resolved_job_resolves_to_itself(algorithm, minibatches):
    job = job_with(
        agents={"a": {"algorithm": algorithm}, "b": {"algorithm": "mopd"}},
        train={"minibatches": minibatches},
        **TEACHERS,
    )
    again = parse_job(job.model_dump(mode="json"))
    assert (again.model_dump(), again.algorithms) == (job.model_dump(), job.algorithms)


def test_an_agents_settings_without_a_name_adjust_the_jobs_algorithm():
    job = job_with(algorithm="sapo", agents={"a": {"algorithm": {"tau_neg": 2}}})
    assert (job.algorithm_for("a").surrogate, job.algorithm_for("a").tau_neg) == ("sapo", 2)
    assert job.algorithm_for("other").tau_neg == 1.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": {"learing_rate": 1}}, "train.learing_rate: unknown .* mean learning_rate"),
        ({"Seed": 1}, "Seed: unknown .* mean seed"),
        ({"steps": 1}, "steps: unknown setting here; it belongs in another section"),
        ({"train": {"steps": "many"}}, "train.steps: .* not 'many'"),
        ({"train": {"steps": True}}, "train.steps: .* not True"),
        ({"train": {"steps": 1, "epochs": 1}}, "train.steps: contradicts epochs"),
        ({"train": {"min_learning_rate": 1e-7}}, "train.min_learning_rate: has no effect"),
        ({"train": {"minibatches": 9}}, "train.minibatches"),
        ({"sampling": {"top_p": 0.8}}, "sampling.top_p: not offered"),
        ({"sampling": {"temperature": 0}}, "sampling.temperature"),
        ({"eval": {"data": "a", "temperature": 0, "samples": 4}}, "eval.samples: has no effect"),
        ({"reward": "maths"}, "reward: 'maths' is not"),
        ({"strict": True}, "strict: has no effect"),
        ({"default_teacher": "a"}, "default_teacher: 'a' is not"),
        (TEACHERS, "teachers: have no effect"),
        ({"agents": {"a": {"algorithm": "ppo"}}}, "agents.a.algorithm.name: 'ppo'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, message):
    with pytest.raises(Refusal, match=f"^{message}"):
        job_with(**settings)


@pytest.mark.parametrize(
    ("algorithm", "around", "setting"),
    [
        ({}, ALONE, "estimator"),
        ({"name": "sdpo", "form": "paper", "feedback": "never"}, ALONE, "demonstration"),
        ({"name": "reinforce_pp", "kl": {"coef": 0.1}}, {}, "kl"),
        ({"kl_coef": 0.1}, {}, "kl_coef"),
        ({"gamma": 0.9}, {}, "gamma"),
        ({"kl": {"estimator": "k1"}}, {}, "kl.estimator"),
        ({"kl": {"coef": 0}}, {}, "kl.coef"),
        ({"kl": {"beta": 1}}, {}, "kl.beta"),
        ({"dual_clip": 1}, {}, "dual_clip"),
        ({"name": "gspo", "dual_clip": 3}, {}, "dual_clip"),
        ({"surrogate": "mine.py:loss", "tau_pos": 0}, {}, "tau_pos"),
        ({"name": "gspo", "reduction": "token_mean"}, {}, "reduction"),
        ({"name": "dr_grpo", "max_length": None}, {}, "max_length"),
        ({"name": "sapo", "tau_neg": 0}, {}, "tau_neg"),
        ({"tau_pos": 2}, {}, "tau_pos"),
        ({"correction": {"low": 3}}, {}, "correction.low"),
        ({"name": "cispo", "ratio_min": 6}, {}, "ratio_min"),
        ({"name": "sapo", "anchor": "current"}, {}, "anchor"),
        ({"name": "cispo", "anchor": "current"}, {}, "anchor"),
        ({"anchor": "current"}, TWO_STEPS, "anchor"),
        ({"name": "rloo", "anchor": "proximal"}, {}, "anchor"),
        ({"anchor": "behaviour", "correction": {}}, {}, "correction"),
        ({"correction": None}, {}, "correction"),
        ({"name": "sdpo", "estimator": "opd"}, TEACHERS, "estimator"),
        ({"name": "mopd", "dynamic_sampling": True}, TEACHERS, "dynamic_sampling"),
        ({"name": "sdpo", "alpha": 0.5}, {}, "alpha"),
        ({"name": "sdpo", "form": "paper", "alpha": 1.5}, {}, "alpha"),
        ({"name": "sdpo", "teacher": "ema", "ema_rate": 2}, {}, "ema_rate"),
        ({"name": "sdpo", "ema_rate": 0.1}, {}, "ema_rate"),
        ({"name": "sdpo", "is_clip": 0}, {}, "is_clip"),
        ({"name": "sdpo", "distill_weight": 0}, {}, "distill_weight"),
        ({"form": "paper"}, {}, "form"),
        ({"name": "dapo", "overlong": {"buffer": 9999}}, {}, "overlong"),
        ({"estimator": "gae"}, {}, "estimator"),
        ({"clip_hi": 0.3}, {}, "clip_hi"),
        ({"eps": "nan"}, {}, "eps"),
    ],
)
def test_a_bad_algorithm_is_refused_by_name(algorithm, around, setting):
    with pytest.raises(Refusal, match=rf"(?m)^algorithm\.{setting}: "):
        job_with(algorithm=algorithm, **around)


def test_distillation_needs_a_teacher():
    with pytest.raises(Refusal, match=r"^teachers: .* needs at least one"):
        job_with(algorithm="mopd")


def test_synchronous_training_needs_no_correction():
    job = job_with(algorithm={"correction": None}, train={"max_staleness": 0})
    assert job.algorithm_for("default").correction is None


def test_aliases_share_an_instance_unless_sharing_is_off():
    teachers = {"algorithm": "mopd", "teachers": {"a": "org/same", "b": "org/same"}}
    assert job_with(**teachers).router.instance("b") == "a"
    assert job_with(**teachers, share_teachers=False).router.instance("b") == "b"
