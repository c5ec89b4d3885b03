"""A run's report: verdicts, intervals, distributions and the explanation."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import ClassVar

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from console.screens.base import BACK, DeckScreen
from console.screens.messages import Replay
from console.widgets.canvas import Canvas, to_strip, wrapped
from console.widgets.report_charts import chart_lines, side_by_side
from console.workspace import Workspace
from engine_bridge.protocol.errors import StepdeckError
from recipes.reports.document import Block, Chart, Report, Section
from recipes.reports.results import result_report
from recipes.reports.terminal import render_report

_CHART_WIDTH = 64
_TEXT_WIDTH = 150


class Pages(ScrollView, can_focus=True):
    """Lines that were laid out beforehand, off the screen's thread."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "scroll_down", "Scroll", key_display="↑ ↓"),
        Binding("up,k", "scroll_up", "", show=False),
        Binding("space", "page_down", "Page down", show=False),
    ]

    strips: list[Strip] = []  # noqa: RUF012

    def show(self, strips: list[Strip]) -> None:
        self.strips, self.virtual_size = strips, Size(0, len(strips))
        self.refresh()

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        strip = self.strips[y] if y < len(self.strips) else Strip([])
        return strip.adjust_cell_length(self.size.width).apply_style(self.rich_style)

    def on_resize(self) -> None:
        self.post_message(Canvas.Resized())


class ReportScreen(DeckScreen):
    HELP = (
        "A change counts as better or worse only when its 95% interval clears zero. With many "
        "cells, those that did not pass are opened; `o` opens the rest."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        BACK,
        Binding("o", "open_all", "All sections"),
        Binding("p", "replay", "Replay"),
    ]

    def __init__(
        self, workspace: Workspace, load: Callable[[], Report], run_id: int | None
    ) -> None:
        super().__init__(workspace)
        self._load, self._run_id = load, run_id
        self._report: Report | None = None
        self._detail = False
        self._laid_out: object = None
        self._pages = Pages(classes="page")

    def body(self) -> ComposeResult:
        yield self._pages

    def on_mount(self) -> None:
        def loaded(report: Report) -> None:
            self._report = report

        def failed(error: StepdeckError) -> None:
            self._tell(f"✗ {error}", "failure")

        self._tell("Reading the run…", "muted")
        self.in_background(self._load, loaded, failed)

    def _tell(self, text: str, style: str) -> None:
        width, console = self.app.size.width - 4, self.app.console
        lines = wrapped([(text, style)], width)
        self._pages.show([to_strip(line, width, Style(), console) for line in lines])

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "open_all":
            return self._report is not None and any(s.detail for s in self._report.sections)
        return action != "replay" or self._run_id is not None

    def draw(self) -> None:
        width, console, detail = self._pages.size.width - 2, self.app.console, self._detail
        wanted = (width, self.app.theme, detail)
        if (report := self._report) is None or width < 20 or wanted == self._laid_out:
            return
        self._laid_out = wanted

        def show(strips: list[Strip]) -> None:
            if wanted == self._laid_out:
                self._pages.show(strips)

        self.in_background(lambda: list(lay_out(report, width, console, detail)), show)

    def action_open_all(self) -> None:
        self._detail = not self._detail
        self.redraw()

    def action_replay(self) -> None:
        if self._run_id is not None:
            self.post_message(Replay(self._run_id))


def stored_report(workspace: Workspace, run_id: int) -> ReportScreen:
    def load() -> Report:
        from recipes.reports.stored import run_report

        with workspace.history() as history:
            return run_report(history, run_id, timeline=False)

    return ReportScreen(workspace, load, run_id)


def comparison_report(workspace: Workspace, baseline: int, other: int) -> ReportScreen:
    def load() -> Report:
        from recipes.analysis.result import compare_results
        from recipes.runner.stored import load_result

        with workspace.history() as history:
            results = [load_result(history, run_id) for run_id in (baseline, other)]
        return result_report(compare_results(*results))

    return ReportScreen(workspace, load, None)


def lay_out(report: Report, width: int, console: Console, detail: bool) -> Iterator[Strip]:
    """The conclusion comes first here, since a screen is read from the top."""

    def text(part: Report, skip: int = 0) -> Iterator[Strip]:
        options = console.options.update_width(min(width, _TEXT_WIDTH))
        for line in console.render_lines(render_report(part), options, pad=False)[skip:]:
            yield Strip(Segment.simplify(line))

    def untitled(sections: list[Section], blocks: list[Block]) -> Iterator[Strip]:
        return text(Report("-", [], False, sections, blocks), skip=1)

    yield from text(replace(report, sections=[]))
    for section in report.sections:
        if section.detail and not detail:
            continue
        yield Strip([])
        yield to_strip([(section.title, "key")], width, Style(), console)
        for are_charts, blocks in groupby(section.blocks, lambda block: isinstance(block, Chart)):
            if not are_charts:
                yield from untitled([], list(blocks))
                continue
            charts = [block for block in blocks if isinstance(block, Chart)]
            abreast = min(max(width // _CHART_WIDTH, 1), len(charts))
            each = min(width // abreast, 100)
            for start in range(0, len(charts), abreast):
                drawn = [chart_lines(chart, each - 3) for chart in charts[start : start + abreast]]
                for line in ((), *side_by_side(drawn, each)):
                    yield to_strip(line, width, Style(), console)
