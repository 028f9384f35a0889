"""One attempt's streams. An entry is claimed by one worker at a time, and finished once."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from redis import ResponseError

from millrace.background import repeating
from millrace.bus.connection import Bus
from millrace.bus.messages import encode_group, encode_prompt
from millrace.vocabulary import Group, Prompt, Ticket

log = logging.getLogger(__name__)

PROMPTS, READY = "prompts", "ready"
MAX_TRIES = 5
_GROUP = "workers"
# Whoever acknowledges first writes the result, and no result brings an ended attempt back.
_FINISH = """
if redis.call('XACK', KEYS[1], ARGV[1], ARGV[2]) == 0 then return 0 end
redis.call('XDEL', KEYS[1], ARGV[2])
redis.call('XADD', KEYS[2], 'NOMKSTREAM', '*', unpack(ARGV, 3))
return 1
"""

M = TypeVar("M")


def score_stream(teacher: str) -> str:
    return f"score:{teacher}"


@dataclass(frozen=True)
class Streams:
    bus: Bus
    attempt: str

    def key(self, name: str) -> str:
        return self.bus.key("attempt", self.attempt, name)

    def create(self, names: Sequence[str]) -> bool:
        """Makes the streams that are missing, and says whether any was."""
        missing = [name for name in names if not self.bus.redis.exists(self.key(name))]
        for name in missing:
            self.bus.redis.xgroup_create(self.key(name), _GROUP, id="0", mkstream=True)
        return bool(missing)

    def issue(self, prompts: Sequence[Prompt]) -> None:
        """Workers see all of them or none."""
        with self.bus.redis.pipeline(transaction=True) as pipeline:
            for prompt in prompts:
                fields = _fields(prompt.ticket, encode_prompt(prompt))
                pipeline.xadd(self.key(PROMPTS), fields, nomkstream=True)
            pipeline.execute()

    def backlog(self, name: str) -> int:
        """Entries waiting or being worked on."""
        return int(self.bus.redis.xlen(self.key(name)))


def delete_all_streams(bus: Bus) -> None:
    """Of every attempt, so also those that a dead learner left."""
    for key in bus.redis.scan_iter(bus.key("attempt", "*"), count=1000):
        bus.redis.unlink(key)


@dataclass(frozen=True, eq=False)
class Claim(Generic[M]):
    entry: bytes
    ticket: Ticket
    message: M
    tries: int


class Consumer(Generic[M]):
    """Reads one stream. A claim lapses, and goes to another worker, unless it is renewed."""

    def __init__(
        self,
        streams: Streams,
        name: str,
        worker: str,
        decode: Callable[[Ticket, bytes], M],
        lapse_seconds: float = 10.0,
    ) -> None:
        self._streams, self._name, self._worker, self._decode = streams, name, worker, decode
        self._redis, self._key = streams.bus.redis, streams.key(name)
        self._finish = self._redis.register_script(_FINISH)
        self._lapse = round(lapse_seconds * 1000)
        self._held: set[bytes] = set()
        self._next_reclaim = 0.0

    @contextmanager
    def renewing(self) -> Iterator["Consumer[M]"]:
        with repeating(lambda: self._touch(list(self._held), idle=0), self._lapse / 5000):
            yield self

    def take(self, count: int, wait: float = 0.0) -> list[Claim[M]]:
        """Lapsed entries first, else new ones. Those that cannot be worked on are set aside."""
        entries: list[tuple[bytes, dict[bytes, bytes], int]] = []
        with _unless_gone(pause=wait):
            entries = self._reclaim(count) or self._read(count, wait)
        claims = []
        for entry, fields, tries in entries:
            try:
                evaluation = int(fields[b"evaluation"]) if b"evaluation" in fields else None
                ticket = Ticket(int(fields[b"number"]), evaluation)
            except (KeyError, ValueError):
                log.error("dropped an entry of %s that names no group", self._name)
                self.acknowledge([entry])
                continue
            try:
                if tries > MAX_TRIES:
                    raise ValueError(f"{MAX_TRIES} workers took it and none finished it")
                claims.append(Claim(entry, ticket, self._decode(ticket, fields[b"body"]), tries))
                self._held.add(entry)
            except (KeyError, ValueError) as error:
                self._set_aside(entry, ticket, str(error))
        return claims

    def finish(self, entry: bytes, destination: str, group: Group) -> None:
        """Writes the result and acknowledges its input, in one atomic operation."""
        fields = [
            part for pair in _fields(group.ticket, encode_group(group)).items() for part in pair
        ]
        self._finish([self._key, self._streams.key(destination)], [_GROUP, entry, *fields])
        self._held.discard(entry)

    def acknowledge(self, entries: Sequence[bytes]) -> None:
        if entries:
            pipeline = self._redis.pipeline(transaction=True)
            pipeline.xack(self._key, _GROUP, *entries).xdel(self._key, *entries).execute()
            self._held.difference_update(entries)

    def retry(self, claim: Claim[M], error: str) -> None:
        """Hands the entry back unchanged; after its last try, the group fails."""
        if claim.tries >= MAX_TRIES:
            self._set_aside(claim.entry, claim.ticket, error)
            return
        log.warning("group %d will be tried again: %s", claim.ticket.number, error)
        self._held.discard(claim.entry)
        self._touch([claim.entry], idle=self._lapse)

    def _set_aside(self, entry: bytes, ticket: Ticket, reason: str) -> None:
        error = f"set aside from {self._name}: {reason}"
        log.error("group %d was %s", ticket.number, error)
        self.finish(entry, READY, Group(ticket, error=error))

    def _read(self, count: int, wait: float) -> list[tuple[bytes, dict[bytes, bytes], int]]:
        block = round(wait * 1000) or None
        reply = self._redis.xreadgroup(_GROUP, self._worker, {self._key: ">"}, count, block)
        return [(entry, fields, 1) for _, entries in reply for entry, fields in entries]

    def _reclaim(self, count: int) -> list[tuple[bytes, dict[bytes, bytes], int]]:
        if time.monotonic() < self._next_reclaim:
            return []
        lapsed = self._redis.xpending_range(self._key, _GROUP, "-", "+", count, idle=self._lapse)
        if not lapsed:
            self._next_reclaim = time.monotonic() + self._lapse / 20_000
            return []
        tries = {pending["message_id"]: pending["times_delivered"] + 1 for pending in lapsed}
        won = self._redis.xclaim(self._key, _GROUP, self._worker, self._lapse, list(tries))
        return [(entry, fields, tries[entry]) for entry, fields in won]

    def _touch(self, entries: list[bytes], idle: int) -> None:
        """Sets how long entries seem to have been idle, without counting a try."""
        if entries:
            with _unless_gone():
                self._redis.xclaim(
                    self._key, _GROUP, self._worker, 0, entries, idle=idle, justid=True
                )


def _fields(ticket: Ticket, body: bytes) -> dict[str, int | bytes]:
    fields: dict[str, int | bytes] = {"number": ticket.number, "body": body}
    return fields if ticket.evaluation is None else {**fields, "evaluation": ticket.evaluation}


@contextmanager
def _unless_gone(pause: float = 0.0) -> Iterator[None]:
    """A stream vanishes when its attempt ends or Redis restarts; the learner deals with both."""
    try:
        yield
    except ResponseError as error:
        if not str(error).startswith(("NOGROUP", "UNBLOCKED")):
            raise
        time.sleep(pause)
