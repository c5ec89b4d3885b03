"""The Live tab: the timeline of steps, six charts, and the details behind them."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid, Horizontal, Vertical, VerticalScroll

from console.screens.base import BACK, saying_errors
from console.screens.watching import WatchingScreen
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas
from console.widgets.details import details, running_pieces, step_in_focus, step_pieces
from console.widgets.limits import LimitsLine
from console.widgets.timeline import CLASS_GLYPHS, Timeline, step_bars, time_axis
from console.widgets.trends import TRENDS, Trend
from console.widgets.welcome import welcome
from engine_bridge.support.display import number, rough_time, whole_percent
from recipes.monitor.series import ZOOMS
from recipes.monitor.view import Frame
from recipes.reports.render.lines import Line, fitting, wrapped
from recipes.reports.render.text_plot import plot_curves

CHARTS_EVERY_S = 1.0
LARGE_CHARTS_EVERY_S = 2.0  # large charts cost three times as much
OVERDUE_S = 2.5  # a chart that has waited this long for its turn is drawn out of turn
_EARLY_S = 0.1  # redraws come at about, not exactly, their pace
_BETWEEN_CHARTS_S = 0.005


class TrendChart(Canvas):
    """A trend's figures and its plot, which is made again only when its curves change."""

    def __init__(self, make: Callable[[Frame], Trend]) -> None:
        super().__init__(classes="panel")
        self._make = make
        self._plotted: object = None
        self._plot: list[Line] = []
        self.due_since = math.inf

    def draw(self, frame: Frame) -> None:
        self.due_since = math.inf
        trend, (width, height) = self._make(frame), self.size
        marks = [x / max(frame.view.width - 1, 1) for x in frame.marks]
        if (inputs := (trend.curves, trend.top, marks, self.size)) != self._plotted:
            self._plotted = inputs
            self._plot = plot_curves(
                trend.curves, width, height - 1, top=trend.top, label=trend.label, marks=marks
            )
        self.retitle(trend.title)
        self.show([fitting(width, trend.figures), *self._plot])


