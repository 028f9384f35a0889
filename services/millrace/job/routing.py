"""Which teacher scores an agent's groups."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from millrace.errors import Refusal


@dataclass(frozen=True)
class Router:
    """`teachers` maps each alias, in order, to its checkpoint."""

    teachers: Mapping[str, Hashable]
    default: str | None = None
    strict: bool = False
    share: bool = True

    def __post_init__(self) -> None:
        if self.default is not None and self.default not in self.teachers:
            raise Refusal(f"default_teacher: {self.default!r} is not one of {self._names}")

    def alias(self, agent: str) -> str:
        if agent in self.teachers:
            return agent
        unknown = f"agent {agent!r} has no teacher among {self._names}"
        if self.strict:
            raise Refusal(f"{unknown}, and strict is on")
        if self.default is not None:
            return self.default
        if len(self.teachers) != 1:
            raise Refusal(f"{unknown}; add one, or set default_teacher")
        return next(iter(self.teachers))

    def instance(self, alias: str) -> str:
        """The alias whose loaded model serves this one: the first with the same checkpoint."""
        if not self.share:
            return alias
        return next(name for name, other in self.teachers.items() if other == self.teachers[alias])

    @property
    def _names(self) -> str:
        return f"teachers ({', '.join(self.teachers) or 'none'})"
