"""What every engine must do, against plain `transformers`.

A suite subclasses `Contract` and gives it the fixtures `kind` (an architecture) and `load`.
"""

import json
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from millrace import pulse
from millrace.engines.protocol import Request
from millrace.models.loading import add_adapter, versioned
from millrace.models.policy import UNKNOWN_LOGPROB
from millrace.vocabulary import Lora, Trace
from tests import tiny

STOPS = frozenset(range(7, 64, 7))  # not the model's own
LORA = Lora(rank=4, alpha=8)


def offer(engine, number, model, lora=None):
    version = tiny.version_of(number, versioned(model, tiny.exact_spec("", lora=lora)))
    engine.apply(lambda: nullcontext(version))


def request(number, temperature=1.0, samples=4, max_tokens=14, stop_ids=STOPS, **options):
    prompt = tiny.random_traces(np.random.default_rng(number), prompt=(1, 50))[0]
    seeds = range(100 * number, 100 * number + samples)
    return Request(
        prompt.tokens[~prompt.chosen], seeds, max_tokens, temperature, stop_ids, **options
    )


def complete(engine, requests):
    return [future.result(200) for future in engine.generate(requests)]


def expected(model, asked, completion):
    trace = Trace.of(asked.tokens, completion.tokens)
    return tiny.plain_logprobs(model, trace, asked.temperature or 1).detach().numpy()


def tokens_of(results):
    return [[completion.tokens.tolist() for completion in group] for group in results]


def assert_samples_from(engine, model, version):
    requests = [
        request(n, [1.0, 0.7][n % 2], max_tokens=6 + n, oldest_version=version) for n in range(4)
    ]
    for asked, group in zip(requests, complete(engine, requests), strict=True):
        for each in group:
            np.testing.assert_allclose(each.logprobs, expected(model, asked, each), atol=1e-4)
            assert set(each.versions) == {version}


