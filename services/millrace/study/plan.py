"""A study file, and the runs that it asks for."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    StrictInt,
    ValidationError,
    model_validator,
)

from millrace.errors import Refusal
from millrace.job.inputs import digest_of
from millrace.job.schema import Job, explain, parse_job
from millrace.job.section import Name, Section
from millrace.report.comparison import Window
from millrace.report.page import slug
from millrace_client import JobFile, Refused
from millrace_client.jobfile import compose_job, read_settings

ARM = "arm:"  # before an arm's name, it stands for the model that the arm trained

Layer = Annotated[
    dict[str, Any],
    BeforeValidator(lambda v: {"extends": v} if isinstance(v, str) else {} if v is None else v),
]


class StudyFile(Section):
    name: Name
    base: Layer
    arms: Annotated[dict[Name, Layer], Field(min_length=1, max_length=100)]
    seeds: Annotated[
        list[Annotated[StrictInt, Field(ge=0, lt=2**63)]], Field(min_length=1, max_length=100)
    ] = [0, 1, 2]
    window: tuple[PositiveInt, PositiveInt] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds: one stands twice")
        if self.window and self.window[0] > self.window[1]:
            raise ValueError("window: give the first step, and then the last")
        folders = dict.fromkeys(("study.json", "report.html", "table.md", "table.csv"), "a file")
        for name, arm in self.arms.items():
            for key in arm.keys() & {"name", "seed"}:
                raise ValueError(f"arms.{name}.{key}: is set by the study")
            if (other := folders.setdefault(slug(name).lower(), name)) != name:
                raise ValueError(f"arms.{name}: its folder would clash with {other}; rename it")
        return self


@dataclass(frozen=True)
class Trial:
    """One arm with one seed."""

    file: JobFile
    job: Job
    needs: Mapping[str, Trial]  # the earlier ones whose models it uses, by how it names them
    fingerprint: str  # of its settings, its files and what it needs

    @property
    def key(self) -> str:
        return f"{slug(self.job.name)}/seed-{self.job.seed}"

    @property
    def lineage(self) -> list[Trial]:
        """Itself, and all whose models it needs, however indirectly."""
        found = {each.key: each for trial in self.needs.values() for each in trial.lineage}
        return [self, *found.values()]

    def using(self, models: Mapping[str, dict[str, Any]]) -> JobFile:
        """The job, with each `arm:NAME` replaced by the given settings."""

        def bound(model: Any) -> Any:
            spelt = {"path": model} if isinstance(model, str) else model
            return spelt | models[spelt["path"]] if spelt["path"] in models else model

        settings = self.file.settings
        teachers = {name: bound(each) for name, each in settings.get("teachers", {}).items()}
        changed = {"model": bound(settings["model"]), "teachers": teachers}
        return replace(self.file, settings=settings | changed)

    def untrained(self) -> JobFile:
        """The job, with the models that earlier arms start from in place of their results."""
        earlier = {name: trial.untrained() for name, trial in self.needs.items()}
        fields = {"path", "revision"}
        file = self.using(
            {n: parse_job(e.settings).model.model_dump(include=fields) for n, e in earlier.items()}
        )
        files = {name: path for each in earlier.values() for name, path in each.files.items()}
        return replace(file, files=files | file.files)


@dataclass(frozen=True)
class Study:
    name: str
    window: Window | None
    trials: list[Trial]  # seed by seed, so that few models are needed at a time

    def check(self, check: Callable[[JobFile], object]) -> None:
        """Has each arm checked once."""
        for trial in (t for t in self.trials if t.job.seed == self.trials[0].job.seed):
            with _about(trial.job.name):
                check(trial.untrained())


def load_study(path: Path, overrides: Sequence[str] = (), send_models: bool = False) -> Study:
    """The overrides change the base job, under the arms."""
    written = {"name": path.stem} | read_settings(path, kind="study")
    try:
        study = StudyFile.model_validate(written)
    except ValidationError as error:
        faults = explain(error, list(StudyFile.model_fields), written)
        raise Refusal("\n".join(f"{path}: {fault}" for fault in faults)) from None
    for override in (each for each in overrides if each.partition("=")[0] in ("seed", "name")):
        raise Refusal(f"--set {override}: the study file sets the seeds and the names")
    trials: dict[int, dict[str, Trial]] = {seed: {} for seed in study.seeds}
    for name, layer in study.arms.items():
        with _about(name):
            file = compose_job(path, study.base, overrides, layer | {"name": name}, send_models)
            digests = {each: digest_of(found) for each, found in file.files.items()}
            for seed, earlier in trials.items():
                seeded = replace(file, settings=file.settings | {"seed": seed})
                earlier[ARM + name] = trial = _trial(seeded, digests, earlier)
            if study.window and 0 < (steps := trial.job.train.steps or 0) < study.window[1]:
                raise Refusal(f"has {steps} steps, but the window ends at {study.window[1]}")
    ordered = [trial for of_seed in trials.values() for trial in of_seed.values()]
    return Study(study.name, Window(*study.window) if study.window else None, ordered)


def _trial(file: JobFile, digests: Mapping[str, str], earlier: Mapping[str, Trial]) -> Trial:
    job, needs = parse_job(file.settings), {}
    for name in (model.path for model in job.models if model.path.startswith(ARM)):
        if name not in earlier or not earlier[name].job.trains:
            raise Refusal(f"{name} must name an arm that trains, and that stands above this one")
        needs[name] = earlier[name]
    identity = [file.settings, digests, [trial.fingerprint for trial in needs.values()]]
    fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Trial(file, job, needs, fingerprint)


@contextmanager
def _about(arm: str) -> Iterator[None]:
    try:
        yield
    except (Refusal, Refused) as error:
        raise Refusal(f"arm {arm}: {error}") from None
