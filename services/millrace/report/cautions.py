"""What a reader must know before trusting a comparison."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from millrace.report.comparison import Comparison
from millrace.report.run import Run
from millrace.report.table import Figure, Row

_BUDGETS: dict[str, Callable[[Run], int]] = {
    "steps": lambda run: run.steps if run.status.state == "done" else run.status.steps,
    "samples a step": lambda run: run.job.train.groups_per_step * run.job.sampling.group_size,
    "tokens allowed a sample": lambda run: run.job.sampling.max_tokens,
}


def cautions(comparison: Comparison, rows: Sequence[Row]) -> list[str]:
    found = [f"These runs have no record: {', '.join(comparison.missing)}."] * bool(
        comparison.missing
    )
    for arm in comparison.arms:
        seeds: dict[str, list[str]] = {}
        for run in arm.runs:
            for text in _about_run(run, comparison.window.last):
                seeds.setdefault(text, []).append(str(run.job.seed))
        for text, each in seeds.items():
            name = f"{arm.label} (seed{'s' * (len(each) > 1)} {', '.join(each)})"
            found.append(f"{name if len(comparison.runs) > 1 else 'The job'} {text}")
        if len({run.job.seed for run in arm.runs}) < len(arm.runs):
            found.append(f"Runs of {arm.label} share a seed, so their spread is too small.")
    if len(comparison.arms) > 1:
        found += [*_budgets(comparison), *_noise(comparison, rows)]
    if len(comparison.setups) > 1:
        found.append("The runs did not all have the same versions and hardware.")
    return found


def _about_run(run: Run, needed: int) -> Iterator[str]:
    status = run.status
    if status.state != "done":
        state = {"failed": "failed", "refused": "was refused", "cancelled": "was cancelled"}
        cause = f" {status.error.strip().splitlines()[-1]:.300}" if status.error else ""
        where = f"at step {run.steps} of {status.steps}"
        yield f"{state.get(status.state, f'is {status.state}')} {where}.{cause}"
    if run.job.trains and run.steps < needed:
        yield f"did not reach step {needed}, and is left out of the results."
    if broken := int(run.metrics["non_finite"].sum()):
        yield f"had a loss or gradient that was not finite in {broken} of {run.steps} steps."
    for cause, steps in run.lacks.items():
        if 2 * steps >= run.steps:
            yield f"had {steps} of {run.steps} steps in which {cause}."


def _budgets(comparison: Comparison) -> Iterator[str]:
    def dropped(run: Run) -> int:
        return int(np.nansum(run.metrics["dropped_samples"]))

    for what, measure in (_BUDGETS | {"samples drawn and then dropped": dropped}).items():
        amounts = {arm.label: max(map(measure, arm.runs)) for arm in comparison.arms}
        if len(set(amounts.values())) > 1:
            each = ", ".join(f"{label} {amount:,}" for label, amount in amounts.items())
            yield f"Budgets differ in {what}: {each}."
    for arm in comparison.arms:
        paths = dict.fromkeys(model.path for model in arm.runs[0].job.models)
        if earlier := [path for path in paths if path.startswith(("arm:", "job:"))]:
            used = " and ".join(earlier)
            yield f"Budgets differ: that of {arm.label} leaves out the training of {used}."


def _noise(comparison: Comparison, rows: Sequence[Row]) -> Iterator[str]:
    labels = [arm.label for arm in comparison.arms]
    if lone := [arm.label for arm in comparison.arms if len(arm.runs) == 1]:
        yield f"With one seed, a difference cannot be told from chance: {', '.join(lone)}."
    for row in (row for row in rows if row.outcome):
        alike = _alike({n: f for n, f in zip(labels, row.figures, strict=True) if f and f.runs > 1})
        if alike == [labels] and len(labels) > 2:
            yield f"{row.title}: every difference is within the spread of the seeds."
        elif alike:
            named = "; ".join(f"{', '.join(names[:-1])} and {names[-1]}" for names in alike)
            yield f"{row.title}: the difference is within the spread of the seeds for {named}."


def _alike(figures: Mapping[str, Figure]) -> list[list[str]]:
    """The largest sets of arms whose bands all overlap. They meet where one of the bands begins."""
    bands = {n: (f.mean - (f.spread or 0), f.mean + (f.spread or 0)) for n, f in figures.items()}
    meeting = {
        start: [name for name, (low, high) in bands.items() if low <= start <= high]
        for start, _ in bands.values()
    }.values()
    return [s for s in meeting if len(s) > 1 and not any(set(s) < set(o) for o in meeting)]
