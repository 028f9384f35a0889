"""A job: its sections, and the rules that span them."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from millrace.errors import Refusal
from millrace.job import algorithms, code_sections, data_sections, sections
from millrace.job.data_sections import Eval, Source
from millrace.job.routing import Router
from millrace.job.section import Location, Name, Section
from millrace.objectives.settings import Algorithm
from millrace.rewards.scorer import Term
from millrace.vocabulary import Lora, ModelSpec

_TRIAL_ROWS = 256
_ROOM_FOR_OTHERS = 4096  # tokens of tools' descriptions and output, or of a program's messages
_PLAIN = sections.Agent()


class Job(Section):
    """Once validated it is resolved: every default and preset is spelt out."""

    name: Name = "job"
    """A label, by default the file's name. `millrace run` writes to `runs/NAME`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """For the order of rows and for sampling."""
    model: sections.Model
    """The model to train."""
    data: data_sections.Sources
    """The rows to train on: one source, or a list."""
    prompt: data_sections.Prompting = data_sections.Prompting()
    """How a row becomes a prompt."""
    reward: code_sections.Rewards | None = None
    """The default for every agent: one, or a list to sum. Optional under `mopd`."""
    include: list[Location] = []
    """Further files or patterns that the job's code needs."""
    requirements: code_sections.Requirements = []
    """Packages for the job's code: a list for pip, or a `.txt` file."""
    secrets: code_sections.Secrets = []
    """Names of variables that the job's code needs."""
    agents: dict[Name, sections.Agent] = {}
    """What is particular to the rows of each agent."""
    algorithm: sections.AlgorithmSettings = {}
    """A preset's name, by default `grpo`, or `{name, ...}` with its settings."""
    teachers: dict[Name, sections.Teacher] = {}
    """For `mopd`, by alias. A group goes to the one named as its agent."""
    default_teacher: str | None = None
    """The alias for any other agent. A sole teacher is the default."""
    strict: bool = False
    """Refuses an agent that has no teacher of its name."""
    share_teachers: bool = True
    """Aliases of one checkpoint share a loaded model."""
    sampling: sections.Sampling = sections.Sampling()
    """How samples are drawn for training."""
    train: sections.Train = sections.Train()
    """Batches and the optimizer."""
    eval: Eval | None = None
    """Evaluations before training, after it, and in between."""
    checkpoint: sections.Checkpoint = sections.Checkpoint()
    """When checkpoints are written."""
    rollout: sections.Rollout = sections.Rollout()
    """The rollout workers."""
    keep_samples: Literal["few", "all"] = "few"
    """`all` writes every sample to `samples.jsonl`."""

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self.algorithm = algorithms.settings_of(self.algorithms[None])
        for name, agent in self.agents.items():
            if agent.algorithm is not None:
                agent.algorithm = algorithms.settings_of(self.algorithms[name])
        distils = any(algorithm.distils for algorithm in self.algorithms.values())
        if distils and not self.teachers:
            raise ValueError("teachers: the opd estimator, which mopd uses, needs at least one")
        if self.teachers and not distils:
            raise ValueError("teachers: have no effect without algorithm: mopd")
        for key in ("strict", "share_teachers"):
            self.refuse_unless(bool(self.teachers), key, "teachers")
        self.router  # noqa: B018 (building it checks default_teacher)
        if self.reward is None and all(source.reasoning_gym for source in self.sources):
            self.reward = [code_sections.Reward(use="reasoning_gym")]
        named = {term.options.get("secret", "") for term in self.terms if ":" not in term.reference}
        if named - {"", *self.secrets}:
            raise ValueError("secrets: must list the name that a reward gives as its secret")
        if not self.trains and self.eval is None:
            self.eval = Eval(
                data=[source.model_copy(update={"weight": None}) for source in self.data],
                rows=_TRIAL_ROWS,
                samples=self.sampling.group_size,
                temperature=self.sampling.temperature,
            )
        return self

    @property
    def trains(self) -> bool:
        return self.train.steps != 0

    @cached_property
    def algorithms(self) -> dict[str | None, Algorithm]:
        """By agent; None holds the default."""
        found: dict[str | None, Algorithm] = {None: self._algorithm("algorithm", self.algorithm)}
        for name, agent in self.agents.items():
            if (own := agent.algorithm) is not None:
                # Settings without a name adjust the job's algorithm.
                given = own if "name" in own else {**self.algorithm, **own}
                found[name] = self._algorithm(f"agents.{name}.algorithm", given)
        return found

    @property
    def router(self) -> Router:
        checkpoints = {alias: (t.path, t.revision) for alias, t in self.teachers.items()}
        return Router(checkpoints, self.default_teacher, self.strict, self.share_teachers)

    def algorithm_for(self, agent: str) -> Algorithm:
        return self.algorithms.get(agent, self.algorithms[None])

    def reward_for(self, agent: str) -> list[Term]:
        """An environment or a program gives a reward itself, so the job's is not added to it."""
        own = self.agent(agent)
        return [part.term for part in own.reward or (not own.scores_itself and self.reward) or ()]

    def is_scored(self, agent: str) -> bool:
        return bool(self.reward_for(agent)) or self.agent(agent).scores_itself

    def agent(self, name: str) -> sections.Agent:
        return self.agents.get(name) or _PLAIN

    def sequence_limit(self, agent: str, prompt: int, max_tokens: int) -> int:
        """The most tokens in one sequence of a sample, before the context has its say."""
        own = self.agent(agent)
        return own.max_length or (
            prompt + own.token_budget(max_tokens) + _ROOM_FOR_OTHERS * own.takes_turns
        )

    def teacher_for(self, agent: str) -> str | None:
        """The alias that scores the agent's groups, if its algorithm has a teacher."""
        return self.router.alias(agent) if self.algorithm_for(agent).distils else None

    def spec(self, teacher: str | None = None) -> ModelSpec:
        """The student, or a teacher: in the student's precision unless it has its own."""
        model = self.model
        source = model if teacher is None else self.teachers[teacher]
        spec = ModelSpec(source.path, source.revision, model.weights_dtype, model.compute_dtype)
        spec = replace(spec, trust_remote_code=source.trust_remote_code)
        if isinstance(source, sections.Teacher):
            return (
                replace(spec, weights_dtype=source.dtype, compute_dtype="auto")
                if source.dtype
                else spec
            )
        lora = Lora(**model.lora.model_dump(), seed=self.seed) if model.lora else None
        return replace(spec, lora=lora)

    @property
    def terms(self) -> list[Term]:
        named = [self.reward, *(agent.reward for agent in self.agents.values())]
        return [part.term for parts in named for part in parts or ()]

    @property
    def eval_sets(self) -> dict[str, data_sections.EvalSet]:
        return self.eval.named if self.eval else {}

    @property
    def sources(self) -> list[Source]:
        return [*self.data, *(s for each in self.eval_sets.values() for s in each.data or ())]

    @property
    def models(self) -> list[sections.Pretrained]:
        return [self.model, *self.teachers.values()]

    @property
    def code(self) -> list[str]:
        """The Python files that the job names."""
        own = [name for a in self.algorithms.values() for name in (a.estimator, a.surrogate)]
        own += [reference for agent in self.agents.values() for reference in agent.references]
        references = [*(term.reference for term in self.terms), *own]
        modules = (reference.rpartition(":")[0] for reference in references)
        return list(dict.fromkeys(module for module in modules if module.endswith(".py")))

    @property
    def files(self) -> list[str]:
        """The data and code that must come with the job."""
        data = (path for source in self.sources for path in source.path)
        return list(dict.fromkeys([*data, *self.code, *self.include]))

    def _algorithm(self, place: str, given: dict[str, Any]) -> Algorithm:
        sampling, train = self.sampling, self.train
        try:
            algorithm = algorithms.resolve(given, train.minibatches, sampling.max_tokens)
            faults = list(
                algorithms.faults(
                    algorithm, sampling.group_size, train.minibatches, train.max_staleness
                )
            )
        except ValidationError as error:
            faults = list(explain(error, [field.name for field in fields(Algorithm)]))
        except ValueError as error:
            faults = [str(error)]
        if faults:
            raise ValueError("\n".join(f"{place}.{fault}" for fault in faults))
        return algorithm


