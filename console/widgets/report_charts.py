"""A report's charts in characters: intervals, overlaid distributions and where the time went."""

import math
from collections.abc import Sequence

from console.widgets.axes import round_up, tick
from console.widgets.canvas import Line, Part, runs, width_of, wrapped
from console.widgets.plot import GUTTER, MARKERS, SOLID, PlotLine, draw
from engine_bridge.support.display import milliseconds, number
from recipes.reports.content.figures import change
from recipes.reports.document import FIRST_ARM, Chart, IntervalChart, Plot, StackedBars

_CLASS_STYLES = ("decode", "prefill", "stall", "muted")
_ARM_STYLES = ("arm-a", "arm-b", "arm-c", "arm-d")
_TONES = {"plain": "", "good": "ok", "bad": "failure", "warn": "pressure", "dim": "muted"}
_FILLS = "█▓▒░"
_PLOT_ROWS = 9
_LABEL = 20
_WIDEST_CHANGE = 1.0  # a larger one is drawn at the edge, so that it does not flatten the rest


def chart_lines(chart: Chart, width: int) -> list[Line]:
    match chart:
        case Plot():
            body = _plot(chart, width)
        case IntervalChart():
            body = _intervals(chart, width)
        case StackedBars():
            body = _bars(chart, width)
    unit = f" · {chart.y_label}" if isinstance(chart, Plot) else ""
    return [[(chart.title, "bold"), (unit, "muted")], *body]


def side_by_side(charts: Sequence[list[Line]], width: int) -> list[Line]:
    rows: list[Line] = []
    for y in range(max(map(len, charts))):
        lines = [chart[y] if y < len(chart) else () for chart in charts]
        rows.append([part for line in lines for part in (*line, " " * (width - width_of(line)))])
    return rows


def arm_style(place: int) -> str:
    return _ARM_STYLES[place % len(_ARM_STYLES)]


def _plot(plot: Plot, width: int) -> list[Line]:
    points = [point for series in plot.series for point in series.points]
    if not points:
        return []
    xs = [*plot.x_ticks, *(x for x, _ in points)]
    left, right = min(xs), max(xs)
    heights = [y for _, y in points if y > 0] or [1.0]
    low, top = min(heights), round_up(max(heights))
    logarithmic = plot.log_y and top > 8 * low

    def across(x: float) -> float:
        return (x - left) / ((right - left) or 1)

    def up(y: float) -> float:
        return math.log(max(y, low) / low) / math.log(top / low) if logarithmic else y / top

    traces, legend = [], list[Part]()
    for place, series in enumerate(plot.series):
        is_arm = series.colour >= FIRST_ARM
        style = arm_style(series.colour - FIRST_ARM) if is_arm else _CLASS_STYLES[series.colour]
        marker = MARKERS[(place + (not series.joined)) % len(MARKERS)]
        placed = [(across(x), up(y)) for x, y in series.points]
        # Only one curve is a line, so that it shows between the points of one that lies on it.
        traces.append(PlotLine(placed, style, marker, series.joined and marker == SOLID))
        legend.append((f"{marker}\u00a0{series.name}   ", style))
    middle = math.sqrt(low * top) if logarithmic else top / 2
    bottom = number(low) if logarithmic else "0"
    labels = {0: tick(top), _PLOT_ROWS // 2: tick(middle), _PLOT_ROWS - 1: bottom}
    shown = [trace for trace in traces if trace.points]
    rows = draw(
        shown, width, _PLOT_ROWS, labels, [across(x) for x in plot.marks if left <= x <= right]
    )
    ticks = plot.x_ticks or {x: tick(x) for x in (left, (left + right) / 2, right)}
    axis = _axis({across(x): name for x, name in ticks.items()}, width - GUTTER)
    notes = plot.x_label + ", log scale" * logarithmic
    return [*rows, [" " * GUTTER, (axis, "muted")], *wrapped([*legend, (notes, "muted")], width)]


def _axis(ticks: dict[float, str], width: int) -> str:
    line = ""
    for place, name in sorted(ticks.items()):
        start = min(max(round(place * width - len(name) / 2), 0), width - len(name))
        if start > len(line) or not line:
            line = line.ljust(start) + name
    return line


def _intervals(chart: IntervalChart, width: int) -> list[Line]:
    ends = [
        abs(end) for each in chart.intervals for end in (each.change, each.low, each.high) if end
    ]
    reach = min(round_up(max(ends, default=0.01)), _WIDEST_CHANGE)
    half = (width - _LABEL - 10) // 2

    def place(value: float) -> int:
        return half + round(min(max(value / reach, -1), 1) * half)

    lines: list[Line] = []
    for each in chart.intervals:
        style, cells = _TONES[each.tone], [(" ", "")] * (2 * half + 1)
        cells[half] = ("│", "faint")
        if each.low is not None and each.high is not None:
            for x in range(place(each.low), place(each.high) + 1):
                cells[x] = ("┼" if x == half else "─", style)
        cells[place(each.change)] = ("»" if each.change > reach else "●", style)
        figure = (change(each.change).rjust(8), style)
        lines.append([each.label[: _LABEL - 1].ljust(_LABEL), *runs(cells), figure])
    ticks = {0.0: f"-{tick(reach * 100)}%", 0.5: "0", 1.0: f"+{tick(reach * 100)}%"}
    return [*lines, [" " * _LABEL, (_axis(ticks, 2 * half + 1), "muted")]]


def _bars(chart: StackedBars, width: int) -> list[Line]:
    longest = max(map(sum, chart.bars.values())) or 1.0
    room = width - _LABEL - 10
    looks = list(zip(_FILLS, _CLASS_STYLES, strict=True))
    lines: list[Line] = []
    for name, times in chart.bars.items():
        parts = zip(looks, times, strict=False)
        filled = [(fill * round(ms / longest * room), style) for (fill, style), ms in parts]
        lines.append([name[: _LABEL - 1].ljust(_LABEL), *filled, f" {milliseconds(sum(times))}"])
    named = zip(looks, chart.parts, strict=False)
    legend = [(f"{fill}\u00a0{name}   ", style) for (fill, style), name in named]
    return [*lines, *wrapped(legend, width)]
