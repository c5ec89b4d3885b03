"""A report as scrolling pages: its text as the command line prints it, and its charts too."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import ClassVar, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.segment import Segment
from rich.style import Style
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from console.widgets.canvas import Canvas, to_strip
from recipes.reports.document import Block, Chart, Report
from recipes.reports.render.lines import side_by_side
from recipes.reports.render.terminal import render_blocks, render_report
from recipes.reports.render.text_charts import WIDEST_CHART, chart_lines

_CHART_WIDTH = 64
_TEXT_WIDTH = 150


class PageLayout(NamedTuple):
    strips: list[Strip]
    headings: list[int]  # the rows at which sections begin


class ReportPages(ScrollView, can_focus=True):
    """Scrolls lines that a worker laid out, since a long report takes too long for a key."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "scroll_down", "Scroll", key_display="↑ ↓"),
        Binding("up,k", "scroll_up", "", show=False),
        Binding("n", "section(1)", "Section", key_display="n N"),
        Binding("N", "section(-1)", "", show=False),
        Binding("space", "page_down", "Page down", show=False),
    ]

    shown = PageLayout([], [])

    def show(self, layout: PageLayout) -> None:
        self.shown, self.virtual_size = layout, Size(0, len(layout.strips))
        self.refresh()

    def action_section(self, direction: int) -> None:
        here = self.scroll_offset.y
        beyond = [row for row in self.shown.headings if (row - here) * direction > 0]
        self.scroll_to(y=min(beyond, key=lambda row: abs(row - here), default=here), animate=False)

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        strip = self.shown.strips[y] if y < len(self.shown.strips) else Strip([])
        return strip.adjust_cell_length(self.size.width).apply_style(self.rich_style)

    def on_resize(self) -> None:
        self.post_message(Canvas.Resized())


def lay_out(report: Report, width: int, console: Console, detail: bool) -> PageLayout:
    """The report's lines. Its conclusion comes first, since a screen is read from the top."""
    strips, headings = list(_text(render_report(replace(report, sections=[])), width, console)), [0]
    for section in report.sections:
        if detail or not section.detail:
            headings.append(len(strips) + 1)
            strips += [Strip([]), to_strip([(section.title, "key")], width, Style(), console)]
            strips += _blocks(section.blocks, width, console)
    return PageLayout(strips, headings)


def _blocks(blocks: list[Block], width: int, console: Console) -> Iterator[Strip]:
    for are_charts, alike in groupby(blocks, lambda block: isinstance(block, Chart)):
        if not are_charts:
            yield from _text(Group(*render_blocks(list(alike))), width, console)
            continue
        charts = [block for block in alike if isinstance(block, Chart)]
        per_row = min(max(width // _CHART_WIDTH, 1), len(charts))
        each = min(width // per_row, WIDEST_CHART)
        for start in range(0, len(charts), per_row):
            drawn = [chart_lines(chart, each - 3) for chart in charts[start : start + per_row]]
            for line in ((), *side_by_side(drawn, each)):
                yield to_strip(line, width, Style(), console)


def _text(text: RenderableType, width: int, console: Console) -> Iterator[Strip]:
    options = console.options.update_width(min(width, _TEXT_WIDTH))
    for line in console.render_lines(text, options, pad=False):
        yield Strip(Segment.simplify(line))
