"""Everything that can be known about a job without loading weights or running its code."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from millrace.data.prompts import Renderer
from millrace.data.rows import Row, read_rows
from millrace.data.tokenizer import Vocabulary, load_vocabulary, pin_revision
from millrace.errors import Refusal
from millrace.job.memory import Sizes
from millrace.job.schema import Job
from millrace.job.sections import Source


@dataclass(frozen=True)
class Findings:
    rows: int
    eval_rows: int
    agents: dict[str, int]
    steps: int
    sizes: Sizes
    prompts: list[str]  # the first few, rendered
    notes: list[str]


def check_job(job: Job, files: Mapping[str, Path]) -> Findings:
    """Refuses a job that cannot run, and pins its hub models to a commit, in place."""
    if missing := [name for name in job.files if name not in files]:
        raise Refusal(f"the job names files that were not sent with it: {', '.join(missing)}")
    for model in (job.model, *job.teachers.values()):
        model.revision = pin_revision(model.path, model.revision)
    renderer = renderer_for(job)
    agents, longest = _scan(job, job.data, files, renderer, training=True)
    held_out, longest_held_out = _scan(
        job, job.eval.data if job.eval else [], files, renderer, training=False
    )
    for name in job.agents.keys() - agents.keys() - held_out.keys():
        raise Refusal(f"agents.{name}: has no effect, since no row has that agent")
    student, first = renderer.vocabulary, job.data[0]
    if job.model.freeze_router and student.shape.experts == 1:
        raise Refusal("model.freeze_router: has no effect, since the model has no experts")
    teachers = {alias: load_vocabulary(job.spec(alias)) for alias in job.teachers}
    lengths = _teacher_lengths(job, student, teachers, longest)
    evaluated = (job.eval and job.eval.max_tokens) or job.sampling.max_tokens
    ends = [max(longest.values()) + job.sampling.max_tokens]
    ends += [prompt + evaluated for prompt in longest_held_out.values()]
    sizes = Sizes(
        longest_prompt=max(longest.values()),
        longest_sample=min(student.context, max(ends)),
        context=student.context,
        student=student.shape,
        teachers={name: teachers[name].shape for name in job.teachers if name in lengths},
        teacher_lengths=lengths,
    )
    return Findings(
        rows=agents.total(),
        eval_rows=held_out.total(),
        agents=dict(agents),
        steps=planned_steps(job, agents.total()),
        sizes=sizes,
        prompts=[renderer.text(row) for row in islice(read_rows(first.path, files[first.path]), 3)],
        notes=_compare_teachers(student, teachers) + _notes(job),
    )


def renderer_for(job: Job) -> Renderer:
    vocabulary = load_vocabulary(job.spec())
    return Renderer(vocabulary, job.prompt.system, job.prompt.template_args)


def planned_steps(job: Job, rows: int) -> int:
    """Exact unless groups are filtered or fail, which shortens a job that counts epochs."""
    train = job.train
    return train.steps or math.ceil(rows * (train.epochs or 1) / train.groups_per_step)


def _scan(
    job: Job,
    sources: Sequence[Source],
    files: Mapping[str, Path],
    renderer: Renderer,
    training: bool,
) -> tuple[Counter[str], dict[str, int]]:
    """The number of rows and the longest prompt of each agent."""
    counts: Counter[str] = Counter()
    longest: dict[str, int] = {}
    for source in sources:
        rows = read_rows(source.path, files[source.path], source.agent)
        while batch := list(islice(rows, 512)):
            for row, tokens in zip(batch, renderer.encode(batch), strict=True):
                if row.agent not in counts:
                    _check_agent(job, row, training)
                counts[row.agent] += 1
                longest[row.agent] = max(longest.get(row.agent, 0), len(tokens))
    return counts, longest


def _check_agent(job: Job, row: Row, training: bool) -> None:
    if job.reward_for(row.agent) is None and (
        not training or job.algorithm_for(row.agent).needs_reward
    ):
        purpose = "training" if training else "evaluation"
        raise Refusal(f"reward: {purpose} needs one for agent {row.agent!r} ({row.place})")
    try:
        if training:
            job.teacher_for(row.agent)
    except Refusal as error:
        raise Refusal(f"{row.place}: {error}") from None


def _teacher_lengths(
    job: Job, student: Vocabulary, teachers: Mapping[str, Vocabulary], longest: Mapping[str, int]
) -> dict[str, int]:
    """The longest sample for each teacher instance that some row needs."""
    lengths: dict[str, int] = {}
    for agent, prompt in longest.items():
        if alias := job.teacher_for(agent):
            name = job.router.instance(alias)
            needed = min(prompt + job.sampling.max_tokens, student.context)
            limit = min(teachers[name].context, job.teachers[name].max_length or needed)
            if needed > limit:
                raise Refusal(
                    f"teachers.{name}: reads at most {limit} tokens, but a sample of agent "
                    f"{agent!r} can have {needed}; lower sampling.max_tokens or shorten the prompts"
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
