"""The gate and the evaluation over a real Redis, with a scripted worker that picks the order."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from millrace.bus.messages import decode_prompt, encode_group
from millrace.bus.streams import PROMPTS, READY, Consumer, Streams, delete_all_streams
from millrace.job.checks import renderer_for
from millrace.learner.batches import Batches, Starved
from millrace.learner.evaluation import evaluate
from millrace.learner.exchange import Exchange
from millrace.learner.prompting import Prompter
from millrace.vocabulary import Group
from tests import tiny
from tests.support import inputs_of, job_with, tables_of, write_lines

OUTCOMES = {"good": (0.0, 1.0), "flat": (1.0, 1.0), "one survivor": (1.0, None), "lost": ()}


class Rig:
    """Each time the learner is about to wait, the worker finishes one prompt, twice over."""

    def __init__(self, bus, job, path, outcome):
        self.streams, self.outcome, self.random = Streams(bus, "attempt"), outcome, random.Random(0)
        self.prompts = Consumer(self.streams, PROMPTS, "w", decode_prompt)
        self.held = []
        self.seen = {}
        self.exchange = Exchange(self.streams, [], "learner", self.work)
        order = tables_of(job, path.parent).training
        self.prompter = Prompter(order, renderer_for(job, inputs_of(path.parent)), 2, 500, 1.0)
        self.batches = Batches(job, self.prompter, self.exchange, position=0)

    def work(self):
        self.held += self.prompts.take(999)
        self.seen.update((claim.ticket.number, claim.message) for claim in self.held)
        if self.held:
            claim = self.held.pop(self.random.randrange(len(self.held)))
            rewards = self.outcome(claim.ticket.number)
            samples = tiny.group_of(0, rewards).samples if rewards else ()
            group = Group(claim.ticket, "default", samples, None if rewards else "it broke")
            self.prompts.finish(claim.entry, READY, group)
            fields = {
                "number": group.ticket.number,
                "body": encode_group(replace(group, agent="twin")),
            }
            self.streams.bus.redis.xadd(self.streams.key(READY), fields, nomkstream=True)

    def run(self):
        for step in count(1):
            yield step, (batch := self.batches.take(step))
            if not any(entry.fate == "trained" for entry in batch):
                return


@pytest.fixture
def rig(bus, models, tmp_path):
    def make(rows, outcome=lambda number: OUTCOMES["good"], algorithm="grpo", **train):
        job = job_with(model=str(models()), algorithm=algorithm, train=train)
        lines = [{"prompt": "a" * (1 + 10 * (index % 2))} for index in range(rows)]
        return Rig(bus, job, write_lines(tmp_path / "rows.jsonl", lines), outcome)

    return make


@pytest.mark.parametrize(
    ("rows", "train", "sizes"),
    [(5, {}, [5]), (17, {"epochs": 2}, [8, 8, 8, 8, 2]), (5, {"steps": 2}, [8, 8])],
)
def test_the_job_ends_by_itself_and_only_its_last_batch_is_short(rig, rows, train, sizes):
    running = rig(rows, **train)
    assert [len(batch) for _, batch in running.run()] == [*sizes, 0]
    assert sorted(running.seen) == list(range(sum(sizes)))


@pytest.mark.parametrize("staleness", [0, 1, 4])
@pytest.mark.parametrize("max_tries", [2, 10])
def test_drops_are_replaced_and_nothing_is_lost_repeated_or_too_stale(rig, staleness, max_tries):
    def kind(number):
        return "good" if number % 5 == 0 else random.Random(number).choice(list(OUTCOMES))

    train = {"groups_per_step": 3, "max_staleness": staleness, "max_tries": max_tries, "epochs": 2}
    running, entries, ages = rig(41, lambda n: OUTCOMES[kind(n)], "dapo", **train), [], set()
    for step, batch in running.run():
        entries += batch
        trained = [entry.group.ticket.number for entry in batch if entry.fate == "trained"]
        ages |= {step - 1 - running.seen[number].oldest_version for number in trained}
        assert len(trained) == 3 or len(batch) == 3 * max_tries or len(entries) == 82
    fates = {"good": "trained", "flat": "filtered", "one survivor": "failed", "lost": "failed"}
    assert [entry.fate for entry in entries] == [fates[kind(number)] for number in range(82)]
    assert Counter((e.draw.position, e.draw.epoch) for e in entries).most_common(1)[0][1] == 1
    assert "twin" not in {entry.group.agent for entry in entries}
    assert max(ages) == staleness


@pytest.mark.parametrize(
    ("outcome", "message"),
    [("flat", "Dynamic sampling filtered 80"), ("lost", r"16 groups in a row failed.*it broke")],
)
def test_a_job_that_can_train_nothing_stops_and_says_why(rig, outcome, message):
    with pytest.raises(Starved, match=message):
        rig(9, lambda number: OUTCOMES[outcome], "dapo", steps=5).batches.take(1)


def test_what_redis_loses_is_asked_for_again(rig, bus):
    running = rig(32)
    running.batches.take(1)
    delete_all_streams(bus)
    running.held.clear()
    assert [entry.group.ticket.number for entry in running.batches.take(2)] == list(range(8, 16))


def test_the_token_limit_shrinks_to_the_room_that_is_left(rig):
    prompts = rig(2).prompter.prompts([0, 1], version=0)
    assert sorted((len(each.tokens), each.max_tokens) for each in prompts) == [(7, 500), (17, 495)]


def test_an_evaluation_pools_samples_and_leaves_failures_out(rig):
    running = rig(3, [(1.0, 0.0), (0.0, 0.0), (1.0, None)].__getitem__)
    line, _ = evaluate(7, running.prompter, running.exchange, threshold=1.0)
    expected = {
        "step": 7,
        "rows": 3,
        "reward": 2 / 5,
        "pass@1": 0.5,
        "pass@2": 0.5,
        "unscored": 1 / 6,
    }
    assert {key: line[key] for key in expected} == pytest.approx(expected)
    assert {prompt.oldest_version for prompt in running.seen.values()} == {7}
