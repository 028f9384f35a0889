import math

import pytest
import torch

from millrace.objectives import sdpo
from millrace.objectives.advantages import advantages, returns
from millrace.objectives.example import Example
from millrace.objectives.loss import Totals, example_loss
from millrace.objectives.settings import Algorithm
from millrace.objectives.surrogates import Tokens, sapo
from millrace.objectives.tally import Tally
from tests.support import algorithm_of


def examples(rewards, groups=None, length=2):
    groups = groups or [0] * len(rewards)
    return [
        Example(g, r, torch.zeros(length).double()) for g, r in zip(groups, rewards, strict=True)
    ]


def firsts(batch, algorithm):
    return [values[0].item() for values in advantages(batch, algorithm_of(algorithm))]


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "reinforce_pp_baseline"])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_give_exactly_zero(name, size):
    assert firsts(examples([0.35] * size), name) == [0.0] * size


def test_a_failed_reward_leaves_the_baseline():
    found = firsts(examples([1.0, None, 0.0, 1.0]), "dr_grpo")
    assert found == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])


def test_baselines_follow_the_group_and_not_the_position():
    found = firsts(examples([1.0, 10.0, 3.0, 20.0, 30.0], groups=[0, 1, 0, 1, 1]), "dr_grpo")
    assert found == pytest.approx([-1, -10, 1, 0, 10])


def test_every_chosen_token_gets_the_final_reward():
    algorithm = algorithm_of({"name": "reinforce_pp", "kl_coef": None})
    assert returns(examples([1.0], length=3)[0], algorithm).tolist() == [1, 1, 1]


def test_the_outcome_reward_adds_to_the_distillation_signal():
    algorithm = algorithm_of({"name": "mopd", "outcome_weight": 0.5, "advantage_clip": 1})
    batch = examples([1.0, 0.0])
    batch[0].advantages = advantages(batch, algorithm)[0]
    batch[0].teacher = torch.tensor([-0.25, -3.0]).double()
    logprobs = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    example_loss(batch[0], logprobs, algorithm, Totals.of(batch))[0].backward()
    outcome = 0.5 * 0.5 / (math.sqrt(0.5) + 1e-6)
    assert logprobs.grad.tolist() == pytest.approx([-(outcome - 0.25) / 4, -(outcome - 1) / 4])


@pytest.mark.parametrize(("advantage", "tau"), [(1.0, 0.5), (-1.0, 3.0)])
@pytest.mark.parametrize("ratio", [1.0, 1.7])
def test_the_sign_of_the_advantage_picks_sapos_temperature(advantage, tau, ratio):
    logprobs = torch.tensor([math.log(ratio)], dtype=torch.float64, requires_grad=True)
    tokens = Tokens(logprobs, torch.zeros(1), torch.tensor([advantage]))
    loss, metrics = sapo(tokens, Algorithm(tau_pos=0.5, tau_neg=3.0))
    loss.backward()
    p = 1 / (1 + math.exp(-tau * (ratio - 1)))
    assert metrics["gate"].item() == pytest.approx(4 * p * (1 - p))
    assert logprobs.grad.item() == pytest.approx(-advantage * ratio * 4 * p * (1 - p))


@pytest.mark.parametrize(("name", "gradient"), [("grpo", -1.5), ("cispo", -1.5), ("rloo", -1.5)])
def test_the_samplers_log_probs_reach_the_gradient(name, gradient):
    example = Example(0, 1.0, torch.tensor([-math.log(1.5)]), advantages=torch.ones(1))
    logprobs = torch.zeros(1, requires_grad=True)
    example_loss(example, logprobs, algorithm_of(name), Totals.of([example]))[0].backward()
    assert logprobs.grad.item() == pytest.approx(gradient)


def test_the_tail_bucket_keeps_a_top_1_kl_positive():
    student, teacher = torch.tensor([[[0.9, 0.05, 0.05]], [[0.5, 0.25, 0.25]]]).log()
    forward = Algorithm(divergence="topk", top_k=1, alpha=0)
    assert sdpo.divergence(student, teacher, forward).item() == pytest.approx(0.51, abs=0.005)


def test_an_empty_tail_is_finite_and_the_teacher_gets_no_gradient():
    student, teacher = (torch.randn(2, 3, generator=torch.manual_seed(n)) for n in (0, 1))
    tables = [logits.requires_grad_().log_softmax(-1) for logits in (student, teacher)]
    sdpo.divergence(*tables, Algorithm(divergence="topk", alpha=0.5)).sum().backward()
    assert student.grad.isfinite().all()
    assert teacher.grad is None


def test_a_tally_pools_values_and_not_means():
    tally = Tally()
    tally.add("gap", [1.0], ["agent/a"])
    tally.add("gap", [0.0] * 99, ["agent/b"])
    assert tally.means() == {"gap": 0.01, "agent/a/gap": 1.0, "agent/b/gap": 0.0}
