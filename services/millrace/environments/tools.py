"""A typed Python function as a tool, and the built-in one that runs Python."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from docstring_parser import parse
from pydantic import Field, PydanticUserError, ValidationError, create_model

from millrace.errors import Refusal, describe, located
from millrace.usercode.jail import Run
from millrace.usercode.sandbox import require_sandbox, run_sandboxed


def python(code: str) -> str:
    """Runs a Python program and returns what it prints. Nothing is kept between calls.

    Args:
        code: The program.
    """
    if (outcome := run_sandboxed(Run(code))).fault:
        raise ProgramFailed(f"{outcome.stdout}{outcome.fault}")
    return outcome.stdout + outcome.stderr


class ProgramFailed(Exception):
    pass


class Tool:
    """Returns the text for the model and whether it tells of an error. Only our faults raise.

    A parameter named `row` gets the row, and the model is not told of it.
    """

    def __init__(self, reference: str, function: Callable[..., Any], _: Mapping[str, Any]) -> None:
        self._function, name = function, reference.rpartition(":")[2]
        if function is python:
            require_sandbox()
        try:
            parameters = dict(inspect.signature(function, eval_str=True).parameters)
            self._takes_row = parameters.pop("row", None) is not None
            self._names = list(parameters)
            self._arguments = _model(name, list(parameters.values()))
            schema = self._arguments.model_json_schema()
        except (PydanticUserError, NameError, TypeError) as error:
            raise Refusal(f"{reference} cannot be described as a tool: {describe(error)}") from None
        text = parse(inspect.getdoc(function) or "")
        for key, described in schema["properties"].items():
            described.pop("title", None)
            for each in (each for each in text.params if each.arg_name == key and each.description):
                described["description"] = each.description
        kept = {
            key: value
            for key, value in schema.items()
            if key not in ("title", "additionalProperties")
        }
        self.about = {
            "name": name,
            "description": (text.description or "").strip(),
            "parameters": kept,
        }

    def __call__(self, arguments: dict[str, Any], row: str) -> Any:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            return f"Error: {'; '.join(located(error.errors()))}", True
        values = dict(zip(self._names, dict(checked).values(), strict=True))
        try:
            result = self._function(
                **values | ({"row": json.loads(row)} if self._takes_row else {})
            )
        except Exception as error:
            return self._failure(error)

        async def later(pending: Awaitable[Any]) -> tuple[str, bool]:
            try:
                return _text(await pending), False
            except Exception as error:
                return self._failure(error)

        return later(result) if inspect.isawaitable(result) else (_text(result), False)

    def _failure(self, error: Exception) -> tuple[str, bool]:
        if isinstance(error, ProgramFailed):
            return str(error), True
        if self._function is python:
            raise error
        return f"Error: {describe(error)}", True


def _model(name: str, parameters: list[inspect.Parameter]) -> Any:
    """Its fields go by aliases, since a parameter may have any name."""
    fields: dict[str, Any] = {}
    for index, each in enumerate(parameters):
        if each.annotation is each.empty or each.kind not in (
            each.POSITIONAL_OR_KEYWORD,
            each.KEYWORD_ONLY,
        ):
            raise TypeError(f"{each.name} must be a named parameter with a type")
        default = ... if each.default is each.empty else each.default
        fields[f"field_{index}"] = each.annotation, Field(default, alias=each.name)
    config: Any = {"extra": "forbid", "coerce_numbers_to_str": True}
    return create_model(name, __config__=config, **fields)


def _text(result: object) -> str:
    return (
        result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)
    )
