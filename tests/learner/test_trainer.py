import copy
import gc
import json
import math
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from millrace.errors import Failure
from millrace.job.algorithms import PRESETS
from millrace.learner import shards
from millrace.learner.lessons import Lesson, by_algorithm, items_of
from millrace.learner.optimizer import AdamSettings, Optimizer, dither
from millrace.learner.trainer import Trainer, TrainerSettings
from millrace.models.export import Exporter
from millrace.models.policy import Policy
from millrace.models.ranks import Ranks
from millrace.objectives import sdpo
from millrace.objectives.advantages import advantages
from millrace.objectives.loss import Totals, example_loss
from millrace.vocabulary import ModelSpec
from tests import tiny
from tests.learner.lessons import ADAM, RATE, TEMPERATURE, gradients_of, lessons_for, trainer_for
from tests.support import algorithm_of

ALGORITHMS = [
    *PRESETS,
    {"name": "grpo", "kl": {"coef": 0.1}, "correction": {"kind": "seq_mask", "low": 0.9}},
    {"name": "grpo", "anchor": "behaviour", "mask_truncated": True},
    {"name": "mopd", "surrogate": "clip", "outcome_weight": 0.5},
    {"name": "sdpo", "form": "paper", "top_k": 5, "ema_rate": 0.3},
    {"name": "sdpo", "divergence": "full", "teacher": "frozen"},
]


def label(settings):
    return settings if isinstance(settings, str) else "-".join(map(str, settings.values()))


class PlainTrainer:
    """Each sample alone through `transformers`, with every pass made and nothing skipped."""

    def __init__(self, folder):
        self.model, self.start, self.average = (tiny.plain_model(folder) for _ in range(3))
        self.adam = torch.optim.AdamW(self.model.parameters(), RATE, eps=ADAM.eps, weight_decay=0)

    def train(self, lessons, minibatches):
        items = [item for lesson in lessons for item in items_of(lesson)]
        for item in items:
            with torch.no_grad():
                item.example.reference = self.logprobs(self.start, item)
                if item.algorithm.anchor == "proximal":
                    item.example.proximal = self.logprobs(self.model, item)
        for algorithm, members in by_algorithm(items).items():
            found = advantages([item.example for item in members], algorithm)
            for item, values in zip(members, found, strict=True):
                item.example.advantages = values
        size = len(lessons) // minibatches
        parts = [lessons[start : start + size] for start in range(0, len(lessons), size)]
        steps = [self.step(part, [item for item in items if item.lesson in part]) for part in parts]
        return torch.stack([gradient for gradient, _ in steps]), np.mean(
            [loss for _, loss in steps]
        )

    def step(self, lessons, items):
        total = 0
        for algorithm, members in by_algorithm(items).items():
            share = sum(lesson.algorithm == algorithm for lesson in lessons) / len(lessons)
            totals = Totals.of([item.example for item in members])
            for item in members:
                logprobs, divergence = self.logprobs(self.model, item), self.teach(item)
                total += (
                    share * example_loss(item.example, logprobs, algorithm, totals, divergence)[0]
                )
        self.adam.zero_grad()
        total.backward()
        gradient = torch.cat([p.grad.flatten() for p in self.model.parameters()])
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), ADAM.max_grad_norm)
        self.adam.step()
        rate = lessons[0].algorithm.ema_rate
        for old, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
            old.data = (1 - rate) * old.data + rate * new.data
        return gradient, total.item()

    def teach(self, item):
        if not item.context:
            return None
        teacher = {"live": self.model, "ema": self.average, "frozen": self.start}[
            item.algorithm.teacher
        ]
        item.example.teacher = tiny.plain_logprobs(teacher, *item.context, TEMPERATURE).detach()
        if item.algorithm.divergence == "sampled":
            return None
        student = tiny.plain_table(self.model, *item.traces, TEMPERATURE)
        return sdpo.divergence(
            student, tiny.plain_table(teacher, *item.context, TEMPERATURE), item.algorithm
        )

    def logprobs(self, model, item):
        return tiny.plain_logprobs(model, *item.traces, TEMPERATURE)[: len(item.example)].double()


