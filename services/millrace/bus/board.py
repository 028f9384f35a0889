"""What the services tell one another beside the streams: lease, record, heartbeats and logs."""

from collections.abc import Sequence
from typing import Any, Literal

import xxhash
from pydantic import BaseModel

from millrace.bus.connection import Bus
from millrace.vocabulary import Role

FAN_OUT = 4  # subscribers to the learner, and to each relay
_MAX_LOG_LINES = 10_000
_HOLD = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
if ARGV[3] == '' then redis.call('DEL', KEYS[2])
else redis.call('SET', KEYS[2], ARGV[3], 'PX', ARGV[2]) end
return 1
"""
# The record grows with the workers, who all poll it, so it is sent only when its digest is new.
_READ = """
local digest = redis.call('GETRANGE', KEYS[2], 0, 7)
local stored = digest == ARGV[1] and digest or redis.call('GET', KEYS[2]) or ''
return {redis.call('EXISTS', KEYS[1]), stored}
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1], KEYS[2]) end"


class Device(BaseModel):
    id: str
    memory: int
    budgeted: bool = False  # whether the learner divides its memory; by default, only a GPU's


class Budget(BaseModel):
    """What a worker may use of each of its devices, in bytes. None is no limit."""

    need: int = 0
    memory: int | None = None
    sleeps: bool = False  # whether it must free that memory at the end of each turn


class Record(BaseModel):
    """The attempt that workers should serve. Only the holder of the lease writes it."""

    attempt: str
    job_id: str
    job: dict[str, Any]
    files: dict[str, str]
    weights: str  # the learner's gRPC address
    weights_tls: bool = False
    placement: dict[str, list[str]] = {}  # the workers that host each teacher instance
    sizes: dict[str, Any] = {}
    budgets: dict[str, Budget] = {}  # a worker loads nothing until it has one
    rollout_replicas: int = 1
    sources: dict[str, str] = {}  # the relay that each worker follows; empty for the learner


class Heartbeat(BaseModel):
    id: str
    role: Role
    devices: list[Device]
    pool: str | None = None
    monitor: str = ""
    attempt: str | None = None
    state: Literal["idle", "loading", "ready", "draining", "refused"] = "idle"
    models: list[str] = []
    relay: str | None = None  # its gRPC address while it follows the weights; empty if it has none
    error: str | None = None
    work: dict[str, int] = {}  # how much it has in hand, by what is being done with it
    computing: bool = False
    seen: float = 0.0  # on Redis's clock

    def can_split(self, ways: int) -> bool:
        """Whether it can serve a model in tensor parallel. A CPU splits any number of ways."""
        return len(self.devices) >= ways or not self.devices[0].id.startswith("cuda")


class Board:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._redis = bus, bus.redis
        self._hold, self._read = map(bus.redis.register_script, (_HOLD, _READ))
        self._known: tuple[bytes, Record | None] = b"", None
        self._lease, self._kept = [bus.key("lease"), bus.key("record")], round(60 + bus.lapse)

    def hold(self, learner: str, record: Record | None) -> bool:
        """Takes or renews the lease and sets the record, unless another learner holds it."""
        text = record.model_dump_json().encode() if record else b""
        stored = text and xxhash.xxh3_64_digest(text) + text
        return bool(self._hold(self._lease, [learner, round(1000 * self._bus.lapse), stored]))

    def release(self, learner: str) -> None:
        self._redis.eval(_RELEASE, 2, *self._lease, learner)

    def read(self) -> tuple[bool, Record | None]:
        """Whether a learner holds the lease, and its record."""
        digest, record = self._known
        held, stored = self._read(self._lease, [digest])
        if stored != digest:
            record = Record.model_validate_json(stored[8:]) if stored else None
            self._known = stored[:8], record
        return bool(held), record

    def forget(self, worker: str) -> None:
        self._redis.hdel(self._bus.key("workers"), worker)

    def beat(self, heartbeat: Heartbeat) -> None:
        stamped = heartbeat.model_copy(update={"seen": self._now()})
        key, pipeline = self._bus.key("workers"), self._redis.pipeline()
        pipeline.hset(key, heartbeat.id, stamped.model_dump_json())
        pipeline.expire(key, self._kept).execute()

    def workers(self) -> list[Heartbeat]:
        """The live ones, by id. The others are forgotten."""
        key, oldest = self._bus.key("workers"), self._now() - self._bus.lapse
        known = [Heartbeat.model_validate_json(each) for each in self._redis.hvals(key)]
        if dead := [worker.id for worker in known if worker.seen < oldest]:
            self._redis.hdel(key, *dead)
        return sorted((worker for worker in known if worker.seen >= oldest), key=lambda w: w.id)

    def send_logs(self, attempt: str, role: Role, lines: Sequence[str]) -> None:
        key, pipeline = self._bus.key("attempt", attempt, "logs"), self._redis.pipeline()
        pipeline.rpush(key, *(f"{role} {line}".encode(errors="replace") for line in lines))
        pipeline.ltrim(key, -_MAX_LOG_LINES, -1).expire(key, self._kept).execute()

    def take_logs(self, attempt: str) -> list[tuple[str, str]]:
        """Each line with the role of the worker that sent it."""
        lines = self._redis.lpop(self._bus.key("attempt", attempt, "logs"), _MAX_LOG_LINES) or []
        return [line.decode().partition(" ")[::2] for line in lines]

    def _now(self) -> float:
        seconds, microseconds = self._redis.time()
        return float(seconds + microseconds / 1e6)
