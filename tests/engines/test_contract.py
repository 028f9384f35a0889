"""What every engine must do, against plain `transformers`."""

import json
import threading
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

from millrace.engines.protocol import Request, Version
from millrace.engines.shelf import Shelf
from millrace.vocabulary import Trace
from tests import tiny


def offer(engine, number, folder):
    tensors = {name: p.detach() for name, p in tiny.plain_model(folder).named_parameters()}
    engine.apply(lambda: nullcontext(Version(number, tensors)))


@contextmanager
def serving(folder, cache_bytes=2**30):
    engine = Shelf(tiny.CPU).hold({"policy": tiny.exact_spec(folder)})["policy"]
    with engine.serving(nullcontext, cache_bytes):
        offer(engine, 0, folder)
        yield engine


def request(number, temperature=1.0, samples=4, max_tokens=14, **options):
    prompt = tiny.random_traces(np.random.default_rng(number), prompt=(1, 20))[0]
    options = {"stops": lambda tokens: tokens[-1] % 7 == 0} | options
    seeds = range(100 * number, 100 * number + samples)
    return Request(prompt.tokens[~prompt.chosen], seeds, max_tokens, temperature, **options)


def complete(engine, requests):
    return [future.result(60) for future in engine.generate(requests)]


def expected(model, asked, completion):
    trace = Trace.of(asked.tokens, completion.tokens)
    return tiny.plain_logprobs(model, trace, asked.temperature or 1).detach().numpy()


def tokens_of(results):
    return [[completion.tokens.tolist() for completion in group] for group in results]


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_log_probs_match_at_each_temperature_before_and_after_an_update(models, kind):
    with serving(models(kind)) as engine:
        for version, folder in enumerate([models(kind), models(kind, seed=1)]):
            offer(engine, version, folder)
            plain = tiny.plain_model(folder)
            requests = [
                request(n, [1.0, 0.7][n % 2], max_tokens=10 + n, oldest_version=version)
                for n in range(4)
            ]
            for asked, group in zip(requests, complete(engine, requests), strict=True):
                for each in group:
                    np.testing.assert_allclose(
                        each.logprobs, expected(plain, asked, each), atol=1e-4
                    )
                    assert set(each.versions) == {version}


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mamba"])
def test_requests_in_flight_carry_on_under_new_weights_and_new_ones_join(models, kind):
    folders, late, once = [models(kind), models(kind, seed=1)], [], threading.Lock()
    with serving(folders[0]) as engine:

        def stops(tokens):
            if len(tokens) == 3:
                late.append((asked := request(9 + len(late)), engine.generate([asked])[0]))
            if len(tokens) == 6 and once.acquire(blocking=False):
                offer(engine, 1, folders[1])
            return False

        first = request(0, stops=stops)
        (group,) = complete(engine, [first])
        finished = [(first, group), *((asked, future.result(60)) for asked, future in late)]
    assert group[0].versions.tolist() == [0] * 6 + [1] * 8
    assert finished[1][1][0].versions[0] == 0
    plains = [tiny.plain_model(folder) for folder in folders]
    for asked, completions in finished:
        for each in completions:
            by_version = [expected(plain, asked, each) for plain in plains]
            np.testing.assert_allclose(
                each.logprobs, np.choose(each.versions, by_version), atol=1e-4
            )


def test_samples_differ_within_a_group_and_do_not_depend_on_scheduling(models):
    requests = [request(number, samples=8) for number in range(5)]
    with serving(models()) as engine:
        together = tokens_of(complete(engine, requests))
    with serving(models(), cache_bytes=1) as engine:
        assert tokens_of(complete(engine, requests[::-1]))[::-1] == together
    assert all(len(set(map(tuple, group))) > 4 for group in together)


