"""One attempt's streams. An entry is claimed by one worker at a time, and finished once."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from redis import ResponseError

from millrace.background import repeating
from millrace.bus.connection import Bus
from millrace.bus.messages import encode_group, encode_prompt
from millrace.vocabulary import Group, Prompt, Ticket

log = logging.getLogger(__name__)

PROMPTS, READY = "prompts", "ready"
MAX_TRIES = 5
_SHARED_TRIES = 2
_GONE = ("NOGROUP", "UNBLOCKED")  # the attempt has ended, or Redis has lost its streams
_GROUP = "workers"
# Whoever acknowledges first writes the result, and no result brings an ended attempt back.
_FINISH = """
if redis.call('XACK', KEYS[1], ARGV[1], ARGV[2]) == 0 then return 0 end
redis.call('XDEL', KEYS[1], ARGV[2])
redis.call('XADD', KEYS[2], 'NOMKSTREAM', '*', unpack(ARGV, 3))
return 1
"""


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
            with _unless("BUSYGROUP"):  # the command was sent again after a lost reply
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
class Claim[M]:
    entry: bytes
    ticket: Ticket
    message: M
    tries: int


class Consumer[M]:
    """Reads one stream. A claim lapses, and goes to another worker, unless it is renewed.

    After two tries an entry is worked on alone, so one that kills its worker spends no other's.
    """

    def __init__(
        self,
        streams: Streams,
        name: str,
        worker: str,
        decode: Callable[[Ticket, bytes], M],
    ) -> None:
        self._streams, self._name, self._worker, self._decode = streams, name, worker, decode
        self._redis, self._key = streams.bus.redis, streams.key(name)
        self._finish = self._redis.register_script(_FINISH)
        self._lapse = round(streams.bus.lapse * 1000)
        self._held: set[bytes] = set()
        self._suspect: bytes | None = None
        self._next_reclaim = 0.0

    @contextmanager
    def renewing(self) -> Iterator[Consumer[M]]:
        with repeating(lambda: self._touch(list(self._held), idle=0), self._lapse / 5000):
            yield self

    def take(self, count: int, wait: float = 0.0) -> list[Claim[M]]:
        """Lapsed entries first, else new ones. Those that cannot be worked on are set aside."""
        entries: list[tuple[bytes, dict[bytes, bytes], int]] = []
        with _unless(*_GONE, pause=wait):
            if (reclaimed := self._reclaim(count)) is None:
                time.sleep(min(wait, 0.02))
            else:
                entries = reclaimed or self._read(count, wait)
        claims = []
        for entry, fields, tries in entries:
            try:
                evaluation = int(fields[b"evaluation"]) if b"evaluation" in fields else None
                ticket = Ticket(int(fields[b"number"]), evaluation)
            except KeyError, ValueError:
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
        number = claim.ticket.number
        log.warning("group %d will be tried again: %s", number, error, extra={"group": number})
        self._held.discard(claim.entry)
        self._touch([claim.entry], idle=self._lapse)

    def _set_aside(self, entry: bytes, ticket: Ticket, reason: str) -> None:
        error = f"set aside from {self._name}: {reason}"
        log.error("group %d was %s", ticket.number, error, extra={"group": ticket.number})
        self.finish(entry, READY, Group(ticket, error=error))

    def _read(self, count: int, wait: float) -> list[tuple[bytes, dict[bytes, bytes], int]]:
        block = round(wait * 1000) or None
        reply = self._redis.xreadgroup(_GROUP, self._worker, {self._key: ">"}, count, block)
        return [(entry, fields, 1) for _, entries in reply for entry, fields in entries]

    def _reclaim(self, count: int) -> list[tuple[bytes, dict[bytes, bytes], int]] | None:
        """None while the worker must take nothing, for the sake of an entry that runs alone."""
        if self._suspect in self._held:
            return None
        if time.monotonic() < self._next_reclaim:
            return []
        lapsed = self._redis.xpending_range(self._key, _GROUP, "-", "+", count, idle=self._lapse)
        if not lapsed:
            self._next_reclaim = time.monotonic() + self._lapse / 20_000
            return []
        tries = {pending["message_id"]: pending["times_delivered"] + 1 for pending in lapsed}
        if suspects := [entry for entry in tries if tries[entry] > _SHARED_TRIES]:
            if self._held:
                return None
            self._suspect, tries = suspects[0], {suspects[0]: tries[suspects[0]]}
        won = self._redis.xclaim(self._key, _GROUP, self._worker, self._lapse, list(tries))
        return [(entry, fields, tries[entry]) for entry, fields in won]

    def _touch(self, entries: list[bytes], idle: int) -> None:
        """Sets how long entries seem to have been idle, without counting a try."""
        if entries:
            with _unless(*_GONE):
                self._redis.xclaim(
                    self._key, _GROUP, self._worker, 0, entries, idle=idle, justid=True
                )


def _fields(ticket: Ticket, body: bytes) -> dict[str, int | bytes]:
    fields: dict[str, int | bytes] = {"number": ticket.number, "body": body}
    return fields if ticket.evaluation is None else {**fields, "evaluation": ticket.evaluation}


@contextmanager
def _unless(*codes: str, pause: float = 0.0) -> Iterator[None]:
    try:
        yield
    except ResponseError as error:
        if not str(error).startswith(codes):
            raise
        time.sleep(pause)