@pytest.mark.parametrize("settings", ALGORITHMS, ids=label)
@pytest.mark.parametrize("minibatches", [1, 2])
def test_two_steps_equal_those_of_a_plain_trainer(models, monkeypatch, settings, minibatches):
    monkeypatch.setattr("millrace.models.head._SLICE", 7)
    algorithms = [algorithm_of(settings, minibatches)]
    trainer = trainer_for(models(), algorithms, minibatches=minibatches)
    plain = PlainTrainer(models())
    for seed in range(2):
        lessons = lessons_for(models(), algorithms, seed)
        gradients, means = gradients_of(trainer, lessons)
        expected, loss = plain.train(lessons, minibatches)
        assert expected.norm() > 0.01
        # Each update magnifies the rounding errors before it.
        torch.testing.assert_close(gradients[0], expected[0], atol=1e-4 if seed else 1e-5, rtol=0)
        torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-4)
        assert means["loss"] == pytest.approx(loss, abs=1e-4)
        assert means["grad_norm"] == pytest.approx(expected.norm(dim=1).mean().item(), rel=1e-3)


def test_each_algorithm_forms_its_own_loss_weighted_by_its_share_of_groups(models):
    algorithms = [algorithm_of(name) for name in ("mopd", "sapo", "reinforce_pp")]
    lessons = lessons_for(models(), algorithms)
    gradients, _ = gradients_of(trainer_for(models(), algorithms), lessons)
    expected = 0
    for algorithm, share in zip(algorithms, [2 / 4, 1 / 4, 1 / 4], strict=True):
        own = [lesson for lesson in lessons if lesson.algorithm == algorithm]
        expected += share * gradients_of(trainer_for(models(), [algorithm]), own)[0]
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", ALGORITHMS, ids=label)
def test_a_step_does_not_depend_on_packs_chunks_or_order(models, settings):
    algorithms, random = [algorithm_of(settings)], np.random.default_rng(0)
    lessons = lessons_for(models(), algorithms, seed=5)
    expected, expected_means = gradients_of(trainer_for(models(), algorithms), lessons)
    for budget in (1, *random.integers(20, 120, 2)):
        shuffled = []
        for lesson in (lessons[index] for index in random.permutation(4)):
            order = random.permutation(4)
            group = replace(lesson.group, samples=tuple(lesson.group.samples[i] for i in order))
            shuffled.append(
                replace(lesson, group=group, contexts=[lesson.contexts[i] for i in order])
            )
        trainer = trainer_for(models(), algorithms, pack_tokens=budget)
        trainer.policy.chunk = int(random.integers(1, 30))
        gradients, means = gradients_of(trainer, shuffled)
        torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=0)
        means["packed_tokens"] = expected_means["packed_tokens"]
        assert means == pytest.approx(expected_means, abs=1e-5, rel=1e-5)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("poison", [math.nan, -math.inf, 200.0])
def test_what_is_masked_cannot_reach_loss_gradient_or_metrics(models, name, poison):
    algorithms = [algorithm_of({"name": name, "mask_truncated": True})]
    clean = lessons_for(models(), algorithms)
    poisoned = copy.deepcopy(clean)
    for sample in (sample for lesson in poisoned for sample in lesson.group.samples):
        if sample.finish == "length" or (sample.reward is None and name != "mopd"):
            for values in filter(np.any, (sample.logprobs, sample.teacher_logprobs)):
                values[:] = poison
    expected, found = (
        gradients_of(trainer_for(models(), algorithms), x) for x in (clean, poisoned)
    )
    assert torch.equal(found[0], expected[0])
    assert found[1] == expected[1]


def test_a_step_with_every_token_masked_has_loss_0(models):
    algorithm = algorithm_of({"name": "reinforce_pp", "mask_truncated": True})
    group = tiny.group_of(0)
    group = replace(group, samples=tuple(replace(s, finish="length") for s in group.samples))
    gradients, means = gradients_of(trainer_for(models(), [algorithm]), [Lesson(group, algorithm)])
    assert (means["loss"], gradients.abs().max()) == (0, 0)


@pytest.mark.parametrize(
    ("settings", "minibatches", "passes"),
    [("grpo", 1, 11), ("grpo", 2, 11 + 4), ({"kl": {}}, 1, 15 + 15), ("sdpo", 1, 14 + 11)],
)
def test_no_pass_is_made_that_the_loss_does_not_need(
    models, monkeypatch, settings, minibatches, passes
):
    """Of 16 samples one is unscored and four are in a flat group."""
    algorithms, counted, states = [algorithm_of(settings, minibatches)], [], Policy.states
    monkeypatch.setattr(Policy, "states", lambda self, x: counted.extend(x) or states(self, x))
    trainer_for(models(), algorithms, minibatches=minibatches).train(
        lessons_for(models(), algorithms), RATE
    )
    assert len(counted) == passes


def test_the_reference_is_loaded_only_for_a_kl_term(models):
    for coefficient, loaded in ((0, 1), (0.01, 2)):
        algorithms = [algorithm_of({"name": "reinforce_pp", "kl_coef": coefficient})]
        assert len(trainer_for(models(), algorithms).companions.models) == loaded


