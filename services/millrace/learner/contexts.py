"""SDPO's teacher prompts: the question, then a sibling's solution or the reward's feedback."""

import re
from dataclasses import replace

from millrace.data.prompts import Overlong, Renderer
from millrace.data.rows import Row
from millrace.objectives import sdpo
from millrace.objectives.settings import Algorithm
from millrace.vocabulary import Group, Ids, Trace

# Bare on purpose: a small model answers a closing instruction instead of the question.
_SOLUTION = "\n\nA correct answer:\n{}"
_FEEDBACK = "\n\nFeedback on an earlier attempt:\n{}"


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
        (trace,) = sample.traces
        start = int(trace.chosen.argmax())
        response = trace.tokens[start:]
        prompt = _teacher_prompt(row, solution, hint.feedback or "", len(response), renderer)
        contexts.append(None if prompt is None else (Trace.of(prompt, response),))
    return contexts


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
            return renderer.encode([_extended(row, "".join(shown))], room)[0]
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
        return replace(row, prompt=row.prompt + text)
    *earlier, last = row.prompt
    if last["role"] != "user":
        return replace(row, prompt=[*row.prompt, {"role": "user", "content": text.lstrip()}])
    return replace(row, prompt=[*earlier, {**last, "content": last["content"] + text}])
