"""What is plotted: for each arm, the mean and the spread of its seeds."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from millrace.report.comparison import Comparison
from millrace.report.run import Run, Values
from millrace.report.table import shown_metrics

MAX_POINTS = 200
Trace = tuple[Values, Values, Values]  # a run's steps, the wall time at each, and its values


class Curve(NamedTuple):
    arm: int
    label: str
    x: Values
    mean: Values
    spread: Values


class Plot(NamedTuple):
    x_title: str
    y_title: str
    curves: list[Curve]
    outcome: bool


def plots(comparison: Comparison) -> Iterator[Plot]:
    """Rewards by step and by wall time, and then the rest by step."""
    longest = max(np.nansum(run.metrics["seconds"]) for run in comparison.runs)
    unit, seconds = ("h", 3600) if longest > 18_000 else ("min", 60) if longest > 600 else ("s", 1)
    readers: dict[str, Callable[[Run], Trace]] = {
        title: partial(_evaluation, title) for title in comparison.evaluations
    }
    metrics = {title: partial(_metric, key) for key, title in shown_metrics(comparison).items()}
    outcomes = {"Reward": metrics.pop("Reward")} | readers
    for title, read in (outcomes | metrics).items():
        by_step, by_time = [], []
        for index, arm in enumerate(comparison.arms):
            if pooled := _pooled([read(run) for run in arm.runs]):
                steps, times, mean, spread = pooled
                by_step.append(Curve(index, arm.label, steps, mean, spread))
                by_time.append(Curve(index, arm.label, times / seconds, mean, spread))
        if by_step and (title in outcomes or any(curve.mean.any() for curve in by_step)):
            yield Plot("Step", title, by_step, title in outcomes)
        if by_time and title in outcomes:
            yield Plot(f"Wall time ({unit})", title, by_time, True)


def _metric(key: str, run: Run) -> Trace:
    return run.metrics["step"], np.nancumsum(run.metrics["seconds"]), run.metrics[key]


def _evaluation(title: str, run: Run) -> Trace:
    rewards, (trained, times, _) = run.evaluations.get(title, {}), _metric("seconds", run)
    steps = np.array(list(rewards), float)
    return (
        steps,
        np.interp(steps, np.r_[0, trained], np.r_[0, times]),
        np.array([*rewards.values()]),
    )


def _pooled(traces: Sequence[Trace]) -> tuple[Values, Values, Values, Values] | None:
    """Steps, times, means and spreads. In a long run, neighbouring steps are averaged first."""
    known = [[each[np.isfinite(trace[2])] for each in trace] for trace in traces]
    if not (steps := np.unique(np.concatenate([trace[0] for trace in known]))).size:
        return None
    width = math.ceil(steps.size / MAX_POINTS)
    size = math.ceil(steps.size / width)
    binned = np.full((3, len(known), size), np.nan)
    for index, trace in enumerate(known):
        bins = np.searchsorted(steps, trace[0]) // width
        held = (counts := np.bincount(bins, minlength=size)) > 0
        for part, values in enumerate(trace):
            binned[part, index, held] = np.bincount(bins, values, size)[held] / counts[held]
    x, times, mean = np.nanmean(binned, axis=1)
    runs = np.isfinite(binned[2]).sum(axis=0)
    return x, times, mean, np.sqrt(np.nansum((binned[2] - mean) ** 2, 0) / np.maximum(runs - 1, 1))
