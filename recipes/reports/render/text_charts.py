"""A report's charts in characters, for the console, a plain terminal and Markdown."""

from itertools import cycle

from engine_bridge.support.display import milliseconds
from recipes.reports.document import PART_COLOURS, Chart, IntervalChart, Plot, StackedBars
from recipes.reports.render.axes import Axis, change_axis, plot_axes
from recipes.reports.render.lines import Line, Part, join_cells, sized, wrapped
from recipes.reports.render.palette import TONE_COLOURS
from recipes.reports.render.text_plot import GUTTER, MARKERS, SOLID, PlotLine, plot_lines
from recipes.results.figures import change

WIDEST_CHART = 100

_FILLS = "█▓▒░"
_PLOT_ROWS = 9
_ESSENTIAL_PLOT_ROWS = 13
_LEAST_LABEL = 20  # the width of a row's name
_FIGURE = 10  # the width of the figure at a row's end


def chart_lines(chart: Chart, width: int) -> list[Line]:
    match chart:
        case Plot():
            return _plot(chart, width)
        case IntervalChart():
            return [[(chart.title, "bold")], *_intervals(chart, width)]
        case StackedBars():
            return [[(chart.title, "bold")], *_bars(chart, width)]


def _plot(plot: Plot, width: int) -> list[Line]:
    x, y = plot_axes(plot, (0, 1), (0, 1))
    height = plot.rows or (_ESSENTIAL_PLOT_ROWS if plot.essential else _PLOT_ROWS)
    # Only a first series is drawn as a line, so that it shows between the points that lie on it.
    markers = cycle(MARKERS if plot.series and plot.series[0].joined else MARKERS[1:])
    lines, legend = [], list[Part]()
    for series in plot.series:
        marker = series.marker or next(markers)
        if points := [(x(across), y(up)) for across, up in series.points]:
            lines.append(PlotLine(points, series.colour, marker, series.joined and marker == SOLID))
            name = series.name.removeprefix(f"{marker} ")
            legend.append((f"{marker}\u00a0{name}   ", series.colour))
    labels = {round((1 - y(tick)) * (height - 1)): name for tick, name in y.labels.items()}
    marks, levels = list(map(x, plot.marks)), list(map(y, plot.levels))
    return [
        [(plot.title, "bold"), (f" · {plot.y_label}{', log scale' if y.log else ''}", "muted")],
        *plot_lines(lines, width, height, labels, marks, levels),
        _x_labels(x, GUTTER, width - GUTTER),
        *wrapped([*legend, (plot.x_label + (", log scale" if x.log else ""), "muted")], width),
    ]


def _x_labels(x: Axis, indent: int, width: int) -> Line:
    """Each tick's label under its place, less those that would touch the one before."""
    line = ""
    for tick, name in sorted(x.labels.items()):
        start = min(max(round(x(tick) * (width - 1)) - len(name) // 2, 0), width - len(name))
        if start > len(line) or not line:
            line = line.ljust(start) + name
    return [" " * indent, (line, "muted")]


def _intervals(chart: IntervalChart, width: int) -> list[Line]:
    indent = _label_width([each.label for each in chart.intervals], width)
    x, room = change_axis(chart, (0, 1)), max(width - indent - _FIGURE, 1)

    def place(value: float) -> int:
        return round(x(value) * (room - 1))

    lines: list[Line] = []
    for each in chart.intervals:
        style, cells = TONE_COLOURS[each.tone], [(" ", "")] * room
        cells[place(0)] = ("│", "faint")
        if each.low is not None and each.high is not None:
            for at in range(place(each.low), place(each.high) + 1):
                cells[at] = ("┼" if at == place(0) else "─", style)
        cells[place(each.change)] = ("»" if each.change > x.high else "●", style)
        figure = f"{change(each.change):>8}", style
        lines.append([_label(each.label, indent), *join_cells(cells), figure])
    return [*lines, _x_labels(x, indent, room)]


def _bars(chart: StackedBars, width: int) -> list[Line]:
    indent = _label_width(list(chart.bars), width)
    longest, room = max(map(sum, chart.bars.values())) or 1.0, width - indent - _FIGURE
    looks = list(zip(_FILLS, PART_COLOURS, strict=True))
    lines: list[Line] = []
    for name, times in chart.bars.items():
        parts = zip(looks, times, strict=False)
        filled = [(fill * round(ms / longest * room), style) for (fill, style), ms in parts]
        lines.append([_label(name, indent), *filled, f" {milliseconds(sum(times))}"])
    named = zip(looks, chart.parts, strict=False)
    legend = [(f"{fill}\u00a0{name}   ", style) for (fill, style), name in named]
    return [*lines, *wrapped(legend, width)]


def _label_width(names: list[str], width: int) -> int:
    """Names may take two fifths of a chart."""
    return max(_LEAST_LABEL, min(max(map(len, names), default=0) + 1, 2 * width // 5))


def _label(name: str, width: int) -> str:
    return sized(name, width - 1) + " "
