from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import torch

from millrace.weights import pieces
from millrace.weights.publisher import SENT, Publisher
from millrace.weights.subscriber import Subscriber
from millrace.weights.v1 import weights_pb2 as wire
from millrace.weights.v1.weights_pb2_grpc import WeightServiceStub
from tests.support import until


@pytest.fixture
def publisher(settings):
    with Publisher("attempt", settings) as running:
        running.settings = settings
        yield running


def versions(count, dtype=torch.bfloat16, share=0.002):
    """The embedding is larger than a gRPC message may be."""
    torch.manual_seed(0)
    tensors = {"embedding": torch.randn(3001, 1001), "norm": torch.ones(7), "scale": torch.ones(())}
    for _ in range(count):
        yield {name: tensor.to(dtype) for name, tensor in tensors.items()}
        tensors = {n: t.where(torch.rand_like(t) > share, t * 1.5) for n, t in tensors.items()}


def subscriber(publisher, offer=lambda borrow: None):
    return Subscriber(publisher.address, "attempt", publisher.settings, offer)


def assert_holds(follower, number, tensors):
    until(lambda: follower.version == number)
    with follower.borrow() as version:
        torch.testing.assert_close(version.copy.tensors, tensors, atol=0, rtol=0, equal_nan=True)


@contextmanager
def raw_stream(publisher, secret="worker-secret", attempt="attempt", version=None):
    with grpc.insecure_channel(publisher.address) as channel:
        request = wire.SubscribeRequest(attempt=attempt, version=version)
        yield WeightServiceStub(channel).Subscribe(
            request, metadata=[("authorization", f"Bearer {secret}")]
        )


def snapshot_bytes():
    return SENT.labels("snapshot")._value.get()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("share", [0, 0.002, 1])
def test_a_snapshot_and_then_deltas_give_every_version_exactly(publisher, dtype, share):
    with subscriber(publisher) as follower:
        for number, tensors in enumerate(versions(3, dtype, share)):
            tensors["norm"][number] = [-0.0, float("nan"), 0.0][number]
            size, before = publisher.publish(number, tensors), snapshot_bytes()
            assert_holds(follower, number, tensors)
            assert number == 0 or snapshot_bytes() == before
    assert share == 1 or size < tensors["embedding"].nbytes / 100


@pytest.mark.parametrize(("share", "limit"), [(0.007, 0.01), (0.4, 0.4), (1, 1.001)])
def test_a_move_to_a_neighbour_costs_little_and_no_delta_outgrows_a_snapshot(share, limit):
    old = pieces.bits(next(versions(1)))[0]
    new = old + (np.random.default_rng(0).random(len(old)) < share)
    found = pieces.changes([new], [old])
    for piece in found:
        pieces.patch([old], piece)
    assert (old == new).all()
    assert sum(piece.ByteSize() for piece in found) < limit * new.nbytes


def test_a_subscriber_that_lags_replays_deltas_and_one_far_behind_gets_a_snapshot(publisher):
    for number, tensors in enumerate(versions(12)):
        publisher.publish(number, tensors)
    for held, expected in ((9, (10, True)), (1, (11, False)), (None, (11, False))):
        with raw_stream(publisher, version=held) as stream:
            header = next(stream).header
        assert (header.version, header.HasField("base")) == expected


def test_a_corrupt_copy_is_never_lent_and_is_replaced(publisher):
    first, second = versions(2)
    lent = []

    def offer(borrow):
        with borrow() as version:
            lent.append((version.number, version.copy.tensors["norm"][0].item()))

    publisher.publish(0, first)
    with subscriber(publisher, offer) as follower:
        until(lambda: lent)
        with follower.borrow() as version:
            version.copy.tensors["norm"][0] = 99
        publisher.publish(1, second)
        until(lambda: len(lent) == 2)
        assert_holds(follower, 1, second)
    assert lent == [(0, 1), (1, 1)]


def test_a_reader_that_stops_holds_up_no_one_and_still_gets_a_whole_version(publisher):
    first, *later = versions(4, torch.float32, share=1)
    publisher.publish(0, first)
    with raw_stream(publisher) as stalled, subscriber(publisher) as follower:
        copy = pieces.allocate(next(stalled).header.tensors).tensors
        for number, tensors in enumerate(later, 1):
            publisher.publish(number, tensors)
        assert_holds(follower, 3, later[-1])
        while (part := next(stalled)).HasField("piece"):
            pieces.patch(pieces.bits(copy), part.piece)
    assert (
        part.checksum == pieces.checksum(pieces.bits(copy)) == pieces.checksum(pieces.bits(first))
    )


@pytest.mark.parametrize(
    ("wrong", "code"), [({"secret": "guess"}, "UNAUTHENTICATED"), ({"attempt": "old"}, "NOT_FOUND")]
)
def test_a_wrong_secret_or_attempt_gets_nothing(publisher, wrong, code):
    publisher.publish(0, next(versions(1)))
    with raw_stream(publisher, **wrong) as stream, pytest.raises(grpc.RpcError) as error:
        next(stream)
    assert error.value.code().name == code


@pytest.mark.parametrize(
    "piece",
    [
        {"tensor": 1},
        {"values": b"123"},
        {"values": b"1234"},
        {"gaps": b"junk", "values": b"12"},
        {"gaps": pieces.zstd.compress(bytes([3, 13, *bytes(6)])), "values": b"12"},
    ],
)
def test_a_piece_that_does_not_fit_writes_nothing(piece):
    tensors = {"only": torch.zeros(8, dtype=torch.bfloat16)}
    with pytest.raises(ValueError, match=r"tensor|places|Zstandard"):
        pieces.patch(pieces.bits(tensors), wire.Piece(**piece))
    assert not tensors["only"].any()
