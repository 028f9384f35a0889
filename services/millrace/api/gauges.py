"""What only the api can tell Prometheus, since it holds when the other services are gone."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from redis import RedisError

from millrace.api.routes import Backend
from millrace.bus.board import Board
from millrace.job.folder import STATES
from millrace.monitor import gauges
from millrace.vocabulary import Role


class Gauges(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs, disk = self._backend.overview.jobs(), shutil.disk_usage(self._backend.storage.path)
        roles = None
        with suppress(RedisError):
            roles = Counter(worker.role for worker in Board(self._backend.bus).workers())
        states = Counter(job.state for job in jobs)
        yield from gauges(
            "jobs", "Jobs in the storage folder", {s: states[s] for s in STATES}, "state"
        )
        if roles is not None:
            yield from gauges(
                "workers", "Live workers", {r: roles[r] for r in get_args(Role)}, "role"
            )
        for name, text, value in (
            ("job_stalled", "1 while the first job makes no progress", any(j.stall for j in jobs)),
            ("redis_up", "1 while the api can use Redis", roles is not None),
            ("storage_free_bytes", "Free on the storage folder's disk", disk.free),
            ("storage_size_bytes", "The size of the storage folder's disk", disk.total),
        ):
            yield from gauges(name, text, {"": value})
