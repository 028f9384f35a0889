"""SDPO's teacher prompts: the question, then a sibling's solution or the reward's feedback."""

import json
import re
from dataclasses import replace

import numpy as np

from millrace.data.prompts import Overlong, Renderer
from millrace.data.rows import Row
from millrace.objectives import sdpo
from millrace.objectives.settings import Algorithm
from millrace.vocabulary import Group, Ids, Sample, Thread, Trace, followed_by

# Bare on purpose: a small model answers a closing instruction instead of the question.
_SOLUTION = "A correct answer:\n{}"
_FEEDBACK = "Feedback on an earlier attempt:\n{}"


def contexts_for(
    row: Row, group: Group, algorithm: Algorithm, renderer: Renderer
) -> list[tuple[Trace, ...] | None]:
    """Each sample's own tokens behind its teacher prompt, or None if it has no teacher."""
    samples = group.samples
    contexts: list[tuple[Trace, ...] | None] = []
    hints = sdpo.hints([s.reward for s in samples], [s.feedback for s in samples], algorithm)
    for sample, hint in zip(samples, hints, strict=True):
        solution = "" if hint.demonstration is None else samples[hint.demonstration].text
        if algorithm.strip_reasoning:
            solution = re.sub(r"\A.*</think>", "", solution, flags=re.DOTALL)
        taught = []
        for trace, (asked, own) in zip(
            sample.traces, _openings(row, sample, renderer), strict=True
        ):
            start = int(trace.chosen.argmax())
            room = len(trace.tokens) - start
            if (
                prompt := _teacher_prompt(asked, solution, hint.feedback or "", room, own)
            ) is not None:
                chosen = np.r_[np.zeros(len(prompt), bool), trace.chosen[start:]]
                taught.append(Trace(np.r_[prompt, trace.tokens[start:]], chosen))
        contexts.append(tuple(taught) if len(taught) == len(sample.traces) else None)
    return contexts


def _openings(row: Row, sample: Sample, renderer: Renderer) -> list[tuple[Row, Renderer]]:
    """What stood before the policy's first turn in each trace, and how to render it."""
    if sample.transcript is None:
        return [(row, renderer)]
    threads: list[Thread] = json.loads(sample.transcript)
    return [
        (replace(row, prompt=t["messages"][: t["opening"]], tools=t["tools"]), renderer.verbatim)
        for t in threads
    ]


def _teacher_prompt(
    row: Row, solution: str, feedback: str, room: int, renderer: Renderer
) -> Ids | None:
    """The hints are halved until the response fits after them. The question is never cut."""
    markers = renderer.vocabulary.markers
    solution, feedback = (_without(markers, text).strip() for text in (solution, feedback))
    while solution or feedback:
        shown = [
            form.format(text)
            for form, text in ((_SOLUTION, solution), (_FEEDBACK, feedback))
            if text
        ]
        try:
            return renderer.encode([_extended(row, "\n\n".join(shown))], room)[0]
        except Overlong:
            solution, feedback = solution[: len(solution) // 2], feedback[: len(feedback) // 2]
    return None


def _without(markers: re.Pattern[str], text: str) -> str:
    """A model can spell a control token out; it must not become one in the teacher's prompt."""
    removed = 1
    while removed:
        text, removed = markers.subn("", text)
    return text


def _extended(row: Row, text: str) -> Row:
    if isinstance(row.prompt, str):
        return replace(row, prompt=f"{row.prompt}\n\n{text}")
    return replace(row, prompt=followed_by(row.prompt, text))
