"""The sections of a job file that say which rows are trained on and evaluated."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    model_validator,
)

from millrace.data.rows import template_fields
from millrace.job.section import Count, GroupSize, Location, Name, Section, Tokens, one_or_more


def _template(text: str) -> str:
    try:
        if not template_fields(text):
            raise ValueError("it names no field, so every prompt would be the same")
    except ValueError as error:
        raise ValueError(f"{text!r:.60}: {error}; write a literal brace twice") from None
    return text


Template = Annotated[str, AfterValidator(_template)]


class Source(Section):
    shorthand = "path"
    path: Annotated[list[Location], one_or_more(Location)] = []
    hub: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = None
    config: Name | None = None
    split: Name = "train"
    revision: Name | None = None
    reasoning_gym: Name | None = None
    size: Annotated[int, Field(ge=1, le=10**6)] = 10_000
    seed: NonNegativeInt = 0
    options: dict[str, Any] = {}
    agent: Name | None = None
    weight: Annotated[float, Field(ge=1e-6, le=1e9)] | None = None
    columns: dict[Literal["prompt", "answer", "agent"], Name] = {}
    template: Template | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(map(bool, (self.path, self.hub, self.reasoning_gym))) != 1:
            raise ValueError("path: give one of path, hub and reasoning_gym")
        for key in ("config", "split", "revision"):
            self.refuse_unless(bool(self.hub), key, "hub")
        for key in ("size", "seed", "options"):
            self.refuse_unless(bool(self.reasoning_gym), key, "reasoning_gym")
        return self

    @property
    def names(self) -> list[str]:
        """Of its tables, as errors and the ledger give them."""
        return self.path or [self.hub or str(self.reasoning_gym)]


Sources = Annotated[list[Source], one_or_more(Source), Field(min_length=1, max_length=1000)]


class Prompting(Section):
    system: str | None = None
    template: Template | None = None
    template_args: dict[str, Any] = {}


class EvalSet(Section):
    shorthand = "data"
    data: Sources | None = None
    holdout: Count | None = None
    rows: Count | None = None
    samples: GroupSize = 1
    temperature: NonNegativeFloat = 1.0
    max_tokens: Tokens | None = None
    success_threshold: float = 1.0

    def check(self, place: str) -> None:
        if bool(self.data) == bool(self.holdout):
            raise ValueError(f"{place}data: give either data or holdout")
        if self.temperature == 0 and self.samples > 1:
            raise ValueError(f"{place}samples: has no effect without a temperature above 0")
        if any(source.weight for source in self.data or ()):
            raise ValueError(f"{place}data: a weight has no effect in an evaluation")
        if self.holdout and self.rows:
            raise ValueError(f"{place}rows: has no effect with holdout, which is the count")


class Eval(EvalSet):
    """Its own sampling settings are the defaults of its named sets."""

    every: Count | None = None
    sets: dict[Name, EvalSet] = {}
    keep_best: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for each in self.sets.values():
            for key in {"samples", "temperature", "max_tokens", "success_threshold"}:
                if key not in each.model_fields_set:
                    setattr(each, key, getattr(self, key))
            each.rows = each.rows or (None if each.holdout else self.rows)
        if "default" in self.sets and (self.data or self.holdout):
            raise ValueError("sets.default: is the name of the set that data or holdout gives")
        for name, each in self.named.items():
            each.check("" if each is self else f"sets.{name}.")
        return self

    @property
    def named(self) -> dict[str, EvalSet]:
        own = self.data or self.holdout or not self.sets
        return {"default": self, **self.sets} if own else self.sets
