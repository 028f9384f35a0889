"""The process in which rewards run. It reads requests and writes replies as lines of JSON."""

import asyncio
import inspect
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from millrace import rewards
from millrace.errors import Refusal
from millrace.usercode import load_function, their_traceback


def main() -> None:
    # User code may read and print as it likes: it gets no input, and its output goes to the log.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        files = json.loads(requests.readline())
        functions = {reference: _load(reference, file) for reference, file in files.items()}
    except Refusal as error:
        print(json.dumps({"error": str(error)}), file=replies)
        return
    print("{}", file=replies)
    with asyncio.Runner() as runner:
        for line in requests:
            reference, completion, row = json.loads(line)
            try:
                result = functions[reference](completion, json.loads(row))
                reply = _verdict(runner.run(result) if inspect.iscoroutine(result) else result)
            except (Exception, SystemExit) as error:
                reply = {"error": f"{reference} failed:\n{their_traceback(error)}"}
            print(json.dumps(reply), file=replies)


def _load(reference: str, file: str | None) -> Callable[..., Any]:
    if reference in rewards.__all__:
        reference = f"{rewards.__name__}:{reference}"
    function = load_function(reference, Path(file) if file else None)
    try:
        inspect.signature(function).bind("", {})
    except TypeError:
        raise Refusal(f"{reference} must take two arguments: completion and row") from None
    return function


def _verdict(result: object) -> dict[str, Any]:
    fields = dict(result) if isinstance(result, Mapping) else {"reward": result}
    if "reward" not in fields:
        raise ValueError(f"it returned a mapping without 'reward': {list(fields)}")
    reward, feedback = fields.pop("reward"), fields.pop("feedback", None)
    if reward is not None and _number(reward) is None:
        raise ValueError(f"it returned {reward!r:.80}, which is not a finite number")
    extra = {str(name): _number(value) for name, value in fields.items()}
    return {
        "reward": _number(reward),
        "feedback": None if feedback is None else str(feedback),
        "extra": {name: value for name, value in extra.items() if value is not None},
    }


def _number(value: Any) -> float | None:
    number = float(value) if hasattr(value, "__float__") else math.nan
    return number if math.isfinite(number) else None


if __name__ == "__main__":
    main()
