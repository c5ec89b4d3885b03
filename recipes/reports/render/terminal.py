"""Reports for a terminal, as rich renderables that fit the width they are given."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from engine_bridge.support.display import printable
from recipes.reports.content.results import result_report
from recipes.reports.document import (
    SIMULATED,
    Block,
    Bullets,
    Command,
    Phrase,
    Plot,
    Report,
    Table,
)
from recipes.reports.render.axes import Axis, tick_label
from recipes.results.runs import RunResult

_STYLES = {"plain": "", "good": "green", "bad": "red", "warn": "yellow", "dim": "dim"}
_GAP = 2
_FOLDED = 12  # the least that a name is folded to
_PLOT_LINES = 16
_PLOT_COLUMNS = 100
_MARKERS = ("o", "+", "x", "·", *"ABCDEF")
_COLOURS = ("cyan", "orange", "red", "gray", "blue", "magenta", "green", "orange", "red", "cyan")


def render_result(result: RunResult) -> RenderableType:
    report = result_report(result)
    if result.run_id is None:
        return render_report(report)
    return render_report(report, more=f"More: stepdeck show {result.run_id} [--cell NAME] [--all]")


def render_report(report: Report, *, detail: bool = False, more: str = "") -> RenderableType:
    """`more` tells the reader how to get the sections that `detail` would add."""
    parts: list[RenderableType] = [Text(printable(report.title), "bold")]
    if report.facts:
        parts.append(_text(Phrase(" · ".join(report.facts), "dim")))
    if report.simulated:
        parts.append(_text(Phrase(SIMULATED, "warn")))
    for section in report.sections:
        if (detail or not section.detail) and (blocks := list(_blocks(section.blocks))):
            parts += ["", Text(printable(section.title), "bold underline"), *blocks[1:]]
    if more and not detail and any(section.detail for section in report.sections):
        parts += ["", _text(Phrase(more, "dim"))]
    return Group(*parts, *_blocks(report.conclusion))


def _blocks(blocks: list[Block]) -> Iterator[RenderableType]:
    """Each block that a terminal shows, after an empty line."""
    for block in blocks:
        match block:
            case Phrase():
                yield from ("", _text(block))
            case Command():
                yield from ("", _Unbroken(Text(printable(block.text), "bold")))
            case Bullets():
                grid = RichTable.grid(padding=(0, 1))
                grid.add_column(no_wrap=True)
                grid.add_column(overflow="fold")
                for item in block.items:
                    grid.add_row("•", _text(item))
                yield from ("", grid)
            case Table():
                yield from ("", _FittedTable(block))
            case Plot(essential=True):
                yield from ("", _FittedPlot(block))


def _text(phrase: Phrase) -> Text:
    return Text(printable(phrase.text), _STYLES[phrase.tone])


@dataclass
class _Unbroken:
    """A command, continued with a backslash where it is too long, so that it can be pasted."""

    text: Text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = self.text.wrap(console, max(20, options.max_width - 4), overflow="fold")
        for index, line in enumerate(lines):
            yield Text.assemble("  ", line, "\\" if index < len(lines) - 1 else "")


@dataclass
class _FittedTable:
    """Drops spare columns and folds names before it would cut a figure."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = self.table.columns
        titles = [Text(printable(column.title)) for column in columns]
        rows = [[_text(phrase) for phrase in row] for row in self.table.phrases()]
        widths = self._widths(titles, rows, options.max_width)
        first, *rest = widths
        # What is still too wide goes on in another table, under the same row names.
        while True:
            page, room = [first], options.max_width - widths[first]
            while rest and (len(page) == 1 or widths[rest[0]] + _GAP <= room):
                room -= widths[rest[0]] + _GAP
                page.append(rest.pop(0))
            drawn = RichTable(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
            )
            for i in page:
                side: JustifyMethod = "right" if columns[i].numeric else "left"
                drawn.add_column(titles[i], justify=side, overflow="fold", width=widths[i])
            for row in rows:
                drawn.add_row(*(row[i] for i in page))
            yield drawn
            if not rest:
                return
            yield ""

    def _widths(self, titles: list[Text], rows: list[list[Text]], room: int) -> dict[int, int]:
        """Of the columns that stay. Titles fold first, then words between them, then long words."""
        columns, places = self.table.columns, range(len(titles))
        cells = [[row[i].plain for row in rows] for i in places]
        heads = [min(_longest_word([title.plain]), _FOLDED) for title in titles]
        whole = [max([heads[i], *map(cell_len, cells[i])]) for i in places]
        words = [
            whole[i] if columns[i].numeric else max(heads[i], _longest_word(cells[i]))
            for i in places
        ]
        least = [words[i] if columns[i].numeric else min(words[i], 2 * _FOLDED) for i in places]
        widths = {i: max(whole[i], titles[i].cell_len) for i in places}

        def too_wide() -> bool:
            return sum(widths.values()) + _GAP * (len(widths) - 1) > room

        for i in reversed(places):
            if columns[i].spare and sum(whole[k] + _GAP for k in widths) - _GAP > room:
                del widths[i]
        for floors in (
            whole,
            [max(w, min(n, _FOLDED)) for w, n in zip(words, whole, strict=True)],
            least,
        ):
            while too_wide() and (
                slack := {i: w - floors[i] for i, w in widths.items() if w > floors[i]}
            ):
                widths[max(slack, key=slack.__getitem__)] -= 1
        return widths


def _longest_word(texts: list[str]) -> int:
    return max((cell_len(word) for text in texts for word in text.split()), default=1)


@dataclass
class _FittedPlot:
    plot: Plot

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield plot_text(self.plot, min(options.max_width, _PLOT_COLUMNS))


def plot_text(plot: Plot, width: int) -> Text:
    """The plot in characters, with a marker for each series so that it needs no colour."""
    import plotext

    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(width, _PLOT_LINES)
    points = [point for series in plot.series for point in series.points]
    x = Axis([*(x for x, _ in points), *plot.marks], 0, 1, plot.log_x)
    y = Axis([*(y for _, y in points), *plot.levels], 0, 1, plot.log_y)
    plotext.xlim(0, 1)
    plotext.ylim(0, 1)
    plotext.xticks(list(map(x, x.ticks)), list(map(tick_label, x.ticks)))
    plotext.yticks(list(map(y, y.ticks)), list(map(tick_label, y.ticks)))
    for at in plot.marks:
        plotext.vertical_line(x(at), "gray")
    for at in plot.levels:
        plotext.horizontal_line(y(at), "gray")
    legend = []
    for series in plot.series:
        marker, colour = (each[series.colour % len(each)] for each in (_MARKERS, _COLOURS))
        if series.points:
            across, up = zip(*series.points, strict=True)
            plotext.scatter(list(map(x, across)), list(map(y, up)), marker=marker, color=colour)
            legend.append(f"{marker} {printable(series.name).removeprefix(f'{marker} ')}")
    plotext.xlabel(printable(plot.x_label))
    drawn = Text.from_ansi(plotext.build().rstrip("\n"), no_wrap=True)
    heading = printable(f"{plot.title}: {plot.y_label}")
    return Text("\n").join([Text(heading), drawn, Text("   ".join(legend))])
