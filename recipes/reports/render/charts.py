"""The geometry of the HTML report's charts: shapes in pixels, which the template draws as SVG."""

from dataclasses import dataclass, field

from engine_bridge.support.display import milliseconds
from recipes.reports.content.figures import change
from recipes.reports.document import (
    FIRST_ARM,
    Chart,
    IntervalChart,
    Plot,
    StackedBars,
)
from recipes.reports.render.axes import Axis, tick_label

WIDTH = 480
_ROW = 22
_ARM_COLOURS = 6
# A change beyond this is drawn at the edge, so that one outlier does not flatten the rest.
_WIDEST_CHANGE = 1.0


@dataclass(frozen=True)
class Shape:
    """An SVG element."""

    tag: str
    attributes: dict[str, str | float]
    text: str = ""


@dataclass
class Drawing:
    title: str
    height: int
    shapes: list[Shape] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)  # a class and its name

    def add(self, tag: str, style: str, text: str = "", **at: str | float) -> None:
        rounded = {k: round(v, 1) if isinstance(v, float) else v for k, v in at.items()}
        self.shapes.append(Shape(tag, {"class": style, **rounded}, text))


def _colour(place: int) -> str:
    return f"c{place if place < FIRST_ARM else FIRST_ARM + (place - FIRST_ARM) % _ARM_COLOURS}"


def _short(label: str) -> str:
    return label if len(label) <= 22 else label[:21] + "…"


def draw(chart: Chart) -> Drawing:
    match chart:
        case Plot():
            return _plot(chart)
        case IntervalChart():
            return _intervals(chart)
        case StackedBars():
            return _bars(chart)


def _plot(plot: Plot) -> Drawing:
    left, right, top, bottom = 48, WIDTH - 16, 10, 200
    points = [point for series in plot.series for point in series.points]
    x = Axis([*(x for x, _ in points), *plot.marks], left, right, plot.log_x)
    y = Axis([*(y for _, y in points), *plot.levels], bottom, top, plot.log_y)
    if plot.x_ticks:
        x.low, x.high = min(plot.x_ticks), max(plot.x_ticks)
    scale = ", log scale" if y.log else ""
    drawing = Drawing(f"{plot.title} ({plot.y_label}{scale})", bottom + 38)
    for tick in y.ticks:
        drawing.add("line", "grid", x1=left, x2=right, y1=y(tick), y2=y(tick))
        drawing.add("text", "end", tick_label(tick), x=left - 6, y=y(tick) + 4)
    for tick, name in (plot.x_ticks or {tick: tick_label(tick) for tick in x.ticks}).items():
        drawing.add("line", "grid", x1=x(tick), x2=x(tick), y1=top, y2=bottom)
        drawing.add("text", "middle", name, x=x(tick), y=bottom + 16)
    drawing.add("text", "middle", plot.x_label, x=(left + right) / 2, y=bottom + 33)
    for at, name in plot.marks.items():
        drawing.add("line", "mark", name, x1=x(at), x2=x(at), y1=top, y2=bottom)
    for at, name in plot.levels.items():
        drawing.add("line", "mark", name, x1=left, x2=right, y1=y(at), y2=y(at))
    for series in plot.series:
        colour = _colour(series.colour)
        drawing.legend.append((colour, series.name))
        if series.joined and len(series.points) > 1:
            path = " ".join(f"{x(across):.1f},{y(up):.1f}" for across, up in series.points)
            # Dashes keep an arm visible where it lies exactly on another.
            dash = max(0, series.colour - FIRST_ARM) % 3
            drawing.add("polyline", f"{colour} dash{dash}", series.name, points=path)
        else:
            radius = 2.5 if len(series.points) > 1 else 5
            for across, up in series.points:
                drawing.add("circle", colour, cx=x(across), cy=y(up), r=radius)
    return drawing


def _intervals(chart: IntervalChart) -> Drawing:
    left, right, bottom = 140, WIDTH - 64, _ROW * len(chart.intervals) + 4
    ends = [end for each in chart.intervals for end in (each.change, each.low, each.high) if end]
    x = Axis([-0.01, 0.01, *(min(end, _WIDEST_CHANGE) for end in ends)], left, right)
    drawing = Drawing(chart.title, bottom + 22)
    for tick in x.ticks:
        drawing.add("line", "grid" if tick else "zero", x1=x(tick), x2=x(tick), y1=0, y2=bottom)
        drawing.add(
            "text", "middle", f"{tick * 100:+g}%" if tick else "0", x=x(tick), y=bottom + 16
        )
    for index, each in enumerate(chart.intervals):
        y = _ROW * index + 13
        drawing.add("text", "end", _short(each.label), x=left - 10, y=y + 4)
        if each.low is not None and each.high is not None:
            drawing.add("line", f"span {each.tone}", x1=x(each.low), x2=x(each.high), y1=y, y2=y)
        drawing.add("circle", each.tone, cx=x(each.change), cy=y, r=4)
        beyond = "» " if each.change > x.high else ""
        drawing.add("text", f"end {each.tone}", beyond + change(each.change), x=WIDTH - 2, y=y + 4)
    return drawing


def _bars(chart: StackedBars) -> Drawing:
    left, right = 140, WIDTH - 64
    longest = max(map(sum, chart.bars.values())) or 1.0
    drawing = Drawing(chart.title, (_ROW + 8) * len(chart.bars))
    drawing.legend = [(_colour(place), part) for place, part in enumerate(chart.parts)]
    for index, (label, times) in enumerate(chart.bars.items()):
        x, y = float(left), (_ROW + 8) * index + 4
        drawing.add("text", "end", _short(label), x=left - 10, y=y + 15)
        for (colour, part), time in zip(drawing.legend, times, strict=True):
            width = (right - left) * time / longest
            tip = f"{part}: {milliseconds(time)}"
            drawing.add("rect", colour, tip, x=x, y=y, width=width, height=_ROW)
            x += width
        drawing.add("text", "", milliseconds(sum(times)), x=x + 6, y=y + 15)
    return drawing
