"""One attempt at a job, from its last checkpoint to its exported model."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from millrace import logs
from millrace.background import repeating
from millrace.bus.board import Record
from millrace.bus.presence import POLL_SECONDS
from millrace.bus.streams import Streams
from millrace.errors import Failure, Refusal
from millrace.job.folder import Attempt, Progress, State, Superseded
from millrace.learner import summary
from millrace.learner.batches import Batches, Entry, Starved
from millrace.learner.checkpoints import Checkpoints
from millrace.learner.crew import Crew
from millrace.learner.evaluation import evaluate
from millrace.learner.exchange import Exchange
from millrace.learner.gauges import Gauges
from millrace.learner.journal import Journal
from millrace.learner.lease import Lease
from millrace.learner.plan import Plan
from millrace.learner.schedule import learning_rate
from millrace.learner.trainer import Trainer
from millrace.learner.trainers import Trainers
from millrace.learner.watch import PERIOD_SECONDS, Watch
from millrace.models.export import starting_version
from millrace.settings import Settings
from millrace.weights.publisher import Publisher

log = logging.getLogger(__name__)

_MAX_SKIPPED_STEPS = 3


class Interrupted(Exception):
    """The attempt ends between two steps, and leaves the job in this state."""

    def __init__(self, state: State) -> None:
        self.state = state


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
        folder, worker, enter = attempt.folder, lease.worker, stack.enter_context
        self._attempt, self._journal, self._lease = attempt, journal, lease
        self._trainers, self._stack = trainers, stack
        self._plan = plan = Plan(attempt)
        self._job = job = plan.job
        self._checkpoints = Checkpoints(attempt, journal, plan, trainers.ranks.size)
        self._checkpoints.require_space()
        name = f"{folder.path.name}-{attempt.number}-{time.time_ns()}"
        self._publisher = enter(Publisher(name, settings, settings.weights_port))
        record = Record(
            attempt=name,
            job_id=folder.path.name,
            job=job.model_dump(mode="json"),
            files=folder.manifest().files,
            sizes=plan.needs.sizes.model_dump(),
            weights=self._publisher.address,
            weights_tls=bool(settings.tls_cert_file),
        )
        teachers = list(plan.needs.sizes.teachers)
        self._exchange = Exchange(Streams(worker.bus, name), teachers, worker.id, self._check)
        self._crew = Crew(lease, record, plan.needs, trainers.ids, journal.log)
        self._gauges = enter(Gauges(plan.needs.sizes.agents, list(job.teachers)).shown())
        self._watch = Watch(
            journal, self._crew, self._exchange, settings.stall_seconds, job.train.max_staleness > 0
        )
        enter(self._crew.keeping())
        enter(repeating(self._exchange.measure, PERIOD_SECONDS))
        enter(repeating(self._watch.look, PERIOD_SECONDS))
        stack.callback(self._checkpoints.close)
        self._progress = journal.start
        self._batches = Batches(job, plan.training, self._exchange, journal.start.position)
        self._skipped, self._clock = 0, 0.0
        self._sleeper: Trainers | None = None

    def run(self) -> None:
        try:
            self._load()
            while self._crew.lack():
                self._pause()
            self._train() if self._job.trains else self._evaluate()
        except (Interrupted, Refusal) as error:
            if not (isinstance(error, Interrupted) and error.state == "cancelled"):
                self._save(wait=True)
            raise
        except Starved as error:
            if not self._progress.step:
                raise
            self._export()
            raise Failure(f"{error}\nStep {self._progress.step} is saved in model/.") from None
        if self._job.trains:
            self._export()

    def _load(self) -> None:
        """Loads the trainer once it has a budget, and publishes the version to start from."""
        journal, trainers, worker = self._journal, self._trainers, self._lease.worker
        while (budget := self._crew.budget) is None:
            self._pause()
        self._enter("loading the model")
        if self._job.trains:
            settings = self._plan.trainer_settings(
                trainers.ranks.size, budget.memory, worker.memory, journal.status.pack_tokens
            )
            with self._computing() if budget.memory else nullcontext():
                self._stack.enter_context(trainers.opened(settings, self._attempt.fault))
                if journal.checkpoint is not None:
                    trainers.call(Trainer.load, journal.checkpoint)
                self._publish(self._progress.step)
                if budget.sleeps:
                    trainers.sleep()
                    self._sleeper = trainers
        else:
            self._publisher.publish(0, starting_version(self._plan.model))
        self._watch.enter("starting")

    def _train(self) -> None:
        every = self._job.eval and self._job.eval.every
        while True:
            done = self._progress.step
            if done == 0 or (every and done % every == 0):
                self._evaluate()
            if done == self._journal.start.step:
                self._clock = time.monotonic()
            elif done != self._plan.steps and self._checkpoints.due(done):
                self._save(wait=False)
            self._enter("training")
            batch = self._batches.take(done + 1)
            if not any(entry.fate == "trained" for entry in batch):
                break
            self._step(done + 1, batch)
        self._evaluate()
        self._save(wait=True)
        # Outside the checkpoint, so that a job extended later tries these rows again.
        self._journal.append("groups.jsonl", summary.ledger_lines(self._job, None, batch))

    def _step(self, step: int, batch: Sequence[Entry]) -> None:
        job, journal = self._job, self._journal
        logs.context["step"] = step
        lessons = [self._plan.lesson(entry) for entry in batch if entry.fate == "trained"]
        rate = learning_rate(job.train, step, self._plan.steps)
        with self._computing():
            began = time.monotonic()
            self._trainers.call(Trainer.seed, job.seed, step)
            tally = self._trainers.call(Trainer.train, lessons, rate)
            delta_bytes = self._publish(step)
        now = time.monotonic()
        line = {"step": step, "seconds": now - self._clock, "learning_rate": rate}
        line |= summary.step_metrics(job, step, batch, lessons, tally)
        line |= {"train_seconds": now - began, "delta_bytes": delta_bytes}
        self._clock, self._progress = now, Progress(step=step, position=self._batches.position)
        journal.append("groups.jsonl", summary.ledger_lines(job, step, batch))
        journal.append("samples.jsonl", summary.sample_lines(job, step, batch))
        journal.append("metrics.jsonl", [line])
        journal.set_status(step=step)
        log.info("step %d took %.1f s", step, line["seconds"])
        self._gauges.step(line, batch)
        self._watch.step(job, line)
        self._skipped = self._skipped + 1 if line["grad_norm"] is None else 0
        if self._skipped == _MAX_SKIPPED_STEPS:
            raise Failure(f"the gradient was not finite in {self._skipped} steps in a row")

    def _publish(self, step: int) -> int:
        version = self._trainers.call(Trainer.gather)
        self._lease.renew()  # it may have lapsed while this process stood still
        self._require_current()
        return self._publisher.publish(step, version)

    def _evaluate(self) -> None:
        """Records all sets or none, so that a checkpoint never holds half an evaluation."""
        job, lines, samples = self._job, [], []
        if self._progress.evaluated or not job.eval:
            return
        self._enter("evaluating")
        for name, prompter in self._plan.evaluations.items():
            threshold, keep_all = job.eval_sets[name].success_threshold, job.keep_samples == "all"
            line, shown = evaluate(
                self._progress.step, prompter, self._exchange, threshold, keep_all
            )
            lines.append({"step": line["step"], "set": name} | line)
            samples += [sample | {"set": name} for sample in shown]
        self._journal.append("samples.jsonl", samples)
        self._journal.append("evals.jsonl", lines)
        self._journal.evaluations += lines
        self._gauges.evaluation(lines)
        self._progress = self._progress.model_copy(update={"evaluated": True})

    def _save(self, wait: bool) -> None:
        checkpoints, call = self._checkpoints, self._trainers.call
        self._exchange.waiting = False
        self._watch.enter("saving a checkpoint")
        if not checkpoints.has(self._progress.step):
            checkpoints.check(wait=True)
            # A trainer that sleeps has its tensors on the host, so this needs no turn.
            version = self._publisher.tensors
            checkpoints.begin(self._progress, version, lambda at: call(Trainer.save, at))
        checkpoints.check(wait)

    def _export(self) -> None:
        self._save(wait=True)
        self._watch.enter("exporting the model")
        self._checkpoints.export(self._publisher.tensors)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self._lease.worker.turn(sleeper=self._sleeper):
            self._watch.computing = True
            yield
            self._watch.computing = False

    def _pause(self) -> None:
        self._check()
        time.sleep(POLL_SECONDS / 2)

    def _enter(self, stage: str) -> None:
        self._check()
        self._watch.enter(stage)

    def _require_current(self) -> None:
        if not (self._attempt.current and self._lease.held):
            raise Superseded

    def _check(self) -> None:
        """Raises if the attempt must end. Only where the trainer is at `self._progress`."""
        self._require_current()
        if self._attempt.folder.cancellation.exists():
            raise Interrupted("cancelled")
        if self._attempt.folder.pause.exists():
            raise Interrupted("paused")
        if self._crew.leaving:
            raise Interrupted("queued")
        self._checkpoints.check()
        self._crew.check()
