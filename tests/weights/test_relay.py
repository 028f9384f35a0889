from contextlib import ExitStack

import pytest

from millrace.weights import pieces
from millrace.weights.publisher import Publisher
from millrace.weights.subscriber import Subscriber
from tests.support import until
from tests.weights.test_broadcast import assert_holds, raw_stream, snapshot_bytes, versions


@pytest.fixture
def chain(settings):
    """The learner, then two workers in a row, each with its relay and a way to stop that."""
    with ExitStack() as stack:
        learner = source = stack.enter_context(Publisher("attempt", settings))
        workers = []
        for _ in range(2):
            relay = (life := stack.enter_context(ExitStack())).enter_context(
                Publisher("attempt", settings)
            )
            worker = Subscriber(learner.address, "attempt", settings, id, relay=relay)
            worker.follow(source.address)
            workers.append((stack.enter_context(worker), source := relay, life))
        yield learner, *workers


def test_versions_pass_down_a_chain_and_go_round_a_relay_that_dies(chain):
    learner, (_, relay, life), (last, _, _) = chain
    for number, tensors in enumerate(versions(5)):
        if number == 3:
            assert relay._subscribed
            life.close()
        before = snapshot_bytes()
        learner.publish(number, tensors)
        assert_holds(last, number, tensors)
        assert number == 0 or snapshot_bytes() == before
    assert last.trouble is None


def test_a_snapshot_of_a_copy_that_changes_meanwhile_ends_as_the_newest_version(chain):
    learner, (middle, relay, _), _ = chain
    first, *later = versions(4, share=0.02)
    learner.publish(0, first)
    assert_holds(middle, 0, first)
    parts = relay._snapshot(until(lambda: relay._subscribed and relay._latest))
    arrays = pieces.bits(pieces.allocate(next(parts).header.tensors).tensors)
    for number, tensors in enumerate(later, 1):
        pieces.patch(arrays, next(parts).piece)
        learner.publish(number, tensors)
        assert_holds(middle, number, tensors)
    *rest, last = parts
    for part in rest:
        pieces.patch(arrays, part.piece)
    assert last.reached == 3
    assert last.checksum == pieces.checksum(arrays) == pieces.checksum(pieces.bits(later[-1]))


def test_a_worker_that_is_ahead_of_its_relay_waits_for_it(chain):
    learner, (_, relay, _), _ = chain
    first, second, third = versions(3)
    learner.publish(0, first)
    with raw_stream(relay, version=1) as stream:
        until(lambda: relay._latest)
        learner.publish(1, second)
        learner.publish(2, third)
        header = next(stream).header
    assert (header.base, header.version) == (1, 2)
