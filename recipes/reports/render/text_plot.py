"""Lines and points in characters. Only this module calls plotext."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from recipes.reports.render.axes import LABEL_WIDTH, round_up, tick_label
from recipes.reports.render.lines import Line

GUTTER = LABEL_WIDTH + 1  # the width of the y axis with its labels

# Markers tell curves apart without colour. SOLID stands for a line of braille dots.
MARKERS = SOLID, DOTTED, *_ = ("⠒", "•", "×", "+", "o", "*")

_COLOURED = re.compile(r"(?:\x1b\[38;5;(\d+)m)?([^\x1b]*)\x1b\[0m")
_FIRST_COLOUR = 16  # plotext paints in stand-in colours from here up, which become our styles
_RULE_STYLE = "accent"
_ONE_FIGURE = threading.Lock()  # plotext draws on a global


class PlotLine(NamedTuple):
    points: Sequence[tuple[float, float]]  # from 0 to 1, across and up
    style: str
    marker: str
    joined: bool


class Curve(NamedTuple):
    values: Sequence[float | None]  # evenly spaced; None leaves a hole
    style: str
    marker: str = SOLID
    joined: bool = True  # a line, or else points


def keep_peaks(values: Sequence[float | None], count: int) -> list[float | None]:
    """Downsample to at most `count` values, keeping the maximum of each group."""
    if len(values) <= count:
        return list(values)
    edges = pairwise(len(values) * index // count for index in range(count + 1))
    return [max((v for v in values[a:b] if v is not None), default=None) for a, b in edges]


def plot_curves(
    curves: Sequence[Curve],
    width: int,
    height: int,
    *,
    top: float | None = None,
    label: Callable[[float], str] = tick_label,
    marks: Sequence[float] = (),
) -> list[Line]:
    """Curves over time, on a scale from zero. A later curve covers an earlier one."""
    known = [value for curve in curves for value in curve.values if value is not None]
    top = top or round_up(max(known, default=0))
    lines = []
    for curve in curves:
        values = keep_peaks(curve.values, (width - GUTTER) * (2 if curve.marker == SOLID else 1))
        across = max(len(values) - 1, 1)
        for _, segment in groupby(enumerate(values), lambda p: not curve.joined or p[1] is None):  # noqa: B023
            if points := [(x / across, min(y / top, 1)) for x, y in segment if y is not None]:
                lines.append(PlotLine(points, curve.style, curve.marker, curve.joined))
    labels = {height - 1: "0", 0: label(top)} if known else {}
    if known and height >= 5:
        labels[height // 2] = label(top / 2)  # where there is no middle row, half lies on its edge
    return plot_lines(lines, width, height, labels, marks)


def plot_lines(
    lines: Sequence[PlotLine],
    width: int,
    height: int,
    labels: Mapping[int, str],
    marks: Sequence[float] = (),
    levels: Sequence[float] = (),
) -> list[Line]:
    """`height` rows, with `labels` by row. `marks` are vertical rules, and `levels` horizontal."""
    if width - GUTTER < 4 or height < 1:
        return []
    styles = dict.fromkeys([_RULE_STYLE, *(line.style for line in lines)])
    colours = {style: colour for colour, style in enumerate(styles, _FIRST_COLOUR)}
    rows = [""] * height
    if lines or marks:
        rows = _build(lines, colours, width - GUTTER, height, marks, levels)
    style_of = {str(colour): style for style, colour in colours.items()}
    return [
        [
            *y_axis(labels.get(y)),
            *((text, style_of.get(colour, "")) for colour, text in _COLOURED.findall(row)),
        ]
        for y, row in enumerate(rows[:height])
    ]


def y_axis(label: str | None) -> Line:
    """One row of the y axis. A label that would shift its row is left out."""
    label = label if label and len(label) <= LABEL_WIDTH else ""
    return [(label.rjust(LABEL_WIDTH), "muted"), ("┤" if label else "│", "faint")]


def _build(
    lines: Sequence[PlotLine],
    colours: Mapping[str, int],
    width: int,
    height: int,
    marks: Sequence[float],
    levels: Sequence[float],
) -> list[str]:
    import plotext  # only now, to keep it out of the console's first paint

    with _ONE_FIGURE:
        plotext.clear_figure()
        plotext.limit_size(False, False)
        plotext.plot_size(width, height)
        plotext.theme("clear")
        plotext.frame(False)
        plotext.xticks([])
        plotext.yticks([])
        plotext.xlim(0, 1)
        plotext.ylim(0, 1)
        for points, style, marker, joined in lines:
            (plotext.plot if joined else plotext.scatter)(
                [x for x, _ in points],
                [y for _, y in points],
                marker="braille" if marker == SOLID else marker,
                color=colours[style],
            )
        for place in marks:
            plotext.vertical_line(place, colours[_RULE_STYLE])
        for place in levels:
            plotext.horizontal_line(place, colours[_RULE_STYLE])
        return str(plotext.build()).split("\n")
