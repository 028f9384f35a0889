"""The figures of a comparison: each is taken for every run, and then pooled over an arm's seeds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from millrace.report.comparison import Comparison, Window, quarter
from millrace.report.run import Run, Values

TITLES = {
    "reward": "Reward",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "reference_kl": "KL to the reference",
    "teacher_kl": "KL to the teacher",
    "sampler_kl": "Sampler KL",
    "clip_fraction": "Clip fraction",
    "gate": "SAPO gate",
    "with_teacher": "Share with a teacher",
    "entropy": "Entropy",
    "length": "Completion tokens",
    "staleness": "Staleness",
    "seconds": "Step time (s)",
}
_TOTALS = {
    "seconds": "Wall time (s)",
    "tokens": "Tokens trained",
    "trained_samples": "Samples in batches",
    "dropped_samples": "Samples dropped",
    "unscored_samples": "Samples unscored",
    "non_finite": "Non-finite steps",
}
_ROUNDING_NOISE = 1e-9  # a sampler KL below this has no meaningful growth


class Figure(NamedTuple):
    mean: float
    spread: float | None  # the unbiased standard deviation; None for one run
    runs: int


@dataclass(frozen=True)
class Row:
    title: str
    figures: list[Figure | None]  # one an arm
    outcome: bool = False  # whether arms are judged by it


def shown_metrics(comparison: Comparison) -> dict[str, str]:
    """`with_teacher` says something only under SDPO."""
    sdpo = any(a.teaches_itself for run in comparison.runs for a in run.job.algorithms.values())
    return {key: title for key, title in TITLES.items() if sdpo or key != "with_teacher"}


def results(comparison: Comparison) -> list[Row]:
    """Over the window, from the runs that reached its end. A row that no arm has is left out."""
    window = comparison.window

    def row(title: str, measure: Callable[[Run], float], outcome: bool = False) -> Row:
        def whole(run: Run) -> float:
            return measure(run) if run.steps >= window.last or not run.job.trains else math.nan

        return _row(comparison, title, whole, outcome)

    def rows() -> Iterator[Row]:
        for key, title in shown_metrics(comparison).items():
            yield row(title, partial(_mean, key, window), key == "reward")
            for name in comparison.evaluations if key == "reward" else ():
                yield row(f"{name}, before", partial(_evaluation, name, False))
                yield row(f"{name}, after", partial(_evaluation, name, True), True)
            if key == "sampler_kl":
                yield row("Sampler KL drift (%)", partial(_drift, window))
        yield row("Samples a second", partial(_throughput, window))

    return [each for each in rows() if any(each.figures)]


def totals(comparison: Comparison) -> list[Row]:
    """Over all steps of all runs, for each run."""
    rows = [_row(comparison, "Steps", lambda run: run.steps)]
    rows += [_row(comparison, title, partial(_total, key)) for key, title in _TOTALS.items()]
    rows.append(_row(comparison, "Steps without signal", lambda run: run.lacks.total()))
    return [row for row in rows if any(row.figures)]


def drift_windows(window: Window) -> tuple[Window, Window]:
    """The first and the last quarter of the steps up to the window's end."""
    size = quarter(window.last)
    return Window(1, size), Window(window.last - size + 1, window.last)


def pool(values: Values) -> Figure | None:
    if not (known := values[np.isfinite(values)]).size:
        return None
    spread = float(known.std(ddof=1)) if known.size > 1 else None
    return Figure(float(known.mean()), spread, known.size)


def _row(
    comparison: Comparison, title: str, measure: Callable[[Run], float], outcome: bool = False
) -> Row:
    figures = [pool(np.array([measure(run) for run in arm.runs], float)) for arm in comparison.arms]
    return Row(title, figures, outcome)


def _mean(key: str, window: Window, run: Run) -> float:
    return figure.mean if (figure := pool(run.between(key, *window))) else math.nan


def _total(key: str, run: Run) -> float:
    values = run.metrics[key]
    return math.nan if np.isnan(values).all() else float(np.nansum(values))


def _evaluation(title: str, trained: bool, run: Run) -> float:
    rewards = run.evaluations.get(title, {})
    step = max(rewards, default=0) if trained else 0
    return rewards.get(step, math.nan) if bool(step) == trained else math.nan


def _drift(window: Window, run: Run) -> float:
    first, last = (_mean("sampler_kl", each, run) for each in drift_windows(window))
    return 100 * (last / first - 1) if first > _ROUNDING_NOISE and window.last > 1 else math.nan


def _throughput(window: Window, run: Run) -> float:
    return _mean("trained_samples", window, run) / (_mean("seconds", window, run) or math.nan)
