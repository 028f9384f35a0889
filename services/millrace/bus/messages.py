"""Prompts and groups to and from protobuf. Decoding raises ValueError on a malformed body."""

import json
import math
from typing import cast, get_args

import numpy as np
from google.protobuf.message import DecodeError, Message

from millrace.bus.v1 import messages_pb2 as wire
from millrace.vocabulary import (
    MAX_GROUP_SIZE,
    MAX_TOKENS,
    Finish,
    Group,
    Ids,
    Mishap,
    Prompt,
    Sample,
    Ticket,
    Trace,
)


def encode_prompt(prompt: Prompt) -> bytes:
    return wire.Prompt(
        agent=prompt.agent,
        row=prompt.row,
        tokens=prompt.tokens.tobytes(),
        samples=prompt.samples,
        max_tokens=prompt.max_tokens,
        temperature=prompt.temperature,
        oldest_version=prompt.oldest_version,
        chat=prompt.chat,
    ).SerializeToString()


def decode_prompt(ticket: Ticket, body: bytes) -> Prompt:
    _parse(message := wire.Prompt(), body)
    if not (message.tokens and message.samples and message.max_tokens):
        raise ValueError("the prompt asks for nothing")
    if message.samples > MAX_GROUP_SIZE or message.max_tokens > MAX_TOKENS:
        raise ValueError("the prompt asks for too much")
    if not 0 <= message.temperature < math.inf:
        raise ValueError("the prompt has no valid temperature")
    return Prompt(
        ticket=ticket,
        agent=message.agent,
        row=message.row,
        tokens=_ids(message.tokens),
        samples=message.samples,
        max_tokens=message.max_tokens,
        temperature=message.temperature,
        oldest_version=message.oldest_version,
        chat=message.chat,
    )


def encode_group(group: Group) -> bytes:
    samples = map(_encode_sample, group.samples)
    return wire.Group(
        agent=group.agent, samples=samples, error=_utf8(group.error)
    ).SerializeToString()


def decode_group(ticket: Ticket, body: bytes) -> Group:
    _parse(message := wire.Group(), body)
    if len(message.samples) > MAX_GROUP_SIZE:
        raise ValueError("the group has too many samples")
    samples = tuple(map(_decode_sample, message.samples))
    return Group(ticket, message.agent, samples, message.error or None)


def _encode_sample(sample: Sample) -> wire.Sample:
    teacher = sample.teacher_logprobs
    return wire.Sample(
        traces=[
            wire.Trace(tokens=t.tokens.tobytes(), chosen=t.chosen.tobytes()) for t in sample.traces
        ],
        logprobs=sample.logprobs.tobytes(),
        versions=sample.versions.tobytes(),
        finish=sample.finish,
        text=sample.text,
        reward=sample.reward,
        feedback=_utf8(sample.feedback),
        extra={_utf8(name) or "": value for name, value in sample.extra.items()},
        teacher_logprobs=None if teacher is None else teacher.tobytes(),
        mishap=sample.mishap or "",
        transcript=sample.transcript or "",
        counts=sample.counts,
    )


def _decode_sample(message: wire.Sample) -> Sample:
    taught = message.HasField("teacher_logprobs")
    sample = Sample(
        traces=tuple(
            Trace(_ids(trace.tokens), np.frombuffer(trace.chosen, np.uint8) > 0)
            for trace in message.traces
        ),
        logprobs=np.frombuffer(message.logprobs, np.float32),
        versions=_ids(message.versions),
        finish=cast(Finish, message.finish),
        text=message.text,
        reward=message.reward if message.HasField("reward") else None,
        feedback=message.feedback if message.HasField("feedback") else None,
        extra=dict(message.extra),
        teacher_logprobs=np.frombuffer(message.teacher_logprobs, np.float32) if taught else None,
        mishap=cast(Mishap, message.mishap) or None,
        transcript=message.transcript or None,
        counts=dict(message.counts),
    )
    chosen = sum(int(trace.chosen.sum()) for trace in sample.traces)
    arrays = (sample.logprobs, sample.versions, sample.teacher_logprobs)
    if (
        not chosen
        or any(not len(t.tokens) == len(t.chosen) > 1 or t.chosen[0] for t in sample.traces)
        or any(array is not None and len(array) != chosen for array in arrays)
    ):
        raise ValueError("a sample's tokens and per-token values do not line up")
    if sample.finish not in get_args(Finish) or not math.isfinite(sample.reward or 0):
        raise ValueError("a sample has no valid finish reason or reward")
    if sample.transcript:
        _require_threads(sample.transcript, len(sample.traces))
    return sample


def _require_threads(transcript: str, count: int) -> None:
    try:
        threads = json.loads(transcript)
        sound = len(threads) == count and all(t["messages"][: t["opening"]] for t in threads)
    except TypeError, KeyError, RecursionError:
        sound = False
    if not sound:
        raise ValueError("a sample's transcript does not match its traces")


def _ids(raw: bytes) -> Ids:
    if ((ids := np.frombuffer(raw, np.int32)) < 0).any():
        raise ValueError("a token or version is negative")
    return ids


def _parse(message: Message, body: bytes) -> None:
    try:
        message.ParseFromString(body)
    except DecodeError as error:
        raise ValueError(str(error)) from None


def _utf8(text: str | None) -> str | None:
    """Text from user code may hold lone surrogates, which protobuf refuses."""
    return text and text.encode(errors="replace").decode()