def test_the_stop_token_is_kept_and_a_cut_off_sample_says_so(models):
    with serving(models()) as engine:
        (group,) = complete(engine, [request(0, samples=64, max_tokens=5)])
    assert {completion.finish for completion in group} == {"stop", "length"}
    for each in group:
        stops = (each.tokens % 7 == 0).tolist()
        assert stops == (
            [False] * 5 if each.finish == "length" else [False] * (len(stops) - 1) + [True]
        )
        assert len(each.logprobs) == len(each.versions) == len(stops)


def test_tokens_are_drawn_from_the_tempered_distribution(models):
    folder, asked = models(vocab_size=700), request(0, 0.7, samples=20_000, max_tokens=1)
    with serving(folder) as engine:
        (group,) = complete(engine, [asked])
    table = tiny.plain_table(tiny.plain_model(folder), Trace.of(asked.tokens, np.int32([0])), 0.7)
    drawn = np.bincount([each.tokens[0] for each in group], minlength=700) / len(group)
    assert np.abs(drawn.cumsum() - table[0].exp().cumsum(0).detach().numpy()).max() < 0.015


def test_temperature_0_is_greedy(models):
    with serving(models()) as engine:
        ((completion,),) = complete(engine, [asked := request(1, 0.0, samples=1)])
    table = tiny.plain_table(tiny.plain_model(models()), Trace.of(asked.tokens, completion.tokens))
    assert completion.tokens.tolist() == table.argmax(-1).tolist()


def test_the_models_own_sampling_defaults_do_not_leak_in(models, tmp_path):
    defaults = {"do_sample": True, "top_k": 2, "repetition_penalty": 1.5, "temperature": 0.1}
    (tiny.make_model(tmp_path) / "generation_config.json").write_text(json.dumps(defaults))
    with serving(models()) as clean, serving(tmp_path) as configured:
        assert tokens_of(complete(clean, [request(0)])) == tokens_of(
            complete(configured, [request(0)])
        )


def test_a_request_waits_for_the_version_that_it_names(models):
    with serving(models()) as engine:
        early, waiting = engine.generate([request(0), request(1, oldest_version=3)])
        early.result(60)
        assert not waiting.done()
        offer(engine, 3, models(seed=1))
        assert waiting.result(60)[0].versions[0] == 3
        offer(engine, 2, models())
        assert complete(engine, [request(2)])[0][0].versions[0] == 3


@pytest.mark.parametrize("change", ["missing", "unknown"])
def test_an_update_with_the_wrong_tensors_fails(models, change):
    tensors = dict(tiny.plain_model(models()).named_parameters())
    if change == "missing":
        del tensors["model.norm.weight"]
    else:
        tensors["wrapper.weight"] = torch.zeros(1)
    with serving(models()) as engine:
        engine.apply(lambda: nullcontext(Version(1, tensors)))
        for _ in range(2):
            with pytest.raises(ValueError, match="version 1 does not fit"):
                complete(engine, [request(0)])


def test_the_next_attempt_sees_nothing_of_the_last(models):
    engine = Shelf(tiny.CPU).hold({"policy": tiny.exact_spec(models())})["policy"]
    with engine.serving(nullcontext, 2**30):
        offer(engine, 7, models(seed=1))
        complete(engine, [request(0)])
        (abandoned,) = engine.generate([request(1, oldest_version=8)])
    assert abandoned.cancelled()
    with engine.serving(nullcontext, 2**30):
        (future,) = engine.generate([asked := request(0)])
        offer(engine, 0, models())
        found = future.result(60)[0]
    np.testing.assert_allclose(
        found.logprobs, expected(tiny.plain_model(models()), asked, found), atol=1e-4
    )


def test_a_shelf_keeps_a_model_until_its_folder_changes(tmp_path):
    shelf, specs = Shelf(tiny.CPU), {"teacher": tiny.exact_spec(tiny.make_model(tmp_path))}
    first = shelf.hold(specs)["teacher"]
    assert shelf.hold(specs)["teacher"] is first
    tiny.make_model(tmp_path, seed=1)
    assert shelf.hold(specs)["teacher"] is not first
