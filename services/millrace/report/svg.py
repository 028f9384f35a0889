"""A plot as SVG. leather draws one in milliseconds, so the learner can do so between two jobs."""

from functools import lru_cache
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import leather
import numpy as np

from millrace.report.curves import Curve, Plot
from millrace.report.run import Values
from millrace.report.text import one_line

_WIDTH, _HEIGHT, _FEW_POINTS, _LARGEST = 460, 300, 15, 1e15
# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes do that in print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("none", "7 2", "2 2", "8 2 2 2")

leather.theme.background_color, leather.theme.margin = "#fff", 0.04
leather.theme.tick_color, leather.theme.axis_title_gap = "#e8e8e8", 8
leather.theme.label_color = leather.theme.legend_color = leather.theme.axis_title_color = "#222"
leather.theme.legend_bubble_size = 20
for _part in ("legend", "axis_title", "tick"):
    for _key, _value in (
        ("family", "Helvetica, Arial, sans-serif"),
        ("size", 13),
        ("char_width", 7),
    ):
        setattr(leather.theme, f"{_part}_font_{_key}", _value)


def draw(plot: Plot) -> str:
    """A whole SVG document, which can also stand inside HTML."""
    chart, curves = leather.Chart(), plot.curves
    chart.set_x_scale(_scale(0, max(4.0 * (plot.x_title == "Step"), *(c.x.max() for c in curves))))
    low, high = (
        min((c.mean - c.spread).min() for c in curves),
        max((c.mean + c.spread).max() for c in curves),
    )
    chart.set_y_scale(_scale(*np.clip([low, high], -_LARGEST, _LARGEST)))
    chart.add_x_axis(tick_formatter=_tick, name=plot.x_title)
    chart.add_y_axis(tick_formatter=_tick, name=one_line(plot.y_title, 36))
    for curve in curves:
        name = one_line(curve.label, 44)
        chart.add_series(leather.Series([(0, 0)], name=name), _Band(curve))
    height = _HEIGHT + 18 * (sum(len(curve.label[:44]) + 8 for curve in curves) // 56)
    root = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", width=str(_WIDTH))
    root.attrib |= {"height": str(height), "viewBox": f"0 0 {_WIDTH} {height}"}
    SubElement(root, "title").text = one_line(f"{plot.y_title} by {plot.x_title.lower()}")
    root.append(chart.to_svg_group(_WIDTH, height))
    return tostring(root, encoding="unicode")


@lru_cache(maxsize=4)
def _scale(low: float, high: float) -> Any:
    """A flat curve gets some room around it."""
    room = max(abs(low), abs(high)) / 10 or 1.0
    flat = high - low < room / 1000
    return leather.Linear(float(low - flat * room * bool(low)), float(high + flat * room))


def _tick(value: Any, *_: int) -> str:
    return f"{float(value) + 0:g}"


class _Band(leather.Line):
    """A mean, in a band of one standard deviation either way."""

    def __init__(self, curve: Curve) -> None:
        self._curve, self._colour = curve, _COLOURS[curve.arm % len(_COLOURS)]
        self._stroke = {"fill": "none", "stroke": self._colour, "stroke-width": "1.8"}
        self._stroke["stroke-dasharray"] = _DASHES[curve.arm % len(_DASHES)]
        super().__init__(self._colour)

    def to_svg(self, width: int, height: int, x_scale: Any, y_scale: Any, *_: object) -> Element:
        curve, group = self._curve, Element("g")
        xs = _placed(curve.x, x_scale, 0, width)
        low, mean, high = (
            _placed(curve.mean + k * curve.spread, y_scale, height, 0) for k in (-1, 0, 1)
        )
        if curve.spread.any():
            outline = _points(np.r_[xs, xs[::-1]], np.r_[low, high[::-1]])
            SubElement(group, "polygon", points=outline, fill=self._colour, opacity="0.15")
        SubElement(group, "polyline", self._stroke, points=_points(xs, mean))
        for x, y in zip(xs, mean, strict=True) if len(xs) <= _FEW_POINTS else ():
            SubElement(group, "circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r="2.5", fill=self._colour)
        return group

    def legend_to_svg(self, series: Any, palette: Any) -> list[tuple[Element, int]]:
        ((item, width),) = super().legend_to_svg(series, palette)
        item[0] = Element("polyline", self._stroke, points="0,-4 20,-4")
        return [(item, width)]


def _placed(values: Values, scale: Any, start: int, end: int) -> Values:
    ticks = scale.ticks()
    return np.interp(values, [float(ticks[0]), float(ticks[-1])], [start, end])


def _points(xs: Values, ys: Values) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))
