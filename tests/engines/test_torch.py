from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from millrace.engines.shelf import Shelf
from millrace.engines.torch.cohort import Cohort
from millrace.engines.torch.engine import TorchEngine
from millrace.errors import Refusal
from millrace.models.policy import Policy
from millrace.vocabulary import EngineSpec, ModelSpec, Trace
from tests import tiny
from tests.engines.contract import Contract, complete, offer, request, tokens_of


class TestTorchEngine(Contract):
    @pytest.fixture(scope="class", params=tiny.ARCHITECTURES)
    @classmethod
    def kind(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def load(cls):
        return lambda model: TorchEngine(EngineSpec(model), tiny.CPU)


def sampled(folder, requests, **options):
    engine = TorchEngine(EngineSpec(tiny.exact_spec(folder), **options), tiny.CPU)
    with engine.serving(nullcontext):
        offer(engine, 0, tiny.plain_model(folder))
        return complete(engine, requests)


def test_a_small_cache_only_makes_groups_wait(models):
    requests = [request(number, samples=8) for number in range(5)]
    assert tokens_of(sampled(models(), requests, cache_bytes=1)) == tokens_of(
        sampled(models(), requests)
    )


def test_seats_that_come_free_one_at_a_time_are_filled_together(models, monkeypatch):
    counts, decode = [], Cohort.decode
    monkeypatch.setattr(Cohort, "decode", lambda *a: counts.append(len(a[1])) or decode(*a))
    requests = [request(n, samples=1, max_tokens=10 + n % 24) for n in range(72)]
    crowded = tokens_of(sampled(models(), requests, max_samples=24))
    assert 1 < max(counts) <= 6
    assert crowded == tokens_of(sampled(models(), requests))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_samples_that_are_equal_so_far_are_computed_once_and_draw_as_if_alone(
    models, monkeypatch, kind
):
    sizes, run = [], Policy.run
    monkeypatch.setattr(Policy, "run", lambda *a: sizes.append(len(a[1])) or run(*a))
    monkeypatch.setattr("millrace.engines.torch.cohort._FEW", 0)
    requests = [request(n, heat, samples=8) for n, heat in ((0, 0), (0, 0.3), (0, 0.3), (1, 0.2))]
    together = [each for group in sampled(models(kind), requests) for each in group]
    singles = [replace(each, seeds=[seed]) for each in requests for seed in each.seeds]
    starts = [
        (asked.temperature, *asked.tokens, *each.tokens[:size])
        for asked, each in zip(singles, together, strict=True)
        for size in range(1, len(each.tokens))
    ]
    assert sum(sizes[1:]) == len(set(starts)) < len(starts)
    for found, (alone,) in zip(
        together, sampled(models(kind), singles, max_samples=1), strict=True
    ):
        assert found.tokens.tolist() == alone.tokens.tolist()
        np.testing.assert_allclose(found.logprobs, alone.logprobs, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_bfloat16_decoding_stays_near_the_plain_model(models, kind):
    spec = ModelSpec(str(models(kind)), compute_dtype="bfloat16")
    plain = tiny.plain_model(models(kind))
    engine = TorchEngine(EngineSpec(spec), tiny.CPU)
    asked = [request(n, samples=4) for n in range(3)]
    with engine.serving(nullcontext):
        offer(engine, 0, plain)
        groups = complete(engine, asked)
    gaps = [
        each.logprobs
        - tiny.plain_logprobs(plain, Trace.of(one.tokens, each.tokens)).detach().numpy()
        for one, group in zip(asked, groups, strict=True)
        for each in group
    ]
    assert np.abs(np.concatenate(gaps)).mean() < 0.03


def test_tokens_are_drawn_from_the_tempered_distribution(models):
    folder, asked = models(vocab_size=700), request(0, 0.7, samples=20_000, max_tokens=1)
    (group,) = sampled(folder, [asked])
    table = tiny.plain_table(tiny.plain_model(folder), Trace.of(asked.tokens, np.int32([0])), 0.7)
    drawn = np.bincount([each.tokens[0] for each in group], minlength=700) / len(group)
    assert np.abs(drawn.cumsum() - table[0].exp().cumsum(0).detach().numpy()).max() < 0.015


def test_a_shelf_keeps_a_model_until_its_folder_changes(tmp_path):
    shelf = Shelf(tiny.CPU)
    specs = {"teacher": EngineSpec(tiny.exact_spec(tiny.make_model(tmp_path)))}
    first = shelf.hold(specs)["teacher"]
    assert shelf.hold(specs)["teacher"] is first
    tiny.make_model(tmp_path, seed=1)
    assert shelf.hold(specs)["teacher"] is not first


def test_the_torch_engine_refuses_tensor_parallelism(models):
    with pytest.raises(Refusal, match="only the vllm engine"):
        Shelf(tiny.CPU).hold({"policy": EngineSpec(tiny.exact_spec(models()), tensor_parallel=2)})
