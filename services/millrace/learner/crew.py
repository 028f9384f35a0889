"""The learner's view of the workers during one attempt, kept current from a thread."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import Gauge

from millrace.background import repeating
from millrace.bus.board import Budget, Heartbeat, Record
from millrace.bus.worker import POLL_SECONDS
from millrace.errors import Refusal
from millrace.job.folder import Superseded
from millrace.job.memory import GIB, Needs
from millrace.learner import budgets
from millrace.learner.lease import Lease
from millrace.learner.placement import place

log = logging.getLogger(__name__)

WORKERS = Gauge("millrace_workers", "Live workers", ["role"])


class Crew:
    def __init__(
        self,
        lease: Lease,
        record: Record,
        needs: Needs,
        ranks: int,
        log: Callable[[str, str], None],
    ) -> None:
        self._lease, self._record, self._needs, self._log = lease, record, needs, log
        self._ranks, self._teachers = (
            ranks,
            {n: needs.job.teachers[n] for n in needs.sizes.teachers},
        )
        self._workers: list[Heartbeat] = []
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
        """Raises if the lease is lost, or the job cannot run on the workers that there are."""
        if not self._lease.held:
            raise Superseded
        if self._misfit:
            raise self._misfit
        for worker in self._workers:
            if worker.attempt == self._record.attempt and worker.state == "refused" and self.lack():
                raise Refusal(worker.error)

    def lack(self) -> str | None:
        """What the job is waiting for, if it cannot make progress with these workers."""
        workers, record = self._workers, self._record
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
        workers = board.workers()
        for role in ("rollout", "teacher"):
            WORKERS.labels(role).set(sum(worker.role == role for worker in workers))
        record.placement = self._place([worker for worker in workers if worker.role == "teacher"])
        record.budgets = self._divide(workers)
        rollouts = [w for w in workers if w.role == "rollout" and w.id in record.budgets]
        record.rollout_replicas = max(1, len(rollouts))
        self._lease.renew(record)
        for source, line in board.take_logs(record.attempt):
            self._log(source, line)
        self._workers = workers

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
            need = needs.learner(self._ranks) * self._ranks // len(devices)
        elif worker.role == "rollout":
            need, devices = needs.rollout(), devices[: needs.job.rollout.tensor_parallel]
        elif names := [name for name, ids in self._record.placement.items() if worker.id in ids]:
            need = sum(map(needs.teacher, names))
            devices = devices[: max(self._teachers[name].tensor_parallel for name in names)]
        else:
            return None
        return budgets.Tenant(worker.id, worker.role, devices, need)
