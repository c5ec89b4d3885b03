"""The geometry of the HTML report's charts: shapes in pixels, which the template draws as SVG."""

from dataclasses import dataclass, field

from engine_bridge.support.display import milliseconds
from recipes.reports.document import PART_COLOURS, Chart, IntervalChart, Plot, StackedBars
from recipes.reports.render.axes import change_axis, plot_axes
from recipes.reports.render.palette import TONE_COLOURS
from recipes.results.figures import change

WIDTH = 480
_ROW = 22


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
    legend: list[tuple[str, str]] = field(default_factory=list)  # a colour and its name

    def add(self, tag: str, style: str, text: str = "", **at: str | float) -> None:
        rounded = {k: round(v, 1) if isinstance(v, float) else v for k, v in at.items()}
        self.shapes.append(Shape(tag, {"class": style, **rounded}, text))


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
    x, y = plot_axes(plot, (left, right), (bottom, top))
    scale = ", log scale" if y.log else ""
    drawing = Drawing(f"{plot.title} ({plot.y_label}{scale})", bottom + 38)
    for tick, name in y.labels.items():
        drawing.add("line", "grid", x1=left, x2=right, y1=y(tick), y2=y(tick))
        drawing.add("text", "end", name, x=left - 6, y=y(tick) + 4)
    for tick, name in x.labels.items():
        drawing.add("line", "grid", x1=x(tick), x2=x(tick), y1=top, y2=bottom)
        drawing.add("text", "middle", name, x=x(tick), y=bottom + 16)
    drawing.add("text", "middle", plot.x_label, x=(left + right) / 2, y=bottom + 33)
    for at, name in plot.marks.items():
        drawing.add("line", "mark", name, x1=x(at), x2=x(at), y1=top, y2=bottom)
    for at, name in plot.levels.items():
        drawing.add("line", "mark", name, x1=left, x2=right, y1=y(at), y2=y(at))
    for place, series in enumerate(plot.series):
        colour = series.colour
        drawing.legend.append((colour, series.name))
        if series.joined and len(series.points) > 1:
            path = " ".join(f"{x(across):.1f},{y(up):.1f}" for across, up in series.points)
            # Dashes keep an arm visible where it lies exactly on another.
            dash = place % 3 if colour.startswith("arm-") else 0
            drawing.add("polyline", f"{colour} dash{dash}", series.name, points=path)
        else:
            radius = 2.5 if len(series.points) > 1 else 5
            for across, up in series.points:
                drawing.add("circle", colour, cx=x(across), cy=y(up), r=radius)
    return drawing


def _intervals(chart: IntervalChart) -> Drawing:
    left, right, bottom = 140, WIDTH - 64, _ROW * len(chart.intervals) + 4
    x = change_axis(chart, (left, right))
    drawing = Drawing(chart.title, bottom + 22)
    for tick, name in x.labels.items():
        drawing.add("line", "grid" if tick else "zero", x1=x(tick), x2=x(tick), y1=0, y2=bottom)
        drawing.add("text", "middle", name, x=x(tick), y=bottom + 16)
    for index, each in enumerate(chart.intervals):
        y, colour = _ROW * index + 13, TONE_COLOURS[each.tone]
        drawing.add("text", "end", _short(each.label), x=left - 10, y=y + 4)
        if each.low is not None and each.high is not None:
            drawing.add("line", f"span {colour}", x1=x(each.low), x2=x(each.high), y1=y, y2=y)
        drawing.add("circle", colour, cx=x(each.change), cy=y, r=4)
        beyond = "» " if each.change > x.high else ""
        drawing.add("text", f"end {colour}", beyond + change(each.change), x=WIDTH - 2, y=y + 4)
    return drawing


def _bars(chart: StackedBars) -> Drawing:
    left, right = 140, WIDTH - 64
    longest = max(map(sum, chart.bars.values())) or 1.0
    drawing = Drawing(chart.title, (_ROW + 8) * len(chart.bars))
    drawing.legend = list(zip(PART_COLOURS, chart.parts, strict=False))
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