class Contract:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, kind, tmp_path_factory):
        """The model lists sampling defaults and a stop id that no request asks for."""
        folder = tiny.make_model(tmp_path_factory.mktemp(kind), kind, head_dim=32)
        defaults = {
            "do_sample": True,
            "top_k": 2,
            "repetition_penalty": 1.5,
            "eos_token_id": [0, 3, 4],
        }
        (folder / "generation_config.json").write_text(json.dumps(defaults))
        return folder

    @pytest.fixture(scope="class")
    @classmethod
    def plain(cls, kind, folder, models):
        """The model as loaded, and after a large update."""
        return [tiny.plain_model(folder), tiny.plain_model(models(kind, seed=1, head_dim=32))]

    @pytest.fixture(scope="class")
    @classmethod
    def loaded(cls, load, folder):
        engine = load(tiny.exact_spec(folder))
        yield engine
        engine.close()

    @pytest.fixture
    def attempt(self, loaded, plain):
        @contextmanager
        def serving():
            with loaded.serving(nullcontext):
                offer(loaded, 0, plain[0])
                yield loaded

        return serving

    @pytest.fixture
    def engine(self, attempt):
        with attempt() as engine:
            yield engine

    @pytest.mark.parametrize("temperature", [0.7, 1.0])
    def test_scores_are_those_of_a_direct_forward_pass(self, loaded, attempt, plain, temperature):
        with attempt():
            complete(loaded, [request(0, samples=1, max_tokens=1)])
        random = np.random.default_rng(0)
        traces = [
            t for _ in range(2) for t in tiny.random_traces(random, prompt=(1, 90), holes=True)
        ]
        traces.append(Trace.of(np.int32([1]), np.int32([5])))
        samples = [(trace,) for trace in traces] + [tuple(traces[:2])]
        for sample, scores in zip(samples, loaded.score(samples, temperature, 60), strict=True):
            direct = torch.cat([tiny.plain_logprobs(plain[0], t, temperature) for t in sample])
            np.testing.assert_allclose(scores, direct.detach(), atol=1e-4)

    def test_an_id_beyond_the_vocabulary_is_scored_as_very_unlikely(self, loaded):
        (scores,) = loaded.score([(Trace.of(np.int32([1, 5]), np.int32([6, 999, 7])),)], 0.7, None)
        assert (scores == UNKNOWN_LOGPROB).tolist() == [False, True, False]

    def test_log_probs_match_at_each_temperature_before_and_after_an_update(self, engine, plain):
        for version, model in enumerate(plain):
            offer(engine, version, model)
            assert_samples_from(engine, model, version)

    def test_requests_in_flight_carry_on_under_new_weights_and_new_ones_join(self, engine, plain):
        late, first_time = [], partial(threading.Lock().acquire, blocking=False)

        def stops(tokens):
            if len(tokens) == 3 and first_time():
                late.append((asked := request(0, oldest_version=1), engine.generate([asked])[0]))
                offer(engine, 1, plain[1])
            return False

        first = request(0, samples=2, max_tokens=24, stop_ids=frozenset(), stops=stops)
        (group,) = complete(engine, [first])
        versions = group[0].versions.tolist()
        assert (len(versions), versions[0], versions[-1]) == (24, 0, 1)
        for asked, completions in [(first, group), (late[0][0], late[0][1].result(200))]:
            for each in completions:
                by_version = np.choose(each.versions, [expected(m, asked, each) for m in plain])
                np.testing.assert_allclose(each.logprobs, by_version, atol=1e-4)

    def test_samples_differ_within_a_group_and_do_not_depend_on_scheduling(self, engine):
        requests = [request(number, max_tokens=6) for number in range(3)]
        together = tokens_of(complete(engine, requests))
        assert [tokens_of(complete(engine, [each]))[0] for each in requests[::-1]] == together[::-1]
        assert all(len(set(map(tuple, group))) > 2 for group in together)

    def test_later_turns_of_an_episode_see_its_history_under_the_newest_weights(
        self, engine, plain
    ):
        """Some turns extend all of the last, and some only its start."""
        turns = [request(n, samples=1, max_tokens=5, episode=threading.Event()) for n in range(4)]
        for turn, version in enumerate([0, 0, 1, 1]):
            offer(engine, version, plain[version])
            turns = [replace(asked, oldest_version=version) for asked in turns]
            for index, (each,) in enumerate(complete(engine, turns)):
                asked = turns[index]
                found = expected(plain[version], asked, each)
                np.testing.assert_allclose(each.logprobs, found, atol=1e-4)
                kept = each.tokens if index % 2 else each.tokens[:0]
                added = np.arange(index + turn, dtype=np.int32)
                turns[index] = replace(asked, tokens=np.r_[asked.tokens, kept, added])

    @pytest.mark.parametrize("by", ["id", "function"])
    def test_only_the_requests_stop_ends_a_sample_and_is_kept(self, engine, by):
        how = {"stop_ids": frozenset(), "stops": lambda tokens: tokens[-1] in STOPS}
        (group,) = complete(
            engine, [request(0, samples=32, max_tokens=5, **how if by != "id" else {})]
        )
        assert {completion.finish for completion in group} == {"stop", "length"}
        for each in group:
            stops = [token in STOPS for token in each.tokens]
            assert stops == (
                [False] * 5 if each.finish == "length" else [False] * len(stops[1:]) + [True]
            )
            assert len(each.logprobs) == len(each.versions) == len(stops)

    def test_a_long_sample_shows_signs_of_life_and_keeps_its_log_probs(
        self, engine, plain, monkeypatch
    ):
        monkeypatch.setattr(pulse, "beat", partial((beats := []).append, None))
        asked = request(0, samples=1, max_tokens=70, stop_ids=frozenset())
        ((completion,),) = complete(engine, [asked])
        assert len(beats) > 2
        found = expected(plain[0], asked, completion)
        np.testing.assert_allclose(completion.logprobs, found, atol=1e-4)

    def test_temperature_0_is_greedy(self, engine, plain):
        ((completion,),) = complete(engine, [asked := request(1, 0.0, samples=1)])
        table = tiny.plain_table(plain[0], Trace.of(asked.tokens, completion.tokens))
        assert completion.tokens.tolist() == table.argmax(-1).tolist()

    def test_a_request_waits_for_the_version_that_it_names(self, engine, plain):
        short = partial(request, samples=1, max_tokens=2)
        early, waiting = engine.generate([short(0), short(1, oldest_version=3)])
        early.result(200)
        assert not waiting.done()
        offer(engine, 3, plain[1])
        assert waiting.result(200)[0].versions[0] == 3
        offer(engine, 2, plain[0])
        assert complete(engine, [short(2)])[0][0].versions[0] == 3

    @pytest.mark.parametrize("change", ["missing", "unknown"])
    def test_an_update_with_the_wrong_tensors_fails(self, engine, plain, change):
        tensors = dict(plain[0].named_parameters())
        if change == "missing":
            tensors.popitem()
        else:
            tensors["wrapper.weight"] = torch.zeros(1)
        engine.apply(lambda: nullcontext(tiny.version_of(1, tensors)))
        for _ in range(2):
            with pytest.raises(ValueError, match="version 1 does not fit"):
                complete(engine, [request(0)])

    def test_after_a_sleep_the_next_attempt_sees_nothing_of_the_last(self, attempt, plain):
        with attempt() as engine:
            offer(engine, 7, plain[1])
            complete(engine, [request(0, max_tokens=2, oldest_version=7)])
            (abandoned,) = engine.generate([request(1, oldest_version=8)])
        assert abandoned.cancelled()
        for action in (engine.sleep, engine.sleep, engine.wake, engine.wake):
            action()
        with attempt():
            assert_samples_from(engine, plain[0], 0)

    def test_each_version_of_an_adapter_is_served_whole(self, kind, load, folder):
        if kind == "mamba":
            pytest.skip("peft refuses Mamba's output projection")
        engine, model = load(tiny.exact_spec(folder, lora=LORA)), tiny.plain_model(folder)
        add_adapter(model, LORA)
        try:
            with engine.serving(nullcontext):
                for version in range(3):
                    for parameter in versioned(model, tiny.exact_spec("", lora=LORA)).values():
                        torch.nn.init.normal_(parameter, std=0.1)
                    offer(engine, version, model, LORA)
                    assert_samples_from(engine, model, version)
        finally:
            engine.close()
