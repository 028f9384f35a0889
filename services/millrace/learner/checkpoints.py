"""Checkpoints, which are written while training goes on, and the exported model."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from millrace.errors import Failure, Refusal
from millrace.job.folder import Attempt, Progress, Superseded
from millrace.job.memory import GIB
from millrace.learner import shards
from millrace.learner.journal import Journal
from millrace.learner.plan import Plan
from millrace.models.export import Exporter, merge_adapter

log = logging.getLogger(__name__)

Version = Mapping[str, Tensor]
Save = Callable[[Path], Future[None]]


class Checkpoints:
    """One is written at a time. Older ones go only once the new one is whole."""

    def __init__(self, attempt: Attempt, journal: Journal, plan: Plan, ranks: int) -> None:
        self._attempt, self._journal, self._plan, self._ranks = attempt, journal, plan, ranks
        self._step, self._time = journal.start.step, time.monotonic()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def require_space(self) -> None:
        plan, folder, size = self._plan, self._attempt.folder, self._plan.needs.checkpoint()
        settings, left = plan.job.checkpoint, max(0, plan.steps - self._step)
        # The newest is written before the oldest goes.
        most = settings.keep + 1 + bool(plan.job.eval and plan.job.eval.keep_best)
        need = min(left, max(1, most - len(folder.checkpoints()))) * size + plan.needs.export()
        if (free := shutil.disk_usage(folder.path).free) < need and plan.job.trains:
            raise Refusal(
                f"the job needs {need / GIB:.2f} GiB of disk for its model and checkpoints of "
                f"{size / GIB:.2f} GiB, and {free / GIB:.2f} GiB is free. Free some, lower "
                "checkpoint.keep, or set model.lora."
            )

    def due(self, step: int) -> bool:
        settings = self._plan.job.checkpoint
        late = settings.minutes and time.monotonic() - self._time > 60 * settings.minutes
        busy = self._pending and not self._pending.done()
        return step % settings.every == 0 or step == self._best(step) or bool(late and not busy)

    def has(self, step: int) -> bool:
        return step == self._step

    def begin(self, progress: Progress, version: Version, save: Save) -> None:
        """`save` has each rank start on its tensors. The last checkpoint must have been awaited."""
        exporter, progress = self._exporter, self._journal.stamped(progress)
        with ExitStack() as stack:
            folder = stack.enter_context(self._attempt.stage(_name(progress.step)))
            folder.mkdir()
            saving, staging = save(folder), stack.pop_all()

        def complete() -> None:
            try:
                with staging:
                    saving.result()
                    self._write(exporter, version, folder / self._kind)
                    (folder / "progress.json").write_text(progress.model_dump_json())
                    self._journal.sync()
                    while not shards.written(folder, self._ranks):
                        time.sleep(0.05)
            except (OSError, SafetensorError) as error:
                raise self._failure(f"the checkpoint of step {progress.step}", error) from None
            log.info("the checkpoint of step %d is whole", progress.step)
            self._prune()

        self._step, self._time = progress.step, time.monotonic()
        self._pending = self._thread.submit(complete)

    def check(self, wait: bool = False) -> None:
        """Raises what kept the last one from being written."""
        if self._pending and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def export(self, version: Version) -> None:
        spec, stage = self._plan.model, self._attempt.stage
        try:
            with stage(self._kind) as folder:
                self._write(self._exporter, version, folder)
            if spec.lora:
                with stage("model") as folder:
                    merge_adapter(spec, self._attempt.folder.path / "adapter", folder)
        except (OSError, SafetensorError) as error:
            raise self._failure("the model", error) from None
        self._prune()

    def close(self) -> None:
        self._thread.shutdown()

    @cached_property
    def _exporter(self) -> Exporter:
        return Exporter(self._plan.model)

    @property
    def _kind(self) -> str:
        return "adapter" if self._plan.model.lora else "model"

    def _write(self, exporter: Exporter, version: Version, folder: Path) -> None:
        exporter.write(version, folder)
        self._plan.renderer.vocabulary.tokenizer.save_pretrained(folder)

    def _best(self, *coming: int) -> int | None:
        """The step with the highest reward on the first set, among those with a checkpoint."""
        job = self._plan.job
        if not (job.eval and job.eval.keep_best):
            return None
        steps = {*self._attempt.folder.checkpoints(), self._step, *coming}
        first = next(iter(job.eval_sets))
        rewards = {
            line["step"]: line["reward"]
            for line in self._journal.evaluations
            if line["set"] == first and line["step"] in steps - {0} and line["reward"] is not None
        }
        return max(rewards, key=rewards.__getitem__, default=None)

    def _prune(self) -> None:
        self._journal.set_status(best=(best := self._best()))
        for step in list(self._attempt.folder.checkpoints())[: -self._plan.job.checkpoint.keep]:
            if step != best:
                self._attempt.delete(_name(step))

    def _failure(self, what: str, error: Exception) -> Exception:
        if not self._attempt.current:
            return Superseded()
        step = max(self._attempt.folder.checkpoints(), default=0)
        return Failure(
            f"{what} cannot be written: {error}. Once there is room on the disk, resume the job: "
            f"it goes on from step {step}."
        )


def _name(step: int) -> str:
    return f"checkpoints/step-{step:06d}"
