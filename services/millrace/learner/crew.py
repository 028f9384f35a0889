"""The learner's view of the workers during one attempt, kept current from a thread."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import Gauge

from millrace.background import repeating
from millrace.bus.board import Heartbeat, Record
from millrace.bus.worker import POLL_SECONDS
from millrace.errors import Refusal
from millrace.job.folder import Superseded
from millrace.learner.lease import Lease
from millrace.learner.placement import place

WORKERS = Gauge("millrace_workers", "Live workers", ["role"])


class Crew:
    def __init__(
        self,
        lease: Lease,
        record: Record,
        instances: Sequence[str],
        log: Callable[[str, str], None],
    ) -> None:
        self._lease, self._record, self._instances, self._log = lease, record, instances, log
        self._workers: list[Heartbeat] = []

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

    def _keep(self) -> None:
        board, record = self._lease.worker.board, self._record
        workers = board.workers()
        rollout, teachers = ([w.id for w in workers if w.role == r] for r in ("rollout", "teacher"))
        WORKERS.labels("rollout").set(len(rollout))
        WORKERS.labels("teacher").set(len(teachers))
        record.placement = place(self._instances, teachers, record.placement)
        record.rollout_replicas = max(1, len(rollout))
        self._lease.renew(record)
        for role, line in board.take_logs(record.attempt):
            self._log(role, line)
        self._workers = workers

    def check(self) -> None:
        """Raises if the lease is lost or a worker refuses a job that cannot do without it."""
        if not self._lease.held:
            raise Superseded
        for worker in self._workers:
            if worker.attempt == self._record.attempt and worker.state == "refused" and self.lack():
                raise Refusal(worker.error)

    def lack(self) -> str | None:
        """What the job is waiting for, if it cannot make progress with these workers."""
        workers, record = self._workers, self._record
        ready = [w for w in workers if w.attempt == record.attempt and w.state == "ready"]
        for name in self._instances:
            if not record.placement.get(name):
                return f"waiting for a teacher worker to host {name}"
            if not any(w.id in record.placement[name] and name in w.models for w in ready):
                return f"loading teacher {name}"
        if not any(worker.role == "rollout" for worker in workers):
            return "waiting for a rollout worker"
        return None if any(w.role == "rollout" for w in ready) else "loading the model for rollout"