class LiveScreen(WatchingScreen):
    HELP = (
        "Each column of the timeline is the longest step in its time: a decode (·), a prefill (p) "
        "or a stall (S), in which prompt tokens held the decodes up. ◆ marks a policy switch, "
        "» a restart or a trial, and ▒ a step that is still running. TTFT plots each column's "
        "worst; ITL its worst and its median. Large dots in the lower charts are the waiting "
        "requests and the wanted share."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "details", "Details", tooltip="Why, memory by group, replicas and GPUs"),
        Binding("+,=", "zoom(-1)", "Zoom", key_display="+ -", tooltip="Zoom in or out"),
        Binding("-", "zoom(1)", "", show=False),
        Binding("n", "stall(1)", "Stall", key_display="n N", tooltip="Next or previous stall"),
        Binding("N", "stall(-1)", "", show=False),
        Binding("r", "replica", "Replica", tooltip="Each replica in turn, then the total"),
        Binding("left,h", "column(-1)", "Scroll", key_display="← →", tooltip="Move the cursor"),
        Binding("right,l", "column(1)", "", show=False),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._timeline = Timeline("Step time", classes="panel")
        self._limits = LimitsLine(id="limits")
        self._charts = [TrendChart(make) for make in TRENDS]
        self._side = Canvas("Details", id="side", classes="panel")
        self._stalest_first = deque(self._charts)
        self._charted: tuple[float, object] = (0.0, None)  # when, and for which view

    def body(self) -> ComposeResult:
        yield self.findings
        yield self._limits
        with Horizontal(id="dashboard"):
            with Vertical():
                yield self._timeline
                yield Grid(*self._charts)
            yield self._side

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        state = self.source.state
        if action == "replica":
            return len(state.replicas) > 1
        if action == "stall":
            return bool(state.steps or self.source.replay) and not state.sampled
        if action in ("seek", "zoom", "column", "pause"):
            return state.earliest is not None or self.source.replay is not None
        if action == "details":
            return state.boot is not None and not state.sampled
        return super().check_action(action, parameters)

    def draw(self) -> None:
        source = self.source
        state, view = source.state, source.view
        if state.sampled and not self.has_class("-sampled"):
            view.zoom = ZOOMS.index(1)  # samples come a second apart
        self.set_class(state.sampled, "-sampled")
        if not state.sampled and self._timeline.size.width:
            view.width = self._timeline.columns
        if source.replay:
            source.replay.show_seconds(view.span_s)
        frame = Frame(state, replace(view))
        self.findings.draw(self.workspace)
        self._limits.draw(self.workspace)
        if not state.sampled:
            self._draw_timeline(frame)
        when, before = self._charted
        size = self._charts[0].size
        looking = (id(source), state.seeks_done, view.zoom, view.cursor, view.replica, size)
        every = LARGE_CHARTS_EVERY_S if self.has_class("-tall") else CHARTS_EVERY_S
        if looking != before or time.monotonic() - when >= every - _EARLY_S:
            self._charted = (time.monotonic(), looking)
            self._draw_overdue_charts(frame)
            self._draw_charts(frame)
            if self._side.size.width:
                self._side.show(details(frame, self._side.size.width, source.clock))

    def _draw_overdue_charts(self, frame: Frame) -> None:
        """Draw starved charts now: on a busy host, `_draw_charts` may be cancelled every time."""
        now = time.monotonic()
        for chart in self._charts if frame.state.boot else ():
            chart.due_since = min(chart.due_since, now)
            if now - chart.due_since >= OVERDUE_S:
                chart.draw(frame)

    @work(exclusive=True, group="charts", description="charts")
    async def _draw_charts(self, frame: Frame) -> None:
        """Draw the charts one at a time, the stalest first, so that key presses get through."""
        for chart in list(self._stalest_first):
            await asyncio.sleep(_BETWEEN_CHARTS_S)
            if frame.state.boot is None or not self.is_current:
                self._charted = (0.0, None)
                return
            chart.draw(frame)
            self._stalest_first.rotate(-1)

    def _draw_timeline(self, frame: Frame) -> None:
        source, (width, height) = self.source, self._timeline.size
        state, view = frame.state, frame.view
        if not (state.steps or state.step_in_progress() or source.replay):
            self._timeline.retitle("Step time")
            self._timeline.show(welcome(self.workspace, width, height))
            return
        whose = "" if len(state.replicas) < 2 else f" · all {len(state.replicas)} replicas"
        whose = whose if view.replica is None else f" · replica {view.replica}"
        self._timeline.retitle(f"Step time{whose} · {rough_time(view.span_s)} in view")

        def label(column: int) -> str | None:
            return source.clock((column + 0.01) * view.column_s) if column >= 0 else None

        self._timeline.show(
            [
                _legend(frame, width),
                *step_bars(frame, max(height - 4, 1)),
                time_axis(frame.last_column, view.width, label, frame.cursor),
                self._readout(frame, width),
            ]
        )

    def _readout(self, frame: Frame, width: int) -> Line:
        if running := frame.running_step:
            return fitting(width, [[("running", "muted")], *running_pieces(running, frame.state)])
        lead = "longest" if frame.cursor is None else self.source.clock(frame.moment)
        pieces: list[Line] = [[(lead, "muted")]]
        if frame.cursor in frame.marks:
            pieces.append([(frame.marks[frame.cursor or 0].text, "accent")])
        step = step_in_focus(frame)
        pieces += step_pieces(step, frame.state) if step else [[("no step", "muted")]]
        return fitting(width, pieces)

    def action_details(self) -> None:
        self.app.open_screen(DetailsScreen(self.workspace))

    def action_zoom(self, levels: int) -> None:
        self.source.view.zoom_by(levels, self.source.state.now)
        self.redraw()

    def action_column(self, columns: int) -> None:
        view = self.source.view
        self.move_cursor(self.source.moment + columns * view.column_s)
        self.redraw()

    def action_replica(self) -> None:
        view = self.source.view
        following = 0 if view.replica is None else view.replica + 1
        view.replica = following if following < len(self.source.state.replicas) else None
        self.redraw()

    @work
    async def action_stall(self, direction: int) -> None:
        source, moment = self.source, self.source.moment
        with saying_errors(self.app):
            if source.replay:
                search = source.replay.timeline.next_stall
                found = await self.with_history(lambda history: search(history, moment, direction))
            else:
                found = Frame(source.state, source.view).next_stall(direction)
            if found is None:
                self.say("No later stall; N goes back." if direction > 0 else "No earlier stall.")
            else:
                source.go_to(found)
                self.redraw()

    def on_timeline_pointed(self, event: Timeline.Pointed) -> None:
        state, view = self.source.state, self.source.view
        if state.steps:
            self.move_cursor((view.last_column(state.now) - event.back + 0.5) * view.column_s)
            self.redraw()


class DetailsScreen(WatchingScreen):
    HELP = "The step in focus, why prompts got their budgets, memory by group, replicas and GPUs."
    BINDINGS: ClassVar[list[BindingType]] = [BACK]

    def body(self) -> ComposeResult:
        self._text = Canvas()
        yield VerticalScroll(self._text, classes="page")

    def draw(self) -> None:
        frame, width = Frame(self.source.state, self.source.view), max(self._text.size.width, 40)
        lines: list[Line] = []
        steps: dict[str, list[Line]] = {}
        if running := frame.running_step:
            steps["Step in progress"] = running_pieces(running, frame.state)
        if step := step_in_focus(frame):
            where = "in view" if frame.cursor is None else f"at {self.source.clock(frame.moment)}"
            steps[f"Longest step {where}"] = step_pieces(step, frame.state)
        for title, pieces in steps.items():
            words = [part for piece in pieces for part in (*piece, " · ")]
            lines += [[(title, "bold")], *wrapped(words[:-1], width), ()]
        self._text.show([*lines, *details(frame, width, self.source.clock)])


def _legend(frame: Frame, width: int) -> Line:
    """Each class with its share of the step time in view."""
    columns = [column for column in frame.columns if column]
    times = {kind: sum(c.class_ms.get(kind, 0.0) for c in columns) for kind in CLASS_GLYPHS}
    busy = sum(times.values())
    pieces: list[Line] = [
        [(f"{glyph} {kind} ", kind), whole_percent(times[kind] / busy if busy else None).ljust(4)]
        for kind, glyph in CLASS_GLYPHS.items()
    ]
    pieces.append([(f"{number(sum(column.sums.steps for column in columns))} steps", "muted")])
    return fitting(width, pieces)