def test_a_gradient_that_is_not_finite_changes_nothing_and_is_counted(models):
    algorithms = [algorithm_of("mopd")]
    trainer, lessons = trainer_for(models(), algorithms), lessons_for(models(), algorithms)
    before, broken = trainer.gather(), copy.deepcopy(lessons)
    broken[0].group.samples[0].teacher_logprobs[0] = math.nan
    assert trainer.train(broken, RATE).total("skipped_updates") == 1
    torch.testing.assert_close(trainer.gather(), before, atol=0, rtol=0)
    assert trainer.train(lessons, RATE).total("skipped_updates") == 0


def test_small_updates_add_up_behind_bfloat16_weights(models):
    policy = Policy(ModelSpec(str(models()), compute_dtype="bfloat16"), tiny.CPU)
    optimizer, name = Optimizer(policy, AdamSettings()), "model.norm.weight"
    optimizer.master[name].fill_(1)  # undithered, so that none is near another value
    for _ in range(100):
        policy.parameters[name].sum().backward()
        optimizer.step(1e-6)
    assert (1 - optimizer.master[name]).tolist() == pytest.approx([1e-4] * 32, rel=0.02)
    assert (policy.parameters[name] == 1).all()


def test_an_update_far_below_the_rounding_moves_the_version_by_as_much_on_average(models):
    policy = Policy(ModelSpec(str(models(hidden_size=512, dtype="bfloat16"))), tiny.CPU)
    before, optimizer = policy.version(), Optimizer(policy, AdamSettings(max_grad_norm=None))
    optimizer.refresh()
    torch.testing.assert_close(policy.version(), before, atol=0, rtol=0)
    sum(parameter.sum() for parameter in policy.parameters.values()).backward()
    optimizer.step(1e-5)
    moves = torch.cat([(before[n].double() - t).flatten() for n, t in policy.version().items()])
    assert moves.mean() == pytest.approx(1e-5, rel=0.1)
    assert moves.count_nonzero() < len(moves) / 10


def test_dithering_is_the_same_on_any_ranks_and_spares_what_is_not_bfloat16():
    weights = torch.randn(7, 3, 5, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weights[0, 0, :4] = spared = torch.tensor([0.0, -0.0, math.inf, 0.1])
    dither(whole := weights.clone(), weights.shape, Ranks(), seed=3)
    for ranks in (Ranks(index, 3) for index in range(3)):
        dither(part := ranks.part(weights).clone(), weights.shape, ranks, seed=3)
        assert part.equal(ranks.part(whole))
    assert whole[0, 0, :4].equal(spared)
    assert (whole[1:] != weights[1:]).all()


def test_a_version_that_was_handed_out_is_left_alone_by_later_steps(models):
    algorithms = [algorithm_of("grpo")]
    spec = ModelSpec(str(models()), compute_dtype="bfloat16")
    trainer = Trainer(TrainerSettings(spec, algorithms), tiny.CPU)
    then = copy.deepcopy(version := trainer.gather())
    trainer.train(lessons_for(models(), algorithms), RATE)
    torch.testing.assert_close(version, then, atol=0, rtol=0)
    assert any(not tensor.equal(then[name]) for name, tensor in trainer.gather().items())


def test_a_checkpoint_written_beside_a_step_continues_bit_for_bit(models, tmp_path, monkeypatch):
    algorithms = [algorithm_of({"name": "sdpo", "form": "paper", "kl": {}})]
    settings = TrainerSettings(ModelSpec(str(models())), algorithms)
    unbroken, resumed = Trainer(settings, tiny.CPU), Trainer(settings, tiny.CPU)
    unbroken.train(lessons_for(models(), algorithms), RATE)
    slowly = lambda *arguments: (time.sleep(0.3), save_file(*arguments))  # noqa: E731
    monkeypatch.setattr(shards, "save_file", slowly)
    lessons, saving = lessons_for(models(), algorithms, seed=1), unbroken.save(tmp_path)
    unbroken.train(lessons, RATE)
    saving.result()
    resumed.load(tmp_path)
    resumed.train(lessons, RATE)
    for part in ("optimizer", "companions"):
        states = [getattr(trainer, part).state() for trainer in (unbroken, resumed)]
        torch.testing.assert_close(*states, atol=0, rtol=0)
    assert {t.dtype for t in resumed.companions.state().values()} == {torch.float32}


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_the_export_is_the_published_version_and_loads_as_it_stands(models, tmp_path, kind):
    algorithms = [algorithm_of("grpo")]
    spec = ModelSpec(str(models(kind)), compute_dtype="float32")
    trainer = Trainer(TrainerSettings(spec, algorithms), tiny.CPU)
    lessons = lessons_for(models(), algorithms)
    trainer.train(lessons, RATE)
    Exporter(spec).write(trainer.gather(), tmp_path)
    config = (tmp_path / "config.json").read_text()
    assert json.loads(config)["dtype"] == "bfloat16"
    assert "millrace" not in config
    assert {t.dtype for t in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    (trace,) = lessons[0].group.samples[0].traces
    exported = tiny.plain_logprobs(tiny.plain_model(tmp_path), trace).detach()
    np.testing.assert_allclose(trainer.policy.score([(trace,)], 1.0)[0], exported, atol=1e-4)


OWN = """
def centred(group, algorithm):
    return group.rewards - group.rewards.mean()

def linear(tokens, algorithm):
    return -tokens.advantages * tokens.ratio, {"ratio": tokens.ratio}

def scalar(tokens, algorithm):
    return tokens.ratio.sum()

def broken(group, algorithm):
    return 1 / 0
"""


def test_a_users_own_functions_train_like_the_built_in_ones(models, tmp_path):
    (file := tmp_path / "own.py").write_text(OWN)
    own = {"estimator": "own.py:centred", "surrogate": "own.py:linear", "anchor": "current"}
    found = []
    for algorithm in map(algorithm_of, (own, {"estimator": "dr_grpo"})):
        trainer = trainer_for(models(), [algorithm], files={"own.py": file})
        found.append(gradients_of(trainer, lessons_for(models(), [algorithm])))
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-5, rtol=0)
    assert found[0][1]["extra/ratio"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"surrogate": "own.py:scalar"}, r"own.py:scalar must return .* one value a token"),
        ({"estimator": "own.py:broken"}, r'(?s)"own.py", line 12.*ZeroDivisionError'),
    ],
)
def test_a_users_faulty_function_is_named(models, tmp_path, settings, message):
    (file := tmp_path / "own.py").write_text(OWN)
    algorithms = [algorithm_of(settings)]
    with pytest.raises(Failure, match=message):
        trainer_for(models(), algorithms, files={"own.py": file}).train(
            lessons_for(models(), algorithms), RATE
        )


