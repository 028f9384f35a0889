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
    """A file, a pattern, or a list of those."""
    hub: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = None
    """In place of `path`, a data set that `datasets` loads."""
    config: Name | None = None
    """Of the hub's data set."""
    split: Name = "train"
    """Of the hub's data set."""
    revision: Name | None = None
    """Of the hub's data set."""
    reasoning_gym: Name | None = None
    """In place of `path`, a task to generate."""
    size: Annotated[int, Field(ge=1, le=10**6)] = 10_000
    """Rows to generate."""
    seed: NonNegativeInt = 0
    """For generating them."""
    options: dict[str, Any] = {}
    """The task's own."""
    agent: Name | None = None
    """For rows that name none."""
    weight: Annotated[float, Field(ge=1e-6, le=1e9)] | None = None
    """The source's share of the rows that are drawn."""
    columns: dict[Literal["prompt", "answer", "agent"], Name] = {}
    """Where a row keeps its `prompt`, `answer` and `agent`. Dots lead into nested fields."""
    template: Template | None = None
    """In place of `prompt.template`."""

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
    """A system message for rows that have none."""
    template: Template | None = None
    """Makes the prompt from a row's fields. Write a literal brace twice."""
    template_args: dict[str, Any] = {}
    """For the chat template, such as `{enable_thinking: false}`."""


class EvalSet(Section):
    shorthand = "data"
    data: Sources | None = None
    """The rows to evaluate."""
    holdout: Count | None = None
    """In place of `data`, how many training rows to set aside: the same for any `seed`."""
    rows: Count | None = None
    """Evaluates only that many of `data`, drawn once."""
    samples: GroupSize = 1
    """Samples a row. pass@k is reported for this k and the powers of two below it."""
    temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    max_tokens: Tokens | None = None
    """By default that of `sampling`."""
    success_threshold: float = 1.0
    """The reward at which a sample passes."""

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
    """Steps between evaluations."""
    sets: dict[Name, EvalSet] = {}
    """Further sets. They take `rows` and the sampling settings above as their defaults."""
    keep_best: bool = False
    """Also keeps the checkpoint with the highest reward on the first set."""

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
