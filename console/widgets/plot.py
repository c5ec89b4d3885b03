"""Line charts, drawn by plotext."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from console.widgets.axes import round_up, tick
from console.widgets.canvas import Line

GUTTER = 6

# Beside colour, the marker tells one curve from another. Each is how a legend shows it.
MARKERS = SOLID, DOTTED, *_ = ("⠒", "•", "×", "+", "o", "*")

_COLOURED = re.compile(r"(?:\x1b\[38;5;(\d+)m)?([^\x1b]*)\x1b\[0m")
_MARK_COLOUR = 16  # plotext paints in stand-in colours from here up, which become our styles
_ONE_FIGURE = threading.Lock()  # plotext draws on a global

Point = tuple[float, float]


class PlotLine(NamedTuple):
    points: Sequence[Point]  # from 0 to 1, across and up
    style: str
    marker: str
    joined: bool


class Curve(NamedTuple):
    values: Sequence[float | None]  # evenly spaced; None leaves a hole
    style: str
    marker: str = SOLID
    joined: bool = True  # a line, or else points


def keep_peaks(values: Sequence[float | None], count: int) -> list[float | None]:
    """At most `count` values, each the largest of those that it stands for."""
    if len(values) <= count:
        return list(values)
    edges = pairwise(len(values) * index // count for index in range(count + 1))
    return [max((v for v in values[a:b] if v is not None), default=None) for a, b in edges]


def plot(
    curves: Sequence[Curve],
    width: int,
    height: int,
    *,
    top: float | None = None,
    label: Callable[[float], str] = tick,
    marks: Sequence[float] = (),
) -> list[Line]:
    """Curves over time, on a scale from zero. A later curve covers an earlier one."""
    known = [value for curve in curves for value in curve.values if value is not None]
    top = top or round_up(max(known, default=0))
    traces = []
    for curve in curves:
        values = keep_peaks(curve.values, (width - GUTTER) * (2 if curve.marker == SOLID else 1))
        across = max(len(values) - 1, 1)
        for _, stretch in groupby(enumerate(values), lambda p: not curve.joined or p[1] is None):  # noqa: B023
            if points := [(x / across, min(y / top, 1)) for x, y in stretch if y is not None]:
                traces.append(PlotLine(points, curve.style, curve.marker, curve.joined))
    labels = {height - 1: "0", 0: label(top)} if known else {}
    if known and height >= 5:
        labels[height // 2] = label(top / 2)  # where there is no middle row, half lies on its edge
    return draw(traces, width, height, labels, marks)


def draw(
    traces: Sequence[PlotLine],
    width: int,
    height: int,
    labels: Mapping[int, str],
    marks: Sequence[float] = (),
) -> list[Line]:
    """`height` rows, with `labels` by row on the left. `marks` are vertical lines."""
    if width - GUTTER < 4 or height < 1:
        return []
    rows = _build(traces, width - GUTTER, height, marks) if traces or marks else [""] * height
    names = ("accent", *dict.fromkeys(trace.style for trace in traces))
    styles = {str(colour): name for colour, name in enumerate(names, _MARK_COLOUR)}
    return [
        [
            *scale(labels.get(y)),
            *((text, styles.get(colour, "")) for colour, text in _COLOURED.findall(row)),
        ]
        for y, row in enumerate(rows[:height])
    ]


def scale(label: str | None) -> Line:
    return [((label or "").rjust(GUTTER - 1), "muted"), ("┤" if label else "│", "faint")]


def _build(
    traces: Sequence[PlotLine], width: int, height: int, marks: Sequence[float]
) -> list[str]:
    import plotext  # only now, to keep it out of the first paint

    styles = list(dict.fromkeys(trace.style for trace in traces))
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
        for points, style, marker, joined in traces:
            (plotext.plot if joined else plotext.scatter)(
                [x for x, _ in points],
                [y for _, y in points],
                marker="braille" if marker == SOLID else marker,
                color=_MARK_COLOUR + 1 + styles.index(style),
            )
        for place in marks:
            plotext.vertical_line(place, _MARK_COLOUR)
        return str(plotext.build()).split("\n")
