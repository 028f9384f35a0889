"""Calls a reward as its author meant: in our style, TRL's or verl's. Runs in a child process."""

import inspect
import json
import math
from annotationlib import Format
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from millrace.errors import Refusal
from millrace.rewards.checks import answer_of
from millrace.rewards.programs import code
from millrace.usercode.results import then


class Reward:
    """Returns a verdict for each completion. Only TRL's style is given more than one."""

    def __init__(
        self, reference: str, function: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        self._function, self._options = function, options
        signature = inspect.signature(function, annotation_format=Format.STRING)
        self._parameters = names = signature.parameters
        self._open = any(each.kind is each.VAR_KEYWORD for each in names.values())
        self._style = "trl" if "completions" in names else "verl" if "solution_str" in names else ""
        if function is code:
            from millrace.usercode.sandbox import require_sandbox

            require_sandbox()
        self._reads_messages = "messages" in names and not self._style
        self.about = {"style": self._style, "messages": self._reads_messages}
        try:
            if self._style:
                signature.bind_partial(**options)
            else:
                signature.bind("", {}, **self._given())
        except TypeError as error:
            raise Refusal(
                f"{reference} must take two arguments, completion and row, and the options that "
                f"the job gives it ({error})"
            ) from None

    def __call__(self, texts: list[str], row: str, context: dict[str, Any]) -> Any:
        record = json.loads(row)
        if self._style:
            offered = (_for_trl if self._style == "trl" else _for_verl)(texts, record, context)
            taken = {k: v for k, v in offered.items() if self._open or k in self._parameters}
            result = self._function(**taken | dict(self._options))
        else:
            result = self._function(texts[0], record, **self._given(*context["messages"]))
        return then(result, lambda found: self._verdicts(found, len(texts)))

    def _given(self, messages: list[Any] | None = None) -> dict[str, Any]:
        return ({"messages": messages} if self._reads_messages else {}) | dict(self._options)

    def _verdicts(self, result: Any, count: int) -> list[dict[str, Any]]:
        if self._style != "trl":
            return [verdict_of(result, "score" if self._style == "verl" else "reward")]
        if not hasattr(result, "__len__") or len(result) != count:
            raise ValueError(f"it returned {result!r:.80} for {count} completions")
        return [verdict_of(each) for each in result]


def verdict_of(result: object, key: str = "reward") -> dict[str, Any]:
    fields = dict(result) if isinstance(result, Mapping) else {key: result}
    if key not in fields:
        raise ValueError(f"it returned a mapping without {key!r}: {list(fields)}")
    reward, feedback = fields.pop(key), fields.pop("feedback", None)
    if reward is not None and _number(reward) is None:
        raise ValueError(f"it returned {reward!r:.80}, which is not a finite number")
    extra = {str(name): _number(value) for name, value in fields.items()}
    return {
        "reward": _number(reward),
        "feedback": None if feedback is None else str(feedback),
        "extra": {name: value for name, value in extra.items() if value is not None},
    }


def _for_trl(texts: list[str], row: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    prompt, chat = context["prompt"], isinstance(context["prompt"], list)
    columns = {name: [value] * len(texts) for name, value in row.items() if name != "prompt"}
    return columns | {
        "prompts": [prompt] * len(texts),
        "completions": context["messages"] if chat else texts,
        "completion_ids": context["ids"],
        "trainer_state": SimpleNamespace(global_step=context["step"], max_steps=context["steps"]),
        "log_extra": lambda *_, **__: None,
        "log_metric": lambda *_, **__: None,
    }


def _for_verl(texts: list[str], row: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    return {
        "data_source": row.get("data_source", context["agent"]),
        "solution_str": texts[0],
        "ground_truth": answer_of(row),
        "extra_info": row.get("extra_info") or {},
    }


def _number(value: Any) -> float | None:
    number = float(value) if hasattr(value, "__float__") else math.nan
    return number if math.isfinite(number) else None
