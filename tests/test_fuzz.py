"""Damaged messages are refused, or read as something sound. Nothing else may happen.

FUZZ_ROUNDS sets how many are tried.
"""

import os
import random
import resource

import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError

from millrace.bus.messages import decode_group, decode_prompt, encode_group, encode_prompt
from millrace.vocabulary import MAX_GROUP_SIZE, Prompt, Ticket
from millrace.weights import pieces
from millrace.weights.publisher import Part, Publisher
from millrace.weights.subscriber import Subscriber
from tests import tiny

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 5000))
LARGE = [b"\xff\xff\xff\xff\x0f", b"\xff" * 9 + b"\x01", b"\x80\x80\x80\x80\x10", b"\0"]


@pytest.fixture(autouse=True)
def bounded_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000  # KiB


def damaged(chance, body):
    body = bytearray(body)
    for _ in range(chance.randint(1, 3)):
        at, size = chance.randrange(len(body) + 1), chance.choice([0, 1, 1, 1, 4])
        body[at : at + size] = chance.choice([chance.randbytes(size), *LARGE[size % 2 :: 2], b""])
    return bytes(body)


def test_the_stream_readers():
    chance, read = random.Random(0), 0
    prompt = encode_prompt(Prompt(Ticket(0), "a", "{}", np.int32([1, 2]), 2, 9, 0.7, 3))
    group = encode_group(tiny.group_of(0))
    for _ in range(ROUNDS):
        try:
            found = decode_prompt(Ticket(0), damaged(chance, prompt))
        except ValueError:
            pass
        else:
            assert 0 < found.samples <= MAX_GROUP_SIZE
            assert found.temperature >= 0 <= found.tokens.min()
        try:
            samples = decode_group(Ticket(0), damaged(chance, group)).samples
        except ValueError:
            continue
        read += 1
        for sample in samples:
            assert len(sample.logprobs) == sum(trace.chosen.sum() for trace in sample.traces) > 0
    assert 0 < read < ROUNDS


def test_the_weight_decoder_holds_a_true_version_or_none(settings):
    chance, held = random.Random(0), 0
    first = {"a": torch.randn(5, 9).bfloat16(), "b": torch.ones(3)}
    second = first | {"a": first["a"].triu()}
    with Publisher("attempt", settings) as publisher:
        follower = Subscriber(publisher.address, "attempt", settings, print)
        publisher.publish(0, first)
        snapshot = list(publisher._snapshot(publisher._latest))
        publisher.publish(1, second)
        true = [pieces.checksum(pieces.bits(each)) for each in (first, second)]
        for _ in range(ROUNDS):
            parts = [*snapshot, *publisher._latest.deltas[0][1]]
            at = chance.randrange(len(parts))
            try:
                parts[at] = Part.FromString(damaged(chance, parts[at].SerializeToString()))
                if chance.random() < 0.1:
                    parts[0] = Part.FromString(snapshot[0].SerializeToString())
                    parts[0].header.tensors[0].shape[0] = 2 ** chance.randrange(64)
                for part in (stream := iter(parts)):
                    follower._receive(part, stream)
            except (ValueError, DecodeError):
                pass
            with follower.borrow() as version:
                held += version is not None
                assert not version or pieces.checksum(pieces.bits(version.copy.tensors)) in true
    assert 0 < held < ROUNDS
