"""A fair, expiring lock on a device, so that services which share it compute in turn."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prometheus_client import Counter

from millrace.background import repeating
from millrace.bus.connection import Bus

SECONDS = Counter("millrace_device_seconds", "Time spent on the device, or awaiting it", ["state"])

# The queue is in order of arrival. A member stays in it only while its `alive` key does.
_QUEUE = """
local queue, me, lapse = KEYS[1], ARGV[1], ARGV[2]
if ARGV[3] == 'leave' then
  redis.call('LREM', queue, 0, me)
  redis.call('DEL', queue .. ':alive:' .. me, queue .. ':wake:' .. me)
else
  redis.call('SET', queue .. ':alive:' .. me, 1, 'PX', lapse)
  if not redis.call('LPOS', queue, me) then redis.call('RPUSH', queue, me) end
  redis.call('PEXPIRE', queue, lapse)
end
local first = redis.call('LINDEX', queue, 0)
while first and redis.call('EXISTS', queue .. ':alive:' .. first) == 0 do
  redis.call('LPOP', queue)
  first = redis.call('LINDEX', queue, 0)
end
if first and ARGV[3] == 'leave' then
  redis.call('RPUSH', queue .. ':wake:' .. first, 1)
  redis.call('PEXPIRE', queue .. ':wake:' .. first, lapse)
end
return first == me
"""


class Turns:
    """The threads of one process share its turn."""

    def __init__(self, bus: Bus, device: str, worker: str) -> None:
        self._redis, self._key, self._worker = bus.redis, bus.key("turns", device), worker
        self._script, self._lapse = bus.redis.register_script(_QUEUE), bus.lapse
        self._guard, self._users, self._held = threading.Lock(), 0, ExitStack()

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._guard:
            if not self._users:
                self._held.enter_context(self._hold())
            self._users += 1
        try:
            yield
        finally:
            with self._guard:
                self._users -= 1
                if not self._users:
                    self._held.close()

    @contextmanager
    def _hold(self) -> Iterator[None]:
        asked = time.monotonic()
        while not self._queue("join"):
            self._redis.blpop(f"{self._key}:wake:{self._worker}", min(1.0, self._lapse / 10))
        SECONDS.labels("waiting").inc((began := time.monotonic()) - asked)
        try:
            with repeating(lambda: self._queue("join"), self._lapse / 5):
                yield
        finally:
            self._queue("leave")
            SECONDS.labels("computing").inc(time.monotonic() - began)

    def _queue(self, action: str) -> bool:
        return bool(self._script([self._key], [self._worker, round(self._lapse * 1000), action]))
