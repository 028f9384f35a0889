"""Rewards that compare a completion with its row."""

import inspect
import json
import logging
import re
from functools import cache
from typing import Any

Record = dict[str, Any]

_TAGGED = r"<think>(?:(?!</think>).)*</think>\s*<answer>(?:(?!</answer>).)*</answer>"
_FUNCTIONS = {"exp", "ln", "log", "pi", "sqrt", "Abs", "erf"} | {
    f"{inverse}{name}{hyperbolic}"
    for inverse in ("", "a")
    for name in ("sin", "cos", "tan", "sec", "csc", "cot")
    for hyperbolic in ("", "h")
}
_LETTER = r"[\s*_$(\[]*(?:\\text\w*\{)?\(?([A-J])(?![\w'])"
# The first form that is found counts, and the last match of it.
_CHOICES = (
    rf"(?:\\boxed\{{|<answer>){_LETTER}",
    rf"(?i:answer|option|choice)[*_]*(?: is| would be|:)[*_:]*(?: option)?{_LETTER}(?! (?:or|and) )"
    r"(?:(?<![AI])|(?! [a-z])|(?= because))",
    rf"\A{_LETTER}[*_]*(?:[.):\]\n]|\Z)",
)


def exact(completion: str, row: Record) -> float:
    """1 if the completion is the row's answer, apart from white space around it."""
    return float(completion.strip() == _answer(row))


def regex(completion: str, row: Record, *, pattern: str) -> float:
    """1 if the last match of `pattern`, or its first group, is the row's answer."""
    expected, found = _answer(row), list(re.finditer(pattern, completion))
    return float(bool(found) and (found[-1][min(1, found[-1].re.groups)] or "").strip() == expected)


def format(completion: str, row: Record, *, pattern: str = _TAGGED) -> float:
    """1 if the whole completion matches `pattern`, in which a dot matches line ends too."""
    return float(re.fullmatch(pattern, completion.strip(), re.DOTALL) is not None)


def choice(completion: str, row: Record) -> float:
    """1 if the completion settles on the row's answer, a letter from A to J."""
    if not re.fullmatch("[A-J]", expected := _answer(row).strip("().").upper()):
        raise ValueError(f"the row's answer, {_answer(row)!r}, is not a letter from A to J")
    text = completion.rpartition("</think>")[2].strip()
    text = text.upper() if len(text) <= 3 else text
    return float(
        next((f[-1] for form in _CHOICES if (f := re.findall(form, text))), "") == expected
    )


def math(completion: str, row: Record) -> float:
    """1 if the completion's final answer equals the row's, as math-verify judges it."""
    from math_verify import parse, verify

    # Its own deadlines would turn a timeout into a 0, and it warns when they are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    answer = _answer(row).rpartition("####")[2].strip()  # GSM8K puts its working first
    answer = re.sub(r"\A(-?[\d.]+)[eE]\+?(-?\d+)\Z", r"\1 \\times 10^{\2}", answer)
    marked = answer if re.search(r"\$.+\$|\\boxed", answer, re.DOTALL) else f"${answer}$"
    if not (expected := parse(marked, parsing_timeout=None)):
        raise ValueError(f"the row's answer, {answer!r}, is not mathematics")
    return float(verify(expected, parse(completion, parsing_timeout=None), timeout_seconds=None))


def reasoning_gym(completion: str, row: Record) -> float:
    """The task's own verifier, on the last `<answer>` of the completion or else on all of it."""
    if "reasoning_gym" not in row:
        raise ValueError("the row is not from a reasoning_gym source")
    tagged = re.findall(r"<answer>(.*?)</answer>", completion, re.DOTALL)
    answer = (tagged[-1] if tagged else completion.rpartition("</think>")[2]).strip()
    task, evaluates = _task(json.dumps(row["reasoning_gym"]))
    if not answer or (evaluates and not _inert(answer)):
        return 0.0
    return float(task.score_answer(answer, {"question": row["prompt"], **row}))


def answer_of(row: Record) -> Any:
    """Where we, verl, NeMo Gym or TRL's recipes keep it; None if the row has none."""
    verl = row.get("reward_model")
    found = [row.get("answer"), verl.get("ground_truth") if isinstance(verl, dict) else None]
    found += [row.get(name) for name in ("expected_answer", "ground_truth", "solution")]
    return next((answer for answer in found if answer is not None), None)


def _answer(row: Record) -> str:
    if (answer := answer_of(row)) is None or not str(answer).strip():
        raise ValueError("the row has no 'answer'; name its column in columns.answer")
    return str(answer).strip()


def _inert(text: str) -> bool:
    """Whether, run as Python, it could only compute: data with no call, or a formula."""
    if not text.isascii() or re.search(r"[#\\]|\.\s*[A-Za-z_]|[A-Za-z_]\s*\[", text):
        return False
    names = set(re.findall(r"[A-Za-z_]\w+", text))
    return "(" not in text or not (re.search("['\"]", text) or names - _FUNCTIONS)


@cache
def _task(settings: str) -> tuple[Any, bool]:
    """With whether its verifier runs the answer as Python, as several do."""
    from reasoning_gym import create_dataset

    given = json.loads(settings)
    task = create_dataset(given["task"], size=1, seed=0, **given["options"])
    source = inspect.getsource(task.score_answer)
    return task, bool(re.search(r"\b(eval|exec|sympify)\(|parse_expr\(", source))
