"""One run, read from a job folder or from the record of one."""

import json
import math
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millrace.errors import Refusal, describe
from millrace.job.folder import JobFolder, Status
from millrace.job.provenance import Provenance
from millrace.job.schema import Job
from millrace.job.signal import lack_of_signal

Line = dict[str, Any]
Values = NDArray[np.float64]

_SAMPLES, _TAIL_BYTES, _MAX_AGENTS = 4, 2**20, 8
_KEYS = (
    *("step", "seconds", "reward", "loss", "grad_norm", "entropy", "length", "staleness"),
    *("reference_kl", "teacher_kl", "sampler_kl", "clip_fraction", "gate", "with_teacher"),
    *("tokens", "unscored_samples", "trained_samples", "dropped_samples", "non_finite"),
)


@dataclass(frozen=True)
class Run:
    path: Path
    job: Job
    status: Status
    provenance: Provenance
    metrics: Mapping[str, Values] = field(repr=False)  # a value a step, NaN where it has none
    evaluations: Mapping[str, Mapping[int, float]]  # the reward by title and step
    lacks: Counter[str]  # steps with nothing to learn from, by cause
    early: list[Line]
    late: list[Line]

    @property
    def steps(self) -> int:
        return int(self.metrics["step"].max(initial=0))

    def between(self, key: str, first: int, last: int) -> Values:
        steps = self.metrics["step"]
        return self.metrics[key][(first <= steps) & (steps <= last)]


def read_run(path: Path, status: Status | None = None) -> Run:
    """The job may be running. `status` stands in for the folder's own."""
    if not (path / "job.yaml").is_file():
        raise Refusal(f"{path} is not a job folder, the record of a job, or a study's folder")
    folder = JobFolder(path)
    job = folder.job() if folder.holds_job else folder.written_job()
    status = status or (
        folder.status() if (path / "status.json").exists() else Status(state="done")
    )
    file = path / "metrics.jsonl"
    try:
        metrics, lacks = _metrics(job, _lines(file))
        evaluations = _evaluations(_lines(file := path / "evals.jsonl"))
        early = list(islice(_lines(file := path / "samples.jsonl"), _SAMPLES))
        late = [line for line in deque(_lines(file, _TAIL_BYTES), _SAMPLES) if line not in early]
        written = file.read_bytes() if (file := path / "provenance.json").exists() else "{}"
        provenance = Provenance.model_validate_json(written)
    except (OSError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise Refusal(f"{file} is damaged: {describe(error)}") from None
    return Run(path, job, status, provenance, metrics, evaluations, lacks, early, late)


def _metrics(job: Job, lines: Iterable[Line]) -> tuple[dict[str, Values], Counter[str]]:
    """As columns, so that a long job takes little memory."""
    columns = {key: array("d") for key in _KEYS}
    lacks = Counter[str]()
    size = job.sampling.group_size
    for line in lines:
        broken = line.get("skipped_updates") or line.get("loss", 0) is None
        line |= {
            "step": int(line["step"]),
            "trained_samples": size * line.get("trained_groups", job.train.groups_per_step),
            "dropped_samples": size
            * sum(line.get(f"{k}_groups", 0) for k in ("filtered", "failed")),
            "non_finite": bool(broken),
        }
        for key, column in columns.items():
            value = line.get(key)
            column.append(value if value is not None and math.isfinite(value) else math.nan)
        if lack := lack_of_signal(job, line):
            lacks[lack] += 1
    return {key: np.array(column) for key, column in columns.items()}, lacks


def _evaluations(lines: Iterable[Line]) -> dict[str, dict[int, float]]:
    """Each set, and each agent of a set that has a few."""
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for line in lines:
        name = line.get("set", "default")
        title = "Evaluation" if name == "default" else f"Evaluation of {name}"
        rewards = {title: line.get("reward")}
        agents = [key for key in line if key.startswith("agent/") and key.endswith("/unscored")]
        for scope in (key.removesuffix("/unscored") for key in agents):
            if 1 < len(agents) <= _MAX_AGENTS:
                rewards[f"{title}, {scope.replace('/', ' ', 1)}"] = line.get(f"{scope}/reward")
        for key, reward in rewards.items():
            if reward is not None and math.isfinite(reward):
                found[key][int(line["step"])] = reward
    return dict(found)


def _lines(path: Path, tail: int | None = None) -> Iterator[Line]:
    """All, or those in the last `tail` bytes. One that is still being written is left out."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if skipping := tail and path.stat().st_size > tail:
            file.seek(-(tail or 0), 2)
            file.readline()
        for number, text in enumerate(file, 1):
            try:
                yield dict(json.loads(text))
            except ValueError, TypeError, RecursionError:
                if text.endswith(b"\n") and text.strip():
                    place = "near its end" if skipping else f"line {number}"
                    raise Refusal(f"{path}, {place}: not a JSON object") from None
