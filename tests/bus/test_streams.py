import time
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from millrace.bus.messages import decode_group, decode_prompt, encode_group
from millrace.bus.streams import MAX_TRIES, PROMPTS, READY, Consumer, Streams, delete_all_streams
from millrace.vocabulary import Prompt, Ticket
from tests import tiny
from tests.support import until

LAPSE = 0.5


@pytest.fixture
def streams(bus):
    (made := Streams(replace(bus, lapse=LAPSE), "attempt")).create([PROMPTS, READY])
    return made


def issue(streams, *numbers):
    streams.issue([Prompt(Ticket(n), "a", "{}", np.int32([1, n]), 2, 9, 0.7, 3) for n in numbers])


def worker(streams, name):
    return Consumer(streams, PROMPTS, name, decode_prompt)


def results(streams):
    return [claim.message for claim in Consumer(streams, READY, "learner", decode_group).take(99)]


def test_a_group_survives_the_wire():
    group = tiny.group_of(3, rewards=(0.0, None), error="why")
    first = group.samples[0]
    first = replace(first, feedback="", extra={"a": 1.5}, teacher_logprobs=first.logprobs * 2)
    group = replace(group, samples=(first, group.samples[1]))
    assert repr(decode_group(group.ticket, encode_group(group))) == repr(group)


def test_a_sample_whose_arrays_disagree_is_malformed():
    group = tiny.group_of(0)
    broken = replace(group.samples[0], teacher_logprobs=np.zeros(99, np.float32))
    with pytest.raises(ValueError, match="do not line up"):
        decode_group(group.ticket, encode_group(replace(group, samples=(broken,))))


@pytest.mark.parametrize("transcript", ["{", "7", "[]", "[{}]", "[" * 9999], ids=range(5))
def test_a_sample_with_a_broken_transcript_is_malformed(transcript):
    group = tiny.group_of(0)
    broken = replace(group, samples=(replace(group.samples[0], transcript=transcript),))
    with pytest.raises(ValueError, match=r"transcript|Expecting"):
        decode_group(group.ticket, encode_group(broken))


def test_finishing_passes_the_result_on_and_frees_the_input(streams):
    issue(streams, 0, 1, 2)
    claims = (rollout := worker(streams, "a")).take(9)
    assert [claim.message.tokens.tolist() for claim in claims] == [[1, 0], [1, 1], [1, 2]]
    for claim in claims:
        rollout.finish(claim.entry, READY, tiny.group_of(claim.ticket.number, evaluation=0))
    assert streams.backlog(PROMPTS) == 0
    assert [group.ticket for group in results(streams)] == [(0, 0), (1, 0), (2, 0)]


def test_a_lapsed_claim_goes_to_another_and_only_the_first_result_counts(streams):
    issue(streams, 0)
    slow, other = worker(streams, "slow"), worker(streams, "other")
    (first,) = slow.take(1)
    (second,) = until(lambda: other.take(1))
    other.finish(second.entry, READY, tiny.group_of(0, agent="other"))
    slow.finish(first.entry, READY, tiny.group_of(0, agent="slow"))
    assert [group.agent for group in results(streams)] == ["other"]


def test_live_work_keeps_its_claim(streams):
    issue(streams, 0)
    with worker(streams, "slow").renewing() as slow:
        slow.take(1)
        time.sleep(3 * LAPSE)
        assert worker(streams, "other").take(1) == []


def test_an_entry_that_kills_its_readers_is_set_aside(streams):
    issue(streams, 0)
    for number in range(MAX_TRIES):
        until(lambda number=number: worker(streams, f"doomed-{number}").take(1))
    until(lambda: worker(streams, "survivor").take(1) or not streams.backlog(PROMPTS))
    (group,) = results(streams)
    assert (group.ticket.number, group.samples) == (0, ())
    assert "none finished it" in group.error


def test_an_entry_that_kills_its_readers_takes_no_other_with_it(streams):
    issue(streams, 0, 1, 2)
    lives = count()
    reader = worker(streams, "first")
    while streams.backlog(PROMPTS):
        claims = reader.take(9, wait=0.05)
        if any(claim.ticket.number == 1 for claim in claims):
            reader = worker(streams, f"restarted-{next(lives)}")
            continue
        for claim in claims:
            reader.finish(claim.entry, READY, tiny.group_of(claim.ticket.number))
    assert {g.ticket.number: bool(g.samples) for g in results(streams)} == {0: 1, 1: 0, 2: 1}


def test_a_malformed_entry_fails_its_own_group_only(streams, bus):
    bus.redis.xadd(streams.key(PROMPTS), {"number": 5, "body": b"\xff\xff"})
    bus.redis.xadd(streams.key(PROMPTS), {"what": "ever"})
    issue(streams, 6)
    assert [claim.ticket.number for claim in worker(streams, "a").take(9)] == [6]
    assert [(group.ticket.number, group.samples) for group in results(streams)] == [(5, ())]
    assert streams.backlog(PROMPTS) == 1


def test_late_work_does_not_bring_an_ended_attempt_back(streams, bus):
    issue(streams, 0)
    (claim,) = (late := worker(streams, "late")).take(1)
    delete_all_streams(bus)
    late.finish(claim.entry, READY, tiny.group_of(0))
    issue(streams, 1)
    assert late.take(1) == []
    assert bus.redis.keys(bus.key("*")) == []
