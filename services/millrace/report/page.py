"""A report, and the forms in which it is written."""

import io
import logging
import os
import re
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from ruamel.yaml import YAML

from millrace.errors import describe
from millrace.job.folder import Attempt, Status
from millrace.report import svg, table, text
from millrace.report.cautions import cautions
from millrace.report.comparison import Arm, Comparison, compare
from millrace.report.curves import Plot, plots
from millrace.report.run import read_run

log = logging.getLogger(__name__)

POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"


class Report:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.labels = comparison, [arm.label for arm in comparison.arms]
        self.results, self.totals = table.results(comparison), table.totals(comparison)
        self.cautions = cautions(comparison, self.results)

    @property
    def caption(self) -> str:
        window = self.comparison.window
        if not window.last:
            return "No step has been trained."
        early, late = table.drift_windows(window)
        seeds = sorted({len(arm.runs) for arm in self.comparison.arms})
        pooled = f", ± the standard deviation over {' or '.join(map(str, seeds))} seeds"
        return (
            f"Means over steps {window.first} to {window.last}{pooled * (seeds != [1])}. "
            "Evaluations are before the first step and at the end of the run. "
            f"The drift compares steps {late.first} to {late.last} with steps 1 to {early.last}."
        )

    @cached_property
    def plots(self) -> list[tuple[Plot, str]]:
        return [(plot, svg.draw(plot)) for plot in plots(self.comparison)]

    def html(self) -> str:
        runs = self.comparison.runs
        root = os.path.commonpath([run.path.absolute().parent for run in runs])
        return _template().render(report=self, comparison=self.comparison, policy=POLICY, root=root)

    def markdown(self) -> str:
        table = text.as_markdown(self.labels, self.results + self.totals)
        notes = "".join(f"- {text.escaped(caution)}\n" for caution in self.cautions)
        return f"{table}\n\n{self._legend}\n\n{notes}".rstrip() + "\n"

    def csv(self) -> str:
        return text.as_csv(self.labels, self.results + self.totals)

    def plain(self) -> str:
        table = text.as_plain(self.labels, self.results + self.totals)
        notes = (f"note: {text.one_line(caution)}" for caution in self.cautions)
        return "\n".join([table, "", self._legend, *notes])

    def write_plots(self, folder: Path) -> None:
        """As `reward-by-step.svg`, `reward-by-time.svg` and so on."""
        folder.mkdir(parents=True, exist_ok=True)
        names: list[str] = []
        for plot, picture in self.plots:
            name = f"{slug(plot.y_title.lower())}-by-{'step' if plot.x_title == 'Step' else 'time'}"
            names.append(name)
            again = f"-{names.count(name)}" * (names.count(name) > 1)
            (folder / f"{name}{again}.svg").write_text(picture + "\n", encoding="utf-8")

    @property
    def _legend(self) -> str:
        return self.caption + " From the row Steps on, figures are totals of a run."


def job_report(path: Path, status: Status | None = None) -> str:
    return Report(compare([read_run(path, status)])).html()


def leave_report(attempt: Attempt, status: Status) -> None:
    """Writes the folder's report.html, for a job that has that status. It never raises."""
    try:
        attempt.write("report.html", job_report(attempt.folder.path, status))
    except Exception as error:
        log.warning("report.html was not written: %s", describe(error))


def slug(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "run"


def _job_file(arm: Arm) -> str:
    YAML().dump(arm.runs[0].job.model_dump(mode="json"), written := io.StringIO())
    return written.getvalue()


def _shown(value: Any) -> Any:
    return value if isinstance(value, Markup) else text.shortened(str(value), 10**6)


@cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(
        loader=loader, autoescape=True, finalize=_shown, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= {"cell": text.cell, "shortened": text.shortened, "job_file": _job_file}
    pages.filters |= {"slug": slug, "relative": os.path.relpath}
    return pages.get_template("page.html")
