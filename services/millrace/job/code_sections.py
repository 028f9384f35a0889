"""The sections of a job file that name code."""

import inspect
import re
from typing import Annotated, Any, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from millrace import rewards
from millrace.job.section import Location, Name, Section, one_or_more
from millrace.rewards.scorer import Term
from millrace.usercode.pool import PASSED_ON


class Reward(Section):
    """Every setting but these three is an option for the function."""

    model_config = ConfigDict(extra="allow")
    shorthand = "use"
    use: Location
    """`FILE.py:NAME`, `package.module:NAME` or a built-in. Unknown settings are its options."""
    name: Name | None = None
    """For its metric, `extra/NAME`; by default the function's."""
    weight: Annotated[float, Field(ge=-1e9, le=1e9)] = 1.0
    """In the sum."""

    @model_validator(mode="after")
    def _callable(self) -> Self:
        if self.use in rewards.__all__:
            _check_options(self.use, self.model_extra or {})
        elif not re.fullmatch(r".+:\w+", self.use):
            known = ", ".join(rewards.__all__)
            raise ValueError(f"{self.use!r} is not FILE.py:NAME, package.module:NAME, or {known}")
        return self

    @property
    def term(self) -> Term:
        name = self.name or self.use.rpartition(":")[2]
        return Term(self.use, name, self.weight, self.model_extra or {})


def _check_options(built_in: str, options: dict[str, Any]) -> None:
    known = dict(list(inspect.signature(getattr(rewards, built_in)).parameters.items())[2:])
    for key in options.keys() - known.keys():
        raise ValueError(f"{key}: unknown setting; {built_in} takes {', '.join(known) or 'none'}")
    for key, parameter in known.items():
        if (value := options.get(key, parameter.default)) is parameter.empty:
            raise ValueError(f"{key}: is required by {built_in}")
        try:
            TypeAdapter(parameter.annotation).validate_python(value, strict=True)
            if key == "pattern":
                re.compile(value)
        except ValidationError as error:
            raise ValueError(f"{key}: {error.errors()[0]['msg']}") from None
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{key}: is not a regular expression: {error}") from None
    if not re.fullmatch(r"https?://[^@/]+(/.*)?", options.get("url", "http://none")):
        raise ValueError("url: must begin with http:// or https://, and hold no password")
    for key, least, most in (
        ("scale", 1e-9, 1e9),
        ("seconds", 0.01, 600),
        ("memory_mb", 32, 16384),
    ):
        if not least <= options.get(key, least) <= most:
            raise ValueError(f"{key}: must be from {least:g} to {most:g}")


def _distinct(parts: list[Reward]) -> list[Reward]:
    names = [part.term.name for part in parts]
    for name in (name for name in names if names.count(name) > 1):
        raise ValueError(f"{name!r} stands twice; give each part a name")
    return parts


def _requirement(text: str) -> str:
    try:
        return str(Requirement(text))
    except InvalidRequirement, RecursionError:
        raise ValueError(f"{text!r:.80} is not a requirement such as name>=1.2") from None


def _secret(name: str) -> str:
    # It is not shown, since a mistaken one may be the value.
    if not re.fullmatch(r"[A-Z][A-Z0-9_]{0,63}", name) or name in PASSED_ON:
        raise ValueError("'...' must be the name of a secret, such as JUDGE_KEY, never its value")
    return name


def _reference(text: str) -> str:
    if not re.fullmatch(r".+:\w+", text):
        raise ValueError(f"{text!r} is not FILE.py:NAME or package.module:NAME")
    return text


def _tool(text: str) -> str:
    return text if text == "python" else _reference(text)


Reference = Annotated[Location, AfterValidator(_reference)]
Tool = Annotated[Location, AfterValidator(_tool)]
Needed = Annotated[str, AfterValidator(_requirement)]
Secret = Annotated[str, AfterValidator(_secret)]
Tools = Annotated[list[Tool], one_or_more(Tool), Field(max_length=128)]
Rewards = Annotated[
    list[Reward], one_or_more(Reward), Field(min_length=1, max_length=32), AfterValidator(_distinct)
]
Requirements = Annotated[list[Needed], one_or_more(Needed)]
Secrets = Annotated[list[Secret], one_or_more(Secret)]
