"""Built-in rewards. Each has the signature of a user's own, and gives 0 if it finds no answer."""

from typing import Any

__all__ = ["exact", "math"]


def exact(completion: str, row: dict[str, Any]) -> float:
    """1 if the completion is the row's `answer`, apart from white space around it."""
    return float(completion.strip() == _answer(row).strip())


def math(completion: str, row: dict[str, Any]) -> float:
    """1 if the completion's final answer equals the row's `answer`, as math-verify judges it."""
    from math_verify import parse, verify

    answer = _answer(row)
    expected = parse(answer if "$" in answer else f"${answer}$")
    if not expected:
        raise ValueError(f"the row's answer, {answer!r}, is not mathematics")
    return float(verify(expected, parse(completion)))


def _answer(row: dict[str, Any]) -> str:
    if row.get("answer") is None:
        raise ValueError("the row has no 'answer' field")
    return str(row["answer"])
