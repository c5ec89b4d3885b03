"""Reports as rich renderables that fit any width. Styles are named as in the palette."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from engine_bridge.support.display import printable
from recipes.reports.content.results import result_report
from recipes.reports.document import SIMULATED, Block, Bullets, Command, Phrase, Plot, Report, Table
from recipes.reports.render.table import FittedTable, phrase_text
from recipes.reports.render.text_charts import WIDEST_CHART, chart_lines
from recipes.results.runs import RunResult


def render_result(result: RunResult) -> RenderableType:
    report = result_report(result)
    if result.run_id is None:
        return render_report(report)
    return render_report(report, more=f"More: stepdeck show {result.run_id} [--cell NAME] [--all]")


def render_report(report: Report, *, detail: bool = False, more: str = "") -> RenderableType:
    """`more` tells the reader how to get the sections that `detail` would add."""
    parts: list[RenderableType] = [Text(printable(report.title), "bold")]
    if report.facts:
        parts.append(phrase_text(Phrase(" · ".join(report.facts), "dim")))
    if report.simulated:
        parts.append(phrase_text(Phrase(SIMULATED, "warn")))
    parts += render_blocks(report.conclusion)
    head = len(parts)
    for section in report.sections:
        if (detail or not section.detail) and (blocks := list(render_blocks(section.blocks))):
            parts += ["", Text(printable(section.title), "bold underline"), *blocks[1:]]
    if more and not detail and any(section.detail for section in report.sections):
        parts += ["", phrase_text(Phrase(more, "dim"))]
    return _ReportWithRecap(Group(*parts), report.conclusion[:1] if parts[head:] else [])


@dataclass
class _ReportWithRecap:
    """A report that repeats its conclusion at the end if the top has scrolled off the screen."""

    report: RenderableType
    answer: list[Block]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        segments = list(console.render(self.report, options))
        yield from segments
        if console.is_terminal and sum(s.text.count("\n") for s in segments) > console.height:
            yield from render_blocks(self.answer)


def render_blocks(blocks: list[Block]) -> Iterator[RenderableType]:
    """Each block that a terminal shows, after an empty line."""
    for block in blocks:
        match block:
            case Phrase():
                yield from ("", phrase_text(block))
            case Command():
                yield from ("", _PastableCommand(Text(printable(block.text), "bold")))
            case Bullets():
                grid = RichTable.grid(padding=(0, 1))
                grid.add_column(no_wrap=True)
                grid.add_column(overflow="fold")
                for item in block.items:
                    grid.add_row("•", phrase_text(item))
                yield from ("", grid)
            case Table():
                yield from ("", FittedTable(block))
            case Plot(essential=True):
                yield from ("", _FittedPlot(block))


@dataclass
class _PastableCommand:
    """A command, continued with a backslash where it is too long, so that it can be pasted."""

    text: Text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = self.text.wrap(console, max(20, options.max_width - 4), overflow="fold")
        for index, line in enumerate(lines):
            yield Text.assemble("  ", line, "\\" if index < len(lines) - 1 else "")


@dataclass
class _FittedPlot:
    plot: Plot

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in chart_lines(self.plot, min(options.max_width, WIDEST_CHART)):
            parts = [(part, "") if isinstance(part, str) else part for part in line]
            yield Text.assemble(*((printable(text), style) for text, style in parts), no_wrap=True)
