"""Tables as text. What users and models wrote stays text, whatever reads it next."""

import csv
import io
import math
import re
from collections.abc import Sequence

from tabulate import tabulate

from millrace.report.table import Figure, Row
from millrace_client.terminal import plain

_SMALL, _LARGE = 1e-3, 1e12


def shortened(text: str, limit: int) -> str:
    """With control characters spelt out, and without the two that XML forbids."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"
    return re.sub("[\ufffe\uffff]", "\ufffd", plain(text))


def one_line(text: str, limit: int = 2000) -> str:
    return shortened(" ".join(text.split()), limit)


def cell(figure: Figure | None) -> str:
    """The mean to three significant digits, and the spread to the same decimal place."""
    if figure is None:
        return "\N{EN DASH}"
    mean, spread, _ = figure
    if not spread and not mean % 1 and mean != 1 and abs(mean) < _LARGE:  # a count
        return f"{mean:z,.0f}"
    shown = [mean] if spread is None else [mean, spread]
    power = math.floor(math.log10(size := max(map(abs, shown))))
    if not _SMALL <= size < _LARGE:
        digits = " ± ".join(f"{value / 10.0**power:z.2f}" for value in shown)
        return f"{digits}e{power}" if spread is None else f"({digits})e{power}"
    places = 3 if size == 1 else max(0, 2 - power)
    return " ± ".join(f"{value:z,.{places}f}" for value in shown)


def as_plain(labels: Sequence[str], rows: Sequence[Row]) -> str:
    return _tabulated(
        [one_line(each) for each in labels], rows, [one_line(r.title) for r in rows], "simple"
    )


def as_markdown(labels: Sequence[str], rows: Sequence[Row]) -> str:
    return _tabulated(
        [escaped(each) for each in labels], rows, [escaped(r.title) for r in rows], "pipe"
    )


def escaped(text: str) -> str:
    """For Markdown, at the start of a line or in a cell."""
    marks = (
        r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )|:(?=//)|(?<=www)\."
    )
    return re.sub(marks, r"\\\g<0>", one_line(text))


def as_csv(labels: Sequence[str], rows: Sequence[Row]) -> str:
    """A line for each arm and figure, at full precision."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["arm", "figure", "mean", "std", "runs"])
    for index, label in enumerate(labels):
        for row in rows:
            if figure := row.figures[index]:
                writer.writerow([_inert(label), _inert(row.title), *figure])
    return text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, and may split cells at , or ;."""
    return re.sub(r"(^|[,;] ?)(?=\"?[-=+@])", r"\1'", one_line(text))


def _tabulated(labels: list[str], rows: Sequence[Row], titles: list[str], style: str) -> str:
    body = [[title, *map(cell, row.figures)] for title, row in zip(titles, rows, strict=True)]
    sides = ["left", *["right"] * len(labels)] if body else None
    return tabulate(body, ["", *labels], style, disable_numparse=True, colalign=sides)
