"""Everything that can be known about a job without loading weights or running its code."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from millrace.data.order import Order
from millrace.data.prompts import Renderer
from millrace.data.rows import Row
from millrace.data.tokenizer import Vocabulary, load_vocabulary, pin_revision
from millrace.errors import Refusal
from millrace.job.inputs import Inputs
from millrace.job.memory import Sizes
from millrace.job.schema import Job
from millrace.job.tables import Tables, tabulate

MAX_AGENTS = 1000


@dataclass(frozen=True)
class Findings:
    rows: int
    draws: int  # of rows, over the job's epochs
    eval_rows: int
    agents: dict[str, int]
    sizes: Sizes
    tables: dict[str, str]
    model: str  # tells this student from any other, wherever it is kept
    examples: list[Row]  # the first few, and the first of each further agent
    prompts: list[str]  # the first few, rendered
    notes: list[str]
    renderer: Renderer


def check_job(job: Job, inputs: Inputs, known: Mapping[str, str]) -> Findings:
    """Refuses a job that cannot run, and pins its hub models to a commit, in place.

    Tables that are not `known` are written to the inputs' scratch folder, under their digests.
    """
    if missing := [name for name in job.files if name not in inputs.digests]:
        raise Refusal(f"the job names files that were not sent with it: {', '.join(missing)}")
    _pin_models(job, inputs)
    renderer, digests = renderer_for(job, inputs), tabulate(job, inputs, known, inputs.scratch)
    tables = Tables(
        job,
        inputs,
        digests,
        lambda digest: (
            inputs.locate(digest) if digest in known.values() else inputs.scratch / digest
        ),
    )
    scan = _Scan(job, tables.training, renderer, job.trains)
    held_out = {
        name: _Scan(job, each, renderer, False) for name, each in tables.evaluations.items()
    }
    for name in job.agents.keys() - {a for each in (scan, *held_out.values()) for a in each.counts}:
        raise Refusal(f"agents.{name}: has no effect, since no row has that agent")
    student = renderer.vocabulary
    if job.model.freeze_router and student.shape.experts == 1:
        raise Refusal("model.freeze_router: has no effect, since the model has no experts")
    teachers = {alias: load_vocabulary(inputs.model(job.spec(alias))) for alias in job.teachers}
    lengths = _teacher_lengths(job, student, teachers, scan.longest if job.trains else {})
    ends = [
        job.sequence_limit(a, size, job.sampling.max_tokens) for a, size in scan.longest.items()
    ]
    for name, each in job.eval_sets.items():
        limit = each.max_tokens or job.sampling.max_tokens
        ends += [job.sequence_limit(a, size, limit) for a, size in held_out[name].longest.items()]
    _check_turns(job, renderer)
    sizes = Sizes(
        steps=planned_steps(job, draws := tables.training.draws(job.train.epochs or 1)),
        agents=sorted(scan.counts),
        longest_prompt=max(scan.longest.values()),
        longest_sample=min(student.context, max(ends)),
        context=student.context,
        student=student.shape,
        teachers={name: teachers[name].shape for name in job.teachers if name in lengths},
        teacher_lengths=lengths,
    )
    return Findings(
        rows=scan.counts.total(),
        draws=draws,
        eval_rows=sum(each.counts.total() for each in held_out.values()),
        agents=dict(scan.counts),
        sizes=sizes,
        tables=digests,
        model=_identity(inputs.model(job.spec()).path, job.model.revision),
        examples=scan.examples,
        renderer=renderer,
        prompts=[renderer.text(row) for row in scan.examples[:3]],
        notes=_compare_teachers(student, teachers) + _notes(job),
    )


def renderer_for(job: Job, inputs: Inputs) -> Renderer:
    vocabulary = load_vocabulary(inputs.model(job.spec()))
    return Renderer(vocabulary, job.prompt.system, job.prompt.template_args)


def planned_steps(job: Job, draws: int, step: int = 0, position: int = 0) -> int:
    """Exact unless groups are filtered or fail, which shortens a job that counts epochs."""
    if (train := job.train).steps is not None:
        return train.steps
    return step + math.ceil(max(0, draws - position) / train.groups_per_step)


def _pin_models(job: Job, inputs: Inputs) -> None:
    for model in job.models:
        if files := inputs.model_files(model.path):
            if "config.json" not in files or not any(n.endswith(".safetensors") for n in files):
                raise Refusal(
                    f"model {model.path} needs a config.json and weights as safetensors, since no "
                    "pickle is taken; save_pretrained writes both"
                )
        elif model.path.startswith("."):
            raise Refusal(f"model {model.path} was not sent with the job")
        model.revision = None if files else pin_revision(model.path, model.revision)


def _identity(path: str, revision: str | None) -> str:
    """For a folder, a digest of pieces from all over its weights, which is quick at any size."""
    if revision:
        return f"{path}@{revision}"
    digest = hashlib.sha256()
    for file in sorted(Path(path).glob("*")):
        if file.suffix in (".safetensors", ".bin") and file.is_file():
            with file.open("rb") as weights:
                size = file.stat().st_size
                for offset in range(0, size, size // 64 + 1):
                    digest.update(os.pread(weights.fileno(), 4096, offset))
    return digest.hexdigest()


class _Scan:
    """Renders every row. Has the number of rows and the longest prompt of each agent."""

    def __init__(self, job: Job, order: Order, renderer: Renderer, training: bool) -> None:
        self.counts, self.longest, self.examples = Counter[str](), dict[str, int](), list[Row]()
        rows = order.rows()
        while batch := list(islice(rows, 512)):
            for row, tokens in zip(batch, renderer.encode(batch), strict=True):
                if row.agent not in self.counts or len(self.examples) < 3:
                    _check_agent(job, row, training)
                    self.examples.append(row)
                    if len(self.counts) == MAX_AGENTS:
                        raise Refusal(f"{row.place}: a job may have at most {MAX_AGENTS} agents")
                self.counts[row.agent] += 1
                self.longest[row.agent] = max(self.longest.get(row.agent, 0), len(tokens))


def _check_agent(job: Job, row: Row, training: bool) -> None:
    if not job.is_scored(row.agent) and (not training or job.algorithm_for(row.agent).needs_reward):
        purpose = "training" if training else "evaluation"
        raise Refusal(f"reward: {purpose} needs one for agent {row.agent!r} ({row.place})")
    try:
        if training:
            job.teacher_for(row.agent)
    except Refusal as error:
        raise Refusal(f"{row.place}: {error}") from None


def _check_turns(job: Job, renderer: Renderer) -> None:
    for name, agent in job.agents.items():
        if agent.takes_turns and not renderer.vocabulary.tokenizer.chat_template:
            raise Refusal(f"agents.{name}: takes turns, which needs a model with a chat template")
        if agent.tools:
            renderer.chat.call_format  # noqa: B018 (it refuses one that cannot be read)


def _teacher_lengths(
    job: Job, student: Vocabulary, teachers: Mapping[str, Vocabulary], longest: Mapping[str, int]
) -> dict[str, int]:
    """The longest sample for each teacher instance that some row needs."""
    lengths: dict[str, int] = {}
    for agent, prompt in longest.items():
        if alias := job.teacher_for(agent):
            name = job.router.instance(alias)
            needed = min(
                job.sequence_limit(agent, prompt, job.sampling.max_tokens), student.context
            )
            limit = min(teachers[name].context, job.teachers[name].max_length or needed)
            if needed > limit:
                raise Refusal(
                    f"teachers.{name}: reads at most {limit} tokens, but a sample of agent "
                    f"{agent!r} can have {needed}; lower "
                    + ("its max_length" if job.agent(agent).takes_turns else "sampling.max_tokens")
                )
            lengths[name] = max(lengths.get(name, 0), needed)
    return lengths


def _compare_teachers(student: Vocabulary, teachers: Mapping[str, Vocabulary]) -> list[str]:
    notes = []
    for alias, teacher in teachers.items():
        place = f"teachers.{alias}"
        theirs = teacher.tokenizer.get_vocab()
        for token, index in sorted(student.tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
            if theirs.get(token) != index:
                found = f"is {theirs[token]} for" if token in theirs else "is unknown to"
                raise Refusal(
                    f"{place}: must share the student's tokenizer, but the student's token "
                    f"{index}, {token!r}, {found} the teacher"
                )
        if teacher.stop_ids != student.stop_ids:
            notes.append(
                f"{place} stops at ids {sorted(teacher.stop_ids)} and the student at "
                f"{sorted(student.stop_ids)}, so the student may be taught not to stop"
            )
        if teacher.tokenizer.chat_template != student.tokenizer.chat_template:
            notes.append(f"{place} has another chat template, but will read the student's")
    return notes


def _notes(job: Job) -> list[str]:
    return [
        f"with train.minibatches: 1 the ratio is 1, so the bounds of {algorithm.name} never clip"
        for algorithm in dict.fromkeys(job.algorithms.values())
        if algorithm.anchor == "current"
        and (algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip) != (0.2, 0.2, None)
    ]
