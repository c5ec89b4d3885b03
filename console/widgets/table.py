"""A table for rows that change all the time: it formats only the rows on screen."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from console.widgets.canvas import Canvas
from recipes.reports.render.lines import Line, Part, sized, wrapped

Row = TypeVar("Row")


@dataclass(frozen=True)
class ListColumn(Generic[Row]):
    title: str
    width: int
    cell: Callable[[Row], Part]
    order: Callable[[Row], Any] | None = None  # what to sort by; a row with None goes last
    right: bool = False
    grow: int = 0  # how much wider the column may get
    drop_order: int = 0  # when room is short, the highest is dropped first; 0 never is
    is_name: bool = False  # too long a name loses its start, since ids differ at the end


class ListTable(Canvas, Generic[Row], can_focus=True):
    """A sortable table. Textual's DataTable takes 200 times as long to refill 2,000 rows."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "Row up", show=False),
        Binding("down,j", "move(1)", "Row down", show=False),
        Binding("pageup", "page(-1)", "Page up", show=False),
        Binding("pagedown", "page(1)", "Page down", show=False),
        Binding("home,g", "page(-1_000_000)", "First row", show=False),
        Binding("end,G", "page(1_000_000)", "Last row", show=False),
    ]

    class Moved(Message):
        """The cursor is on another row."""

    def __init__(
        self,
        columns: Sequence[ListColumn[Row]],
        key: Callable[[Row], Hashable],
        title: str = "",
        *,
        id: str | None = None,
    ) -> None:
        super().__init__(title, id=id)
        self.columns, self.rows = columns, list[Row]()
        self.sorted_by: ListColumn[Row] | None = None
        self.descending = True
        self.total: Row | None = None  # shown under the rows, in its figures' columns only
        self._key = key
        self._given: Sequence[Row] = ()
        self._empty: Line = ()
        self._cursor = self._top = 0
        self._gap = 1  # between columns
        self._chosen: Hashable = None  # the key of the row that the cursor follows; None at the top

    @property
    def current(self) -> Row | None:
        return self.rows[self._cursor] if self.rows else None

    def fill(self, rows: Sequence[Row], empty: Line = ()) -> None:
        """Replace the rows. `empty` is the advice to show when there are none."""
        self._given, self._empty, self.rows = rows, empty, list(rows)
        if self.sorted_by and (order := self.sorted_by.order):
            known = [row for row in rows if order(row) is not None]
            self.rows = sorted(known, key=order, reverse=self.descending)
            self.rows += [row for row in rows if order(row) is None]
        if self._chosen is not None:
            found = (i for i, row in enumerate(self.rows) if self._key(row) == self._chosen)
            moved = next(found, self._cursor) - self._cursor
            self._cursor, self._top = self._cursor + moved, self._top + moved  # same line
        self._draw()

    def sort_by(self, column: ListColumn[Row] | None) -> None:
        self.descending = not self.descending if column is self.sorted_by else True
        self.sorted_by, self._chosen, self._cursor = column, None, 0
        self.fill(self._given, self._empty)

    def sort_by_next(self) -> None:
        choices = [None, *(column for column, _ in self._layout() if column.order)]
        place = choices.index(self.sorted_by) if self.sorted_by in choices else 0
        self.sort_by(choices[(place + 1) % len(choices)])

    def action_move(self, rows: int) -> None:
        self._cursor += rows
        self._draw()
        self._chosen = self._key(self.rows[self._cursor]) if self._cursor else None
        self.post_message(self.Moved())

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(self.size.height - 2, 1))

    def on_resize(self) -> None:
        self._draw()

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None:
            return
        if offset.y == 0:
            left = 1
            for column, width in self._layout():
                if left <= offset.x < left + width + self._gap and column.order:
                    self.sort_by(column)
                left += width + self._gap
        elif (index := self._top + offset.y - 1) < len(self.rows):
            self.action_move(index - self._cursor)
            if event.chain == 2:
                self.app.simulate_key("enter")

    def _layout(self) -> list[tuple[ListColumn[Row], int]]:
        shown = list(self.columns)
        while (room := self.size.width - 1 - sum(column.width + 1 for column in shown)) < 0:
            least_useful = max(shown, key=lambda column: column.drop_order)
            if not least_useful.drop_order:
                break
            shown.remove(least_useful)
        self._gap = 2 if room >= len(shown) + 8 else 1
        room -= (self._gap - 1) * len(shown)
        part = min(max(room, 0) / (sum(column.grow for column in shown) or 1), 1)
        return [(column, column.width + int(column.grow * part)) for column in shown]

    def _draw(self) -> None:
        layout, height = self._layout(), max(self.size.height - 1 - (self.total is not None), 1)
        self._cursor = max(min(self._cursor, len(self.rows) - 1), 0)
        self._top = max(min(self._top, self._cursor, len(self.rows) - height), 0)
        self._top = max(self._top, self._cursor - height + 1)
        lines: list[Line] = [[" ", *(self._heading(column, width) for column, width in layout)]]
        for index, row in enumerate(self.rows[self._top : self._top + height], self._top):
            cells = [self._cell(column.cell(row), width, column) for column, width in layout]
            if index == self._cursor:
                rest = " " * (self.size.width - sum(width + self._gap for _, width in layout) - 1)
                marked = [("▸", "accent"), *cells, (rest, "")]
                lines.append([(text, f"{style} selected") for text, style in marked])
            else:
                lines.append([" ", *cells])
        if self.total is not None:
            totals = [c.cell(self.total) if c.right or c.is_name else "" for c, _ in layout]
            cells = [self._cell(t, w, c) for t, (c, w) in zip(totals, layout, strict=True)]
            lines.append([" ", *((text, "bold") for text, _ in cells)])
        if not self.rows:
            lines += [(), *wrapped([" ", *self._empty], self.size.width - 1, 1)]
        self.show(lines + [()] * (height + 1 - len(lines)))

    def _heading(self, column: ListColumn[Row], width: int) -> tuple[str, str]:
        if column is not self.sorted_by:
            return self._cell((column.title, "muted bold"), width, column)
        return self._cell((column.title + "↑↓"[self.descending], "key"), width, column)

    def _cell(self, part: Part, width: int, column: ListColumn[Row]) -> tuple[str, str]:
        text, style = (part, "") if isinstance(part, str) else part
        padded = sized(text, width, keep_end=column.is_name, right=column.right)
        return padded + " " * self._gap, style
