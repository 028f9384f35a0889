"""What follows from a job and its data, worked out once an attempt."""

import math

from millrace.errors import Refusal
from millrace.job.checks import renderer_for
from millrace.job.folder import Attempt
from millrace.job.inputs import Inputs
from millrace.job.memory import GIB, Needs
from millrace.job.tables import Tables
from millrace.learner.batches import Entry
from millrace.learner.contexts import contexts_for
from millrace.learner.lessons import Lesson
from millrace.learner.optimizer import AdamSettings
from millrace.learner.prompting import Prompter
from millrace.learner.summary import scopes_of
from millrace.learner.trainer import TrainerSettings


class Plan:
    def __init__(self, attempt: Attempt) -> None:
        folder, self._scratch = attempt.folder, attempt.scratch
        self.job = job = folder.job()
        manifest, sampling = folder.manifest(), job.sampling
        for digest in {*manifest.files.values(), *manifest.tables.values()}:
            if not folder.input(digest).is_file():
                raise Refusal(f"the job folder lacks inputs/{digest}; resume with the job file")
        self._inputs = inputs = Inputs(manifest.files, folder.input, attempt.scratch)
        self.model, self.renderer = inputs.model(job.spec()), renderer_for(job, inputs)
        tables = Tables(job, inputs, manifest.tables, folder.input)
        self.training = Prompter(
            tables.training,
            self.renderer,
            sampling.group_size,
            sampling.max_tokens,
            sampling.temperature,
        )
        self.evaluations: dict[str, Prompter] = {}
        for name, each in job.eval_sets.items():
            self.evaluations[name] = Prompter(
                tables.evaluations[name],
                self.renderer,
                each.samples,
                each.max_tokens or sampling.max_tokens,
                each.temperature,
                first=sum(len(earlier.order) for earlier in self.evaluations.values()),
            )
        self.steps, self.needs = manifest.sizes.steps, Needs(job, manifest.sizes)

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
            model=self.model,
            algorithms=list(dict.fromkeys(map(job.algorithm_for, self.needs.sizes.agents))),
            temperature=job.sampling.temperature,
            minibatches=train.minibatches,
            pack_tokens=pack_tokens or train.pack_tokens,
            adam=AdamSettings(train.betas, train.adam_eps, train.weight_decay, train.max_grad_norm),
            files=self._inputs.code(job, self._scratch / "code"),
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