def test_a_frozen_router_stays_as_it_was(models):
    algorithms = [algorithm_of("grpo")]
    trainer = trainer_for(models("qwen3_moe"), algorithms, freeze_router=True)
    before = trainer.gather()
    trainer.train(lessons_for(models(), algorithms), RATE)
    unchanged = [name for name, after in trainer.gather().items() if after.equal(before[name])]
    assert unchanged == [f"model.layers.{layer}.mlp.gate.weight" for layer in (0, 1)]


def test_running_out_of_memory_halves_the_packs_and_changes_nothing_else(models, monkeypatch):
    algorithms, sizes, states = [algorithm_of("sdpo")], [], Policy.states
    lessons = lessons_for(models(), algorithms)
    expected, expected_means = gradients_of(trainer_for(models(), algorithms), lessons)

    def limited(self, samples):
        found = states(self, samples)
        if torch.is_grad_enabled():
            sizes.append(len(found.hidden))
            # Not at once, so that a pack's gradient has to be thrown away.
            if len(sizes) == 2:
                raise torch.OutOfMemoryError("out of memory")
        return found

    monkeypatch.setattr(Policy, "states", limited)
    gradients, means = gradients_of(trainer_for(models(), algorithms, pack_tokens=70), lessons)
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=0)
    assert means["sampler_gap"] == pytest.approx(expected_means["sampler_gap"], abs=1e-5)
    assert max(sizes[2:]) <= 35 < sizes[0]


def test_running_out_of_memory_on_single_samples_says_what_to_change(models, monkeypatch):
    monkeypatch.setattr(Policy, "states", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    algorithms = [algorithm_of("grpo")]
    with pytest.raises(Failure, match=r"out of memory on single samples. Set model.lora"):
        trainer_for(models(), algorithms).train(lessons_for(models(), algorithms), RATE)


def test_a_trainer_that_is_let_go_frees_its_tensors(models):
    trainer = trainer_for(models(), [algorithm_of("grpo")])
    trainer.train(lessons_for(models(), [algorithm_of("grpo")], 0), RATE)
    tensors = [*trainer.optimizer.tensors(), *trainer.policy.parameters.values()]
    held = [weakref.ref(tensor) for tensor in tensors]
    del trainer, tensors
    gc.collect()
    assert not any(reference() is not None for reference in held)
