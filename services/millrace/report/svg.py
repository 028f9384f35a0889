"""A plot as SVG. leather draws one in milliseconds, so the learner can do so between two jobs."""

from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import leather
import numpy as np

from millrace.report.curves import Curve, Plot
from millrace.report.run import Values
from millrace.report.text import one_line

_WIDTH, _HEIGHT, _FEW_POINTS, _LARGEST = 460, 280, 15, 1e15
_FONT, _INK = "Helvetica, Arial, sans-serif", "#222"
# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes do that in print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("none", "7 2", "2 2", "8 2 2 2")

leather.theme.background_color, leather.theme.margin = "#fff", 0.03
leather.theme.tick_color, leather.theme.axis_title_gap = "#e8e8e8", 13
leather.theme.label_color = leather.theme.axis_title_color = _INK
leather.theme.tick_font_family = leather.theme.axis_title_font_family = _FONT
leather.theme.tick_font_size = leather.theme.axis_title_font_size = 13


def draw(plot: Plot) -> str:
    """A whole SVG document, which can also stand inside HTML."""
    chart, curves = leather.Chart(), plot.curves
    right = max(4.0 if plot.x_title == "Step" else 0.0, *(curve.x.max() for curve in curves))
    edges = np.concatenate([curve.mean + k * curve.spread for curve in curves for k in (-1, 1)])
    share = plot.outcome and all(0 <= c.mean.min() <= c.mean.max() <= 1 for c in curves)
    low, high = np.clip([edges.min(), edges.max()], *(0, 1) if share else (-_LARGEST, _LARGEST))
    chart.set_x_scale(across := _scale(0, right))
    chart.set_y_scale(up := _scale(low, high))
    chart.add_x_axis(tick_formatter=partial(_tick, across), name=plot.x_title)
    chart.add_y_axis(tick_formatter=partial(_tick, up), name=one_line(plot.y_title, 36))
    chart.add_series(leather.Series([(0, float(low))]), _Bands(curves))
    legend, height = _legend(curves)
    root = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", width=str(_WIDTH))
    root.attrib |= {"height": str(height), "viewBox": f"0 0 {_WIDTH} {height}"}
    SubElement(root, "title").text = one_line(f"{plot.y_title} by {plot.x_title.lower()}")
    SubElement(root, "rect", width="100%", height="100%", fill="#fff")
    root.extend([chart.to_svg_group(_WIDTH, _HEIGHT), legend])
    return tostring(root, encoding="unicode")


def _legend(curves: Sequence[Curve]) -> tuple[Element, int]:
    """Under the plot, and the height of both."""
    group = Element("g", {"font-family": _FONT, "font-size": "13", "fill": _INK})
    x, y = 24, _HEIGHT + 8
    for curve in curves:
        width = 48 + 7 * len(label := one_line(curve.label, 50))
        if x + width > _WIDTH and x > 24:
            x, y = 24, y + 18
        SubElement(group, "polyline", _stroke(curve), points=f"{x},{y - 4} {x + 24},{y - 4}")
        SubElement(group, "text", x=str(x + 30), y=str(y)).text = label
        x += width
    return group, y + 10


def _stroke(curve: Curve) -> dict[str, str]:
    colour, dashes = _COLOURS[curve.arm % len(_COLOURS)], _DASHES[curve.arm % len(_DASHES)]
    return {"fill": "none", "stroke": colour, "stroke-width": "1.8", "stroke-dasharray": dashes}


@lru_cache(maxsize=4)
def _scale(low: float, high: float) -> Any:
    """A flat curve gets some room around it."""
    room = max(abs(low), abs(high)) / 10 or 1.0
    flat = high - low < room / 1000
    return leather.Linear(float(low - flat * room * bool(low)), float(high + flat * room))


def _tick(scale: Any, value: Decimal, *_: int) -> str:
    """All ticks of an axis have the same number of decimals."""
    first, second = scale.ticks()[:2]
    places = max(0, -(second - first).normalize().as_tuple().exponent)
    return (
        f"{float(value):z,.{places}f}" if places < 6 and abs(value) < 1e7 else f"{float(value):zg}"
    )


class _Bands(leather.Line):
    """Each mean, in a band of one standard deviation either way."""

    def __init__(self, curves: Sequence[Curve]) -> None:
        self._curves = curves

    def to_svg(self, width: int, height: int, x_scale: Any, y_scale: Any, *_: object) -> Element:
        group = Element("g")
        for curve in self._curves:
            xs, colour = _placed(curve.x, x_scale, 0, width), _stroke(curve)["stroke"]
            low, mean, high = (
                _placed(curve.mean + k * curve.spread, y_scale, height, 0) for k in (-1, 0, 1)
            )
            if curve.spread.any():
                outline = _points(np.r_[xs, xs[::-1]], np.r_[low, high[::-1]])
                group.insert(0, Element("polygon", points=outline, fill=colour, opacity="0.15"))
            SubElement(group, "polyline", _stroke(curve), points=_points(xs, mean))
            for x, y in zip(xs, mean, strict=True) if len(xs) <= _FEW_POINTS else ():
                SubElement(group, "circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r="2.5", fill=colour)
        return group


def _placed(values: Values, scale: Any, start: int, end: int) -> Values:
    ticks = scale.ticks()
    return np.interp(values, [float(ticks[0]), float(ticks[-1])], [start, end])


def _points(xs: Values, ys: Values) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))
