"""What follows from a job and its data, worked out once an attempt."""

import math
from collections.abc import Sequence

from millrace.data.order import Order
from millrace.data.rows import RowFile
from millrace.job.checks import planned_steps, renderer_for
from millrace.job.folder import JobFolder
from millrace.job.memory import GIB, Needs
from millrace.job.sections import Source
from millrace.learner.batches import Entry
from millrace.learner.contexts import contexts_for
from millrace.learner.lessons import Lesson
from millrace.learner.optimizer import AdamSettings
from millrace.learner.prompting import Prompter
from millrace.learner.summary import scopes_of
from millrace.learner.trainer import TrainerSettings


class Plan:
    def __init__(self, folder: JobFolder) -> None:
        self.job = job = folder.job()
        self._files = folder.files()
        self.renderer = renderer_for(job)
        sampling, order = (
            job.sampling,
            self._order(job.data, job.seed if job.train.shuffle else None),
        )
        self.training = Prompter(
            order, self.renderer, sampling.group_size, sampling.max_tokens, sampling.temperature
        )
        self.evaluation = job.eval and Prompter(
            self._order(job.eval.data, None),
            self.renderer,
            job.eval.samples,
            job.eval.max_tokens or sampling.max_tokens,
            job.eval.temperature,
        )
        self.steps = planned_steps(job, len(order))
        self._agents = sorted(order.agents)
        self.needs = Needs(job, folder.manifest().sizes)

    def trainer_settings(
        self, ranks: int, budget: int | None, memory: int, pack_tokens: int | None
    ) -> TrainerSettings:
        """Within `budget` of each device's `memory`; `pack_tokens` overrides the job's."""
        job, train = self.job, self.job.train
        spare = (
            2 * GIB if budget is None else budget - self.needs.learner_without_activations(ranks)
        )
        limits = {"auto": 0.8 * spare, "always": 0.0, "never": math.inf}
        return TrainerSettings(
            model=job.spec(),
            algorithms=list(dict.fromkeys(map(job.algorithm_for, self._agents))),
            temperature=job.sampling.temperature,
            minibatches=train.minibatches,
            pack_tokens=pack_tokens or train.pack_tokens,
            adam=AdamSettings(train.betas, train.adam_eps, train.weight_decay, train.max_grad_norm),
            files=self._files,
            freeze_router=job.model.freeze_router,
            activation_bytes=limits[train.activation_checkpointing],
            compile=train.compile,
            memory_share=budget and min(1.0, budget / memory),
        )

    def lesson(self, entry: Entry) -> Lesson:
        row, contexts = entry.draw.row, None
        algorithm = self.job.algorithm_for(row.agent)
        if algorithm.teaches_itself:
            contexts = contexts_for(row, entry.group, algorithm, self.renderer)
        return Lesson(entry.group, algorithm, scopes_of(self.job, row.agent), contexts)

    def _order(self, sources: Sequence[Source], seed: int | None) -> Order:
        return Order([RowFile(s.path, self._files[s.path], s.agent) for s in sources], seed)
