"""One attempt at a job, from its last checkpoint to its exported model."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext

from prometheus_client import Counter, Gauge

from millrace.background import repeating
from millrace.bus.board import Record
from millrace.bus.streams import Streams
from millrace.bus.worker import POLL_SECONDS
from millrace.errors import Failure
from millrace.job.folder import Attempt, Superseded
from millrace.learner import summary
from millrace.learner.batches import Batches, Entry, Starved
from millrace.learner.crew import Crew
from millrace.learner.evaluation import evaluate
from millrace.learner.exchange import Exchange
from millrace.learner.journal import Journal, Progress
from millrace.learner.lease import Lease
from millrace.learner.plan import Plan
from millrace.learner.schedule import learning_rate
from millrace.learner.trainer import Trainer
from millrace.learner.trainers import Trainers
from millrace.models.loading import export
from millrace.settings import Settings, address
from millrace.weights.publisher import Publisher

log = logging.getLogger(__name__)

STEPS = Counter("millrace_steps", "Steps trained")
TOKENS = Counter("millrace_trained_tokens", "Prompt and completion tokens trained")
GROUPS = Counter("millrace_groups", "Groups in the ledger", ["fate"])
LATEST = {
    name: Gauge(f"millrace_{name}", f"`{name}` of the latest step")
    for name in (
        "step",
        "reward",
        "loss",
        "grad_norm",
        "entropy",
        "staleness",
        "sampler_gap",
        "teacher_kl",
    )
}
_MAX_SKIPPED_STEPS = 3


class Cancelled(Exception):
    pass


class Controller:
    """What it takes hold of, on the bus and on the devices, is let go by `stack`."""

    def __init__(
        self,
        attempt: Attempt,
        journal: Journal,
        lease: Lease,
        settings: Settings,
        trainers: Trainers,
        stack: ExitStack,
    ) -> None:
        folder, worker = attempt.folder, lease.worker
        self._attempt, self._journal, self._worker = attempt, journal, worker
        self._trainers, self._stack = trainers, stack
        self._plan = plan = Plan(folder)
        self._job = plan.job
        name = f"{folder.path.name}-{attempt.number}-{time.time_ns()}"
        self._publisher = Publisher(name, worker.secret, settings.bind, settings.weights_port)
        stack.enter_context(self._publisher)
        record = Record(
            attempt=name,
            job_id=folder.path.name,
            job=plan.job.model_dump(mode="json"),
            files=folder.manifest().files,
            sizes=plan.needs.sizes.model_dump(),
            weights=address(settings.advertise or settings.bind, self._publisher.port),
        )
        teachers = list(plan.needs.sizes.teachers)
        self._exchange = Exchange(Streams(worker.bus, name), teachers, worker.id, self._check)
        self._crew = Crew(lease, record, plan.needs, trainers.ranks.size, journal.log)
        stack.enter_context(self._crew.keeping())
        stack.enter_context(repeating(self._exchange.measure, 1.0))
        self._progress = journal.start
        self._saved = journal.start.step
        self._batches = Batches(plan.job, plan.training, self._exchange, journal.start.position)
        self._stage, self._skipped, self._clock = "training", 0, 0.0
        self._sleeper: Trainers | None = None

    def run(self) -> None:
        self._load()
        while self._crew.lack():
            self._pause()
        try:
            self._train()
        except Starved as error:
            if not self._progress.step:
                raise
            self._finish()
            raise Failure(f"{error}\nStep {self._progress.step} is saved in model/.") from None
        self._finish()

    def _load(self) -> None:
        """Loads the trainer once it has a budget, and publishes the version to start from."""
        journal, trainers, worker = self._journal, self._trainers, self._worker
        while (budget := self._crew.budget) is None:
            self._pause()
        journal.set_status(stage="loading the model")
        settings = self._plan.trainer_settings(
            trainers.ranks.size, budget.memory, worker.memory, journal.status.pack_tokens
        )
        with worker.turn() if budget.memory else nullcontext():
            self._stack.enter_context(trainers.opened(settings, self._attempt.fault))
            if journal.checkpoint is not None:
                trainers.call(Trainer.load, journal.checkpoint)
            self._publisher.publish(self._progress.step, trainers.call(Trainer.gather))
            if budget.sleeps:
                trainers.sleep()
                self._sleeper = trainers

    def _train(self) -> None:
        job = self._job
        if not self._progress.step:
            self._evaluate()
        self._clock = time.monotonic()
        while True:
            step = self._progress.step + 1
            self._enter("training")
            batch = self._batches.take(step)
            if not any(entry.fate == "trained" for entry in batch):
                break
            self._step(step, batch)
            if job.eval and job.eval.every and step % job.eval.every == 0:
                self._evaluate()
            if step % job.checkpoint.every == 0:
                self._save()
        self._evaluate()
        self._save()
        # Outside the checkpoint, so that a job extended later tries these rows again.
        self._journal.append("groups.jsonl", summary.ledger_lines(job, None, batch))

    def _step(self, step: int, batch: Sequence[Entry]) -> None:
        job, journal = self._job, self._journal
        lessons = [self._plan.lesson(entry) for entry in batch if entry.fate == "trained"]
        rate = learning_rate(job.train, step, self._plan.steps)
        with self._worker.turn(sleeper=self._sleeper):
            began = time.monotonic()
            tally = self._trainers.call(Trainer.train, lessons, rate)
            self._check()
            delta_bytes = self._publisher.publish(step, self._trainers.call(Trainer.gather))
        now = time.monotonic()
        line = {"step": step, "seconds": now - self._clock, "learning_rate": rate}
        line |= summary.step_metrics(job, step, batch, lessons, tally)
        line |= {"train_seconds": now - began, "delta_bytes": delta_bytes}
        self._clock, self._progress = now, Progress(step=step, position=self._batches.position)
        journal.append("groups.jsonl", summary.ledger_lines(job, step, batch))
        journal.append("samples.jsonl", summary.sample_lines(step, batch))
        journal.append("metrics.jsonl", [line])
        journal.set_status(step=step)
        _observe(line, batch)
        self._skipped = self._skipped + 1 if line["grad_norm"] is None else 0
        if self._skipped == _MAX_SKIPPED_STEPS:
            raise Failure(f"the gradient was not finite in {self._skipped} steps in a row")

    def _evaluate(self) -> None:
        if self._job.eval and self._plan.evaluation and not self._progress.evaluated:
            self._enter("evaluating")
            threshold = self._job.eval.success_threshold
            line = evaluate(self._progress.step, self._plan.evaluation, self._exchange, threshold)
            self._journal.append("evals.jsonl", [line])
            self._progress = self._progress.model_copy(update={"evaluated": True})

    def _save(self) -> None:
        if self._saved != self._progress.step:
            self._enter("saving a checkpoint")
            keep, call = self._job.checkpoint.keep, self._trainers.call
            with self._worker.turn(sleeper=self._sleeper) if self._sleeper else nullcontext():
                self._journal.save(self._progress, lambda path: call(Trainer.save, path), keep)
            self._saved = self._progress.step

    def _finish(self) -> None:
        self._save()
        self._enter("exporting the model")
        spec, stage = self._job.spec(), self._attempt.stage
        with stage("model") as folder, stage("adapter") if spec.lora else nullcontext() as adapter:
            export(spec, self._publisher.tensors, folder, adapter)
            self._plan.renderer.vocabulary.tokenizer.save_pretrained(folder)

    def _pause(self) -> None:
        self._check()
        time.sleep(POLL_SECONDS / 2)

    def _enter(self, stage: str) -> None:
        self._stage = stage
        self._check()

    def _check(self) -> None:
        """Raises if the attempt must end; otherwise keeps the status true."""
        if not self._attempt.current:
            raise Superseded
        if self._attempt.folder.cancellation.exists():
            raise Cancelled
        self._crew.check()
        self._journal.set_status(stage=self._crew.lack() or self._stage)


def _observe(line: summary.Line, batch: Sequence[Entry]) -> None:
    log.info("step %d took %.1f s", line["step"], line["seconds"])
    STEPS.inc()
    TOKENS.inc(line["tokens"])
    for entry in batch:
        GROUPS.labels(entry.fate).inc()
    for name, gauge in LATEST.items():
        gauge.set(float("nan") if line.get(name) is None else line[name])
