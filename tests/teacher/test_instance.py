from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier

import numpy as np
import pytest

from millrace.bus.messages import decode_group, encode_group
from millrace.bus.streams import MAX_TRIES, READY, Consumer, Streams, score_stream
from millrace.bus.turns import Turns
from millrace.engines.torch.engine import TorchEngine
from millrace.teacher.instance import Instance
from millrace.vocabulary import EngineSpec
from tests import tiny
from tests.support import until


class Flaky(TorchEngine):
    """Gives NaN for the first `failures` calls that hold the marked sample."""

    def score(self, samples, temperature, budget):
        scores = super().score(samples, temperature, budget)
        if any(np.array_equal(trace.tokens, self.marked) for (trace,) in samples):
            self.failures -= 1
            return scores if self.failures < 0 else [values * np.nan for values in scores]
        return scores


@pytest.mark.parametrize("failures", [0, MAX_TRIES, 999])
def test_a_failed_scoring_is_retried_on_the_same_samples_and_never_becomes_zeros(
    bus, models, failures
):
    streams = Streams(bus, "attempt")
    name = score_stream("math")
    sent = list(map(tiny.group_of, range(3)))
    streams.create([name, READY])
    for group in sent:
        bus.redis.xadd(
            streams.key(name), {"number": group.ticket.number, "body": encode_group(group)}
        )
    engine = Flaky(EngineSpec(tiny.exact_spec(models())), tiny.CPU)
    engine.marked, engine.failures = sent[1].samples[0].traces[0].tokens, failures
    instance = Instance(
        Consumer(streams, name, "teacher", decode_group), engine, nullcontext, 0.7, 30
    )
    until(lambda: instance.work(8) or streams.backlog(READY) == 3)
    got = {c.ticket.number: c.message for c in Consumer(streams, READY, "l", decode_group).take(9)}
    if failures > MAX_TRIES:
        assert "log-probs are not finite" in got[1].error
        assert got.pop(1).samples == ()
    plain = tiny.plain_model(models())
    for number, group in got.items():
        for before, after in zip(sent[number].samples, group.samples, strict=True):
            expected = tiny.plain_logprobs(plain, *before.traces, 0.7).detach()
            np.testing.assert_allclose(after.teacher_logprobs, expected, atol=1e-4)


def test_two_teachers_in_one_worker_score_at_the_same_time(bus, models):
    streams, turns, both = Streams(bus, "attempt"), Turns(bus, "cpu", "teacher"), Barrier(2)
    streams.create([READY, "a", "b"])

    class Meeting(TorchEngine):
        def score(self, *arguments):
            both.wait(30)
            return super().score(*arguments)

    instances = []
    for name in "ab":
        bus.redis.xadd(streams.key(name), {"number": 0, "body": encode_group(tiny.group_of(0))})
        groups = Consumer(streams, name, "teacher", decode_group)
        engine = Meeting(EngineSpec(tiny.exact_spec(models())), tiny.CPU)
        instances.append(Instance(groups, engine, turns.take, 1.0, None))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda instance: instance.work(1), instances))
    assert (streams.backlog(READY), both.broken) == (2, False)
