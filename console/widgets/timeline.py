"""Steps over time. Each column shows its longest step, so no zoom hides a spike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from textual import events
from textual.message import Message

from console.widgets.canvas import Canvas
from recipes.monitor.updates import Mark
from recipes.monitor.view import Frame
from recipes.reports.render.axes import round_up, time_label
from recipes.reports.render.lines import Line, join_cells
from recipes.reports.render.text_plot import GUTTER, y_axis

CLASS_GLYPHS = {"decode": "·", "prefill": "p", "stall": "S"}
MARK_GLYPHS = {"policy": "◆", "start": "»", "gap": "?"}

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_UNFINISHED = " " + "▒" * 8
_TICK_EVERY = 20

Cells = list[tuple[str, str]]


class _Bar(NamedTuple):
    ms: float = 0.0
    kind: str = ""
    glyphs: str = _EIGHTHS


class Timeline(Canvas):
    @dataclass
    class Pointed(Message):
        back: int  # the clicked column, counted back from the last

    @property
    def columns(self) -> int:
        return max(self.size.width - GUTTER, 1)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and offset.x >= GUTTER:
            self.post_message(self.Pointed(self.size.width - 1 - offset.x))

    def on_mouse_scroll_up(self) -> None:
        self.app.simulate_key("plus")

    def on_mouse_scroll_down(self) -> None:
        self.app.simulate_key("minus")


def step_bars(frame: Frame, height: int) -> list[Line]:
    """`height` rows of bars, then a row that names each column's class without colour."""
    bars, cursor = _bars(frame), frame.cursor
    longest = max(bar.ms for bar in bars)
    top = round_up(longest)
    heights = [max(round(bar.ms / top * height * 8), 1) if bar.kind else 0 for bar in bars]
    grid: list[Cells] = [
        [
            (bar.glyphs[min(eighths - floor, 8)], bar.kind) if eighths > floor else (" ", "")
            for eighths, bar in zip(heights, bars, strict=True)
        ]
        for floor in range((height - 1) * 8, -1, -8)
    ]
    kinds = [
        "stall" if column and column.longest_stall else bar.kind
        for column, bar in zip(frame.columns, bars, strict=True)
    ]
    grid.append([(CLASS_GLYPHS.get(kind, " "), kind) for kind in kinds])
    for x, mark in frame.marks.items():
        _draw_mark(grid, x, mark)
    if cursor is not None:
        for row in grid:
            glyph, style = row[cursor]
            row[cursor] = ("│" if glyph == " " else glyph, f"{style} selected")
    labels = {height - 1: "0", 0: time_label(top)} if longest else {}
    if longest and height >= 7:
        labels[height // 2] = time_label(top * (1 - (height // 2) / height))
    return [[*y_axis(labels.get(y)), *join_cells(row)] for y, row in enumerate(grid)]


def _bars(frame: Frame) -> list[_Bar]:
    steps = (column and column.longest for column in frame.columns)
    bars = [_Bar(step.duration_ms, step.step_class) if step else _Bar() for step in steps]
    if running := frame.running_step:
        unfinished = _Bar(running.elapsed_ms, running.step_class, _UNFINISHED)
        first = frame.place_of(frame.state.time_of(running)) or 0
        bars[first:] = [max(bar, unfinished) for bar in bars[first:]]
    return bars


def time_axis(
    last: int, count: int, label: Callable[[int], str | None], cursor: int | None
) -> Line:
    """A rule under `count` columns that end with column `last`, with times along it."""
    cells: Cells = [("─", "faint")] * count
    first = last - count + 1
    for column in range(-(-first // _TICK_EVERY) * _TICK_EVERY, last + 1, _TICK_EVERY):
        x, text = column - first, label(column)
        if text and x + len(text) < count:
            cells[x : x + len(text) + 1] = [("┴", "faint"), *((glyph, "muted") for glyph in text)]
    if cursor is not None:
        cells[cursor] = ("▲", "key")
    return [("└".rjust(GUTTER), "faint"), *join_cells(cells)]


def _draw_mark(grid: list[Cells], x: int, mark: Mark) -> None:
    for row in grid[:-1]:
        if row[x][0] == " ":
            row[x] = ("┊", "accent")
    grid[-1][x] = (MARK_GLYPHS[mark.kind], "accent")
    caption = [(glyph, "accent") for glyph in f" {mark.text} "]
    for row in grid[:-1]:
        for start in (x + 1, x - len(caption)):
            room = row[start : start + len(caption)] if start >= 0 else []
            if len(room) == len(caption) and all(cell == (" ", "") for cell in room):
                row[start : start + len(caption)] = caption
                return
