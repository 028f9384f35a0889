"""What a step leaves in metrics.jsonl, groups.jsonl and samples.jsonl."""

import json
from collections.abc import Sequence
from typing import Any, get_args

from millrace.data.order import Draw
from millrace.job.schema import Job
from millrace.learner.batches import Entry, is_flat
from millrace.learner.lessons import Lesson
from millrace.objectives.tally import Tally
from millrace.vocabulary import Fate, Group

Line = dict[str, Any]


def scopes_of(job: Job, agent: str) -> tuple[str, ...]:
    teacher = job.teacher_for(agent)
    return (f"agent/{agent}", *([f"teacher/{teacher}"] if teacher else []))


def step_metrics(
    job: Job, step: int, batch: Sequence[Entry], lessons: Sequence[Lesson], tally: Tally
) -> Line:
    """Adds what the samples themselves say to the trainer's tally, and reads it out."""
    # Filtered and failed groups count too, so that filtering flatters nothing.
    for draw, group, _ in batch:
        count_samples(tally, group, scopes := scopes_of(job, draw.row.agent))
        if job.is_scored(draw.row.agent):
            tally.add("unscored", [sample.reward is None for sample in group.samples], scopes)
            tally.add("flat_groups", is_flat(group), scopes)
    ages = [step - 1 - (lesson.group.versions or (0, 0))[0] for lesson in lessons]
    for lesson, age in zip(lessons, ages, strict=True):
        samples, scopes = lesson.group.samples, lesson.scopes
        tally.add("staleness", age, scopes)
        tally.add("tokens", [sum(len(trace.tokens) for trace in s.traces) for s in samples])
        contexts = lesson.contexts or [None] * len(samples)
        taught = [lesson.algorithm.distils or context is not None for context in contexts]
        tally.add("with_teacher", taught, scopes)
    means = tally.means()
    line: Line = dict.fromkeys(("reward", "loss", "grad_norm"))
    line |= means
    line |= {key: round(tally.total(key)) for key in ("tokens", "packed_tokens", "skipped_updates")}
    line |= {f"{fate}_groups": sum(e.fate == fate for e in batch) for fate in get_args(Fate)}
    line |= {"unscored_samples": round(tally.total("unscored")), "max_staleness": max(ages)}
    if "teacher_kl" in means:
        line["teacher_kl_std"] = tally.std("teacher_kl")
    if job.teachers:
        line |= teachers_used(job, [lesson.group.agent for lesson in lessons])
    return line


def teachers_used(job: Job, agents: Sequence[str]) -> Line:
    aliases = {alias for agent in agents if (alias := job.teacher_for(agent))}
    checkpoints = {job.router.teachers[alias] for alias in aliases}
    return {"teacher_aliases": len(aliases), "teacher_checkpoints": len(checkpoints)}


def ledger_lines(job: Job, step: int | None, batch: Sequence[Entry]) -> list[Line]:
    return [
        {
            "source": draw.row.source,
            "row": draw.position,
            "epoch": draw.epoch,
            "agent": draw.row.agent,
            "teacher": job.teacher_for(draw.row.agent),
            "fate": fate,
            "step": step,
            "versions": group.versions,
            "rewards": [sample.reward for sample in group.samples],
            **({"error": group.error} if group.error else {}),
        }
        for draw, group, fate in batch
    ]


def sample_lines(job: Job, step: int, batch: Sequence[Entry]) -> list[Line]:
    everything = job.keep_samples == "all"
    shown = batch if everything else [entry for entry in batch if entry.fate == "trained"][:2]
    return [line for draw, group, _ in shown for line in readable(step, draw, group, everything)]


def readable(step: int, draw: Draw, group: Group, everything: bool) -> list[Line]:
    """Every sample of the group, or its best and its worst."""
    ranked = sorted(group.samples, key=lambda s: (s.reward is None, -(s.reward or 0)))
    row = draw.row
    about = {"step": step, "source": row.source, "row": draw.position, "agent": row.agent}
    return [
        about
        | {"prompt": row.prompt, "completion": s.text, "reward": s.reward, "finish": s.finish}
        | ({"sequences": [t["messages"] for t in json.loads(s.transcript)]} if s.transcript else {})
        for s in (group.samples if everything else dict.fromkeys(ranked[:1] + ranked[-1:]))
    ]


def count_samples(tally: Tally, group: Group, scopes: Sequence[str]) -> None:
    for sample in group.samples:
        # The mean of -log p over tokens drawn from p estimates the entropy without bias.
        tally.add("entropy", -sample.logprobs, scopes)
        tally.add("length", len(sample.logprobs), scopes)
        tally.add("truncated", sample.finish == "length", scopes)
        for name, value in sample.counts.items():
            tally.add(name, value, scopes)
        for limit in ("turns", "time") if sample.counts else ():
            tally.add(f"out_of_{limit}", sample.finish == limit, scopes)
        tally.add("reward_errors", sample.mishap == "error", scopes)
        tally.add("reward_timeouts", sample.mishap == "timeout", scopes)
        if sample.reward is not None:
            tally.add("reward", sample.reward, scopes)
        for name, value in sample.extra.items():
            tally.add(f"extra/{name}", value, scopes)
