"""Runs sorted into arms, and the window of steps over which those are compared."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from millrace.errors import Refusal, describe
from millrace.report.run import Run, read_run

_LABELS = {"name", "seed"}


class Window(NamedTuple):
    first: int
    last: int


class Index(BaseModel):
    """study.json, by which a study's folder can be reported on alone."""

    name: str
    command: str
    window: Window | None
    runs: list[str]


@dataclass(frozen=True)
class Arm:
    """Runs that differ in nothing but their seed."""

    label: str
    runs: list[Run]


@dataclass(frozen=True)
class Comparison:
    title: str
    arms: list[Arm]
    window: Window
    command: str | None = None  # of the study
    missing: Sequence[str] = ()  # the study's runs that have no record

    @property
    def runs(self) -> list[Run]:
        return [run for arm in self.arms for run in arm.runs]

    @property
    def evaluations(self) -> list[str]:
        return list(dict.fromkeys(title for run in self.runs for title in run.evaluations))

    @property
    def setups(self) -> dict[str, list[Run]]:
        """The runs by their versions and hardware."""
        found: dict[str, list[Run]] = {}
        for run in self.runs:
            parts = [*map(" ".join, run.provenance.versions.items()), run.provenance.hardware]
            found.setdefault(", ".join(parts) or "not recorded", []).append(run)
        return found

    def differences(self) -> dict[str, list[str]]:
        """Each setting or file that is not the same in all arms, with its value in each."""
        firsts = [arm.runs[0] for arm in self.arms]
        dumps = [
            [
                run.job.model_dump(mode="json", exclude=_LABELS, exclude_defaults=short)
                for short in (True, False)
            ]
            for run in firsts
        ]
        paths = dict.fromkeys(path for short, _ in dumps for path in _leaves(short))
        found = {".".join(path): [_value(each, path) for each in dumps] for path in sorted(paths)}
        for name in dict.fromkeys(name for run in firsts for name in run.provenance.inputs):
            digests = [run.provenance.inputs.get(name, "")[:12] for run in firsts]
            if len(set(digests) - {""}) > 1:
                found[f"SHA-256 of {name}"] = digests
        return {name: values for name, values in found.items() if len(set(values)) > 1}


def compare(
    runs: Sequence[Run],
    window: Window | None = None,
    index: Index | None = None,
    missing: Sequence[str] = (),
) -> Comparison:
    """The window defaults to the last quarter of the steps that every finished run has."""
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        settings = [run.job.model_dump(mode="json", exclude=_LABELS), run.provenance.inputs]
        groups.setdefault((run.job.name, json.dumps(settings, sort_keys=True)), []).append(run)
    names, seen, arms = Counter(name for name, _ in groups), Counter[str](), []
    for (name, _), members in groups.items():
        seen[name] += 1
        arms.append(Arm(f"{name} ({seen[name]})" if names[name] > 1 else name, members))
    finished = (run.steps for run in runs if run.steps and run.status.state == "done")
    last = min(finished, default=max(run.steps for run in runs))
    window = window or (index and index.window) or Window(last - quarter(last) + 1, last)
    title = ", ".join(names)
    title = index.name if index else title if len(names) == 1 or len(title) < 60 else "Comparison"
    return Comparison(title, arms, window, index.command if index else None, missing)


def compare_folders(paths: Sequence[Path], window: Window | None = None) -> Comparison:
    """Each is a job folder, the record of a job, or a study's folder."""
    folders, missing, index = dict[Path, Path](), [], None
    for path in paths:
        if not (file := path / "study.json").is_file():
            folders.setdefault(path.resolve(), path)
            continue
        try:
            index = Index.model_validate_json(file.read_bytes())
        except ValueError as error:
            raise Refusal(f"{file} is damaged: {describe(error)}") from None
        missing += [name for name in index.runs if not (path / name).is_dir()]
        folders |= {(path / n).resolve(): path / n for n in index.runs if (path / n).is_dir()}
    if not (runs := [read_run(folder) for folder in folders.values()]):
        raise Refusal(f"{paths[0]} holds no finished run yet")
    if window and window.last > (most := max(run.steps for run in runs)):
        raise Refusal(f"--window ends at step {window.last}, but the longest run has {most}")
    return compare(runs, window, index if len(paths) == 1 else None, missing)


def quarter(steps: int) -> int:
    return math.ceil(steps / 4)


def _leaves(settings: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, value in settings.items():
        inner = _leaves(value) if value and isinstance(value, dict) else [()]
        yield from ((key, *path) for path in inner)


def _value(dumps: Sequence[Any], path: Sequence[str]) -> str:
    """From the first dump that has it, so that a list is shown without its items' defaults."""
    for value in dumps:
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return ""
