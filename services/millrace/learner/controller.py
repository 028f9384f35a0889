"""One attempt at a job, from its last checkpoint to its exported model."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch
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
    """Construction joins the bus and loads the trainer; `stack` undoes both."""

    def __init__(
        self,
        attempt: Attempt,
        journal: Journal,
        lease: Lease,
        settings: Settings,
        device: torch.device,
        stack: ExitStack,
    ) -> None:
        folder, worker = attempt.folder, lease.worker
        self._attempt, self._journal, self._turn = attempt, journal, worker.turns.take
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
            weights=address(settings.advertise or settings.bind, self._publisher.port),
        )
        self._exchange = Exchange(Streams(worker.bus, name), plan.teachers, worker.id, self._check)
        self._crew = Crew(lease, record, plan.teachers, journal.log)
        stack.enter_context(self._crew.keeping())
        stack.enter_context(repeating(self._exchange.measure, 1.0))
        self._trainer = Trainer(plan.trainer_settings(), device)
        if journal.checkpoint is not None:
            self._trainer.load(journal.checkpoint)
        self._progress = journal.start
        self._saved = journal.start.step
        self._batches = Batches(plan.job, plan.training, self._exchange, journal.start.position)
        self._stage, self._skipped, self._clock = "training", 0, 0.0

    def run(self) -> None:
        self._publisher.publish(self._progress.step, self._trainer.gather())
        while self._crew.lack():
            self._check()
            time.sleep(POLL_SECONDS / 2)
        try:
            self._train()
        except Starved as error:
            if not self._progress.step:
                raise
            self._finish()
            raise Failure(f"{error}\nStep {self._progress.step} is saved in model/.") from None
        self._finish()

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
        with self._turn():
            began = time.monotonic()
            tally = self._trainer.train(lessons, rate)
            self._check()
            delta_bytes = self._publisher.publish(step, self._trainer.gather())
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
            self._journal.save(self._progress, self._trainer.save, self._job.checkpoint.keep)
            self._saved = self._progress.step

    def _finish(self) -> None:
        self._save()
        self._enter("exporting the model")
        with self._attempt.stage("model") as folder:
            self._trainer.export(folder)
            self._plan.renderer.vocabulary.tokenizer.save_pretrained(folder)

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
