"""The learner's view of the workers during one attempt, kept current from a thread."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from millrace.background import repeating
from millrace.bus.board import Budget, Heartbeat, Record
from millrace.bus.presence import POLL_SECONDS
from millrace.errors import Refusal
from millrace.job.memory import GIB, Needs
from millrace.learner import budgets
from millrace.learner.lease import Lease
from millrace.learner.placement import place
from millrace.learner.relays import assign_sources

log = logging.getLogger(__name__)

_MAX_DEATHS = 5
_GRACE_ROUNDS = 8  # a wiped Redis lacks each heartbeat until the next one comes


class Crew:
    """`ranks` has the id of each of the learner's ranks."""

    def __init__(
        self,
        lease: Lease,
        record: Record,
        needs: Needs,
        ranks: Sequence[str],
        log: Callable[[str, str], None],
    ) -> None:
        self._lease, self._record, self._needs, self._log = lease, record, needs, log
        self._ranks = ranks
        self._teachers = {name: needs.job.teachers[name] for name in needs.sizes.teachers}
        self.workers: list[Heartbeat] = []
        self._missed, self._deaths = Counter[str](), Counter[str]()
        self._misfit: Refusal | None = None
        self._settled = False

    @property
    def budget(self) -> Budget | None:
        """The learner's own, once it has one."""
        return self._record.budgets.get(self._lease.worker.id)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Meanwhile places the teachers, publishes the record and collects the workers' logs."""
        self._keep()
        try:
            with repeating(self._keep, 2 * POLL_SECONDS):
                yield
        finally:
            time.sleep(2 * POLL_SECONDS)  # for the workers' last lines
            self._keep()
            self._lease.take()

    def check(self) -> None:
        """Refuses a job that cannot run on the workers that there are."""
        if self._misfit:
            raise self._misfit
        for role, deaths in list(self._deaths.items()):
            if deaths >= _MAX_DEATHS and self.lack():
                raise Refusal(
                    f"{deaths} {role} workers in a row died while loading; they may have run out "
                    "of memory"
                )
        for worker in self.workers:
            if worker.attempt == self._record.attempt and worker.state == "refused" and self.lack():
                raise Refusal(worker.error)

    @property
    def leaving(self) -> bool:
        return self._lease.leaving(self._ranks, self.workers)

    @property
    def silent_ranks(self) -> list[int]:
        live = {worker.id for worker in self.workers}
        return [index for index, name in enumerate(self._ranks) if index and name not in live]

    @property
    def shared(self) -> bool:
        """Whether the learner takes turns on a device with a worker."""
        own = {device.id for device in self._lease.worker.devices}
        return any(w.role != "learner" and w.devices[0].id in own for w in self.workers)

    def lack(self) -> str | None:
        """What the job is waiting for, if it cannot make progress with these workers."""
        workers, record = self.workers, self._record
        if absent := self._absent(workers):
            return absent
        ready = [w for w in workers if w.attempt == record.attempt and w.state == "ready"]
        for name in self._teachers:
            if not any(w.id in record.placement[name] and name in w.models for w in ready):
                return f"loading teacher {name}"
        return None if any(w.role == "rollout" for w in ready) else "loading the model for rollout"

    def _absent(self, workers: list[Heartbeat]) -> str | None:
        for name, teacher in self._teachers.items():
            if not self._record.placement.get(name):
                pool = f" in pool {teacher.pool}" if teacher.pool else ""
                size = f" with {teacher.tensor_parallel} GPUs" * (teacher.tensor_parallel > 1)
                return f"waiting for a teacher worker{pool}{size} to host {name}"
        return None if any(w.role == "rollout" for w in workers) else "waiting for a rollout worker"

    def _keep(self) -> None:
        board, record = self._lease.worker.board, self._record
        workers = self._count(board.workers())
        staying = [worker for worker in workers if worker.state != "draining"]
        record.placement = self._place([worker for worker in staying if worker.role == "teacher"])
        record.budgets = self._divide(workers)
        rollouts = [w for w in staying if w.role == "rollout" and w.id in record.budgets]
        record.rollout_replicas = max(1, len(rollouts))
        joined = (worker for worker in staying if worker.attempt == record.attempt)
        relays = {worker.id: worker.relay for worker in joined if worker.relay is not None}
        record.sources = assign_sources(relays, record.sources)
        self._lease.renew(record)
        for source, line in board.take_logs(record.attempt):
            self._log(source, line)
        self.workers = workers

    def _count(self, live: list[Heartbeat]) -> list[Heartbeat]:
        """Adds those that have only just gone missing, and notes those that died loading."""
        ids = {worker.id for worker in live}
        missing = [w for w in self.workers if w.id not in ids and w.state != "draining"]
        self._missed = Counter({worker.id: self._missed[worker.id] + 1 for worker in missing})
        lost = [worker for worker in missing if self._missed[worker.id] > _GRACE_ROUNDS]
        for worker in (w for w in (*lost, *live) if w.attempt == self._record.attempt):
            if worker.state == "ready":
                self._deaths[worker.role] = 0
            elif worker.state == "loading" and worker in lost:
                self._deaths[worker.role] += 1
        return sorted([*live, *(w for w in missing if w not in lost)], key=lambda w: w.id)

    def _place(self, workers: list[Heartbeat]) -> dict[str, list[str]]:
        placement: dict[str, list[str]] = {}
        for pool in {teacher.pool for teacher in self._teachers.values()}:
            names = [name for name, teacher in self._teachers.items() if teacher.pool == pool]
            size = max(self._teachers[name].tensor_parallel for name in names)
            able = [w.id for w in workers if w.pool == pool and w.can_split(size)]
            placement |= place(names, able, self._record.placement)
        return placement

    def _divide(self, workers: list[Heartbeat]) -> dict[str, Budget]:
        """Memory is divided once all services are there, so that the first does not take it all."""
        own = self._lease.worker.heartbeat
        tenants = [
            t for w in (own, *(w for w in workers if w.role != "learner")) if (t := self._tenant(w))
        ]
        free = {t.id: Budget() for t in tenants if not any(d.budgeted for d in t.devices)}
        tenants = [tenant for tenant in tenants if tenant.id not in free]
        if self._settled:
            return free | budgets.extend(self._record.budgets, tenants)
        # Workers that have not joined yet may still hold the last job's models.
        joined = all(w.attempt == self._record.attempt for w in workers if w.role != "learner")
        if self._absent(workers) or not joined:
            return free
        try:
            granted = budgets.divide(tenants)
        except Refusal as misfit:
            self._misfit = misfit
            return {}
        self._settled = True
        for worker, budget in granted.items():
            how = "by turns" if budget.sleeps else "all the time"
            log.info(
                "%s may use %.1f GiB of each device, %s", worker, (budget.memory or 0) / GIB, how
            )
        return free | granted

    def _tenant(self, worker: Heartbeat) -> budgets.Tenant | None:
        needs, devices = self._needs, worker.devices
        if worker.role == "learner":
            need = needs.learner(len(self._ranks)) * len(self._ranks) // len(devices)
        elif worker.role == "rollout":
            need, devices = needs.rollout(), devices[: needs.job.rollout.tensor_parallel]
        elif names := [name for name, ids in self._record.placement.items() if worker.id in ids]:
            need = sum(map(needs.teacher, names))
            devices = devices[: max(self._teachers[name].tensor_parallel for name in names)]
        else:
            return None
        return budgets.Tenant(worker.id, worker.role, devices, need)