def parse_job(settings: object) -> Job:
    try:
        return Job.model_validate(settings)
    except ValidationError as error:
        found = [*vars(sections).values(), *vars(data_sections).values()]
        models = [Job, *(each for each in found if hasattr(each, "model_fields"))]
        known = [name for model in models for name in model.model_fields]
        raise Refusal("\n".join(explain(error, known, settings))) from None


def _as_written(path: Sequence[str | int], given: Any) -> Iterator[str]:
    """Without the index of a list that the user wrote as a single value."""
    for part in path:
        if isinstance(given, list) and isinstance(part, int):
            given = given[part] if part < len(given) else None
        elif isinstance(part, int):
            continue
        else:
            given = given.get(part) if isinstance(given, dict) else None
        yield str(part)


def explain(error: ValidationError, known: list[str], given: object = None) -> Iterator[str]:
    for fault in error.errors():
        place = ".".join(_as_written(fault["loc"], given))
        if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            key = str(fault["loc"][-1])
            near = difflib.get_close_matches(key.lower(), set(known) - {key}, n=1, cutoff=0.75)
            hint = f"; did you mean {near[0]}?" if near else ""
            hint = " here; it belongs in another section" if key in known else hint
            yield f"{place}: unknown setting{hint}"
        elif fault["type"] == "missing":
            yield f"{place}: is required"
        elif fault["type"] == "value_error":
            # Our own rules start with the name of their setting, or with a quoted value.
            message = str(fault["ctx"]["error"])
            joint = "." if message[0].isalpha() else ": "
            yield f"{place}{joint}{message}" if place else message
        else:
            yield f"{place or 'the job'}: {fault['msg']}, not {fault['input']!r:.80}"
