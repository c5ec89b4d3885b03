"""Read-only SQL over the history."""

from typing import Any, ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import DataTable, TextArea

from console.screens.base import ConsoleScreen
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.support.display import counted, printable
from storage.inspect.query import EXAMPLES, VIEWS, run_query

MAX_ROWS = 500
TIME_LIMIT_S = 30.0
_WIDEST_CELL = 80


class Editor(TextArea):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "screen.run", "Run", priority=True),
        Binding("ctrl+j", "newline", "New line"),
        Binding("escape", "screen.leave_editor", "Examples", priority=True),
    ]

    def action_newline(self) -> None:
        self.insert("\n")


class SqlScreen(ConsoleScreen):
    HELP = (
        f"The views are {', '.join(VIEWS)}. A query can only read. Here it may take "
        f"{TIME_LIMIT_S:.0f} s and shows {MAX_ROWS} rows; `stepdeck query` gives more."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "run", "Run"),
        Binding("e", "edit", "Edit the query"),
        Binding("tab", "app.focus_next", "Next pane"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        names: ListColumn[str] = ListColumn("to start from", 20, str, grow=12)
        self._examples = ListTable([names], str, "Examples", id="examples")
        self._editor = Editor(next(iter(EXAMPLES.values())), highlight_cursor_line=False)
        self._editor.cursor_blink = False
        self._editor.border_title = "Query"
        self._note = Canvas(id="note")
        self._results: DataTable[Text] = DataTable(cursor_type="row", show_cursor=False)

    def body(self) -> ComposeResult:
        yield Horizontal(
            self._examples.add_class("panel"), self._editor.add_class("panel"), id="ask"
        )
        yield self._note
        yield self._results

    def on_mount(self) -> None:
        self._examples.fill(list(EXAMPLES))
        self._tell(f"Enter runs the query. Views: {', '.join(VIEWS)}.", "muted")

    def on_descendant_focus(self) -> None:
        self.redraw()

    def on_list_table_moved(self) -> None:
        self._editor.text = EXAMPLES[self._examples.current or ""]

    def action_edit(self) -> None:
        self._editor.focus()

    def action_leave_editor(self) -> None:
        self._examples.focus()

    @work(exclusive=True)
    async def action_run(self) -> None:
        sql = self._editor.text
        self._tell("Running…", "muted")
        try:
            result = await self.with_history(lambda h: run_query(h, sql, TIME_LIMIT_S, MAX_ROWS))
        except StepdeckError as error:
            self._results.clear(columns=True)
            self._tell(f"✗ {error}", "failure")
            return
        self._results.clear(columns=True)
        self._results.add_columns(*(Text(printable(name)) for name in result.columns))
        self._results.add_rows([_cell(value) for value in row] for row in result.rows)
        count = counted(len(result.rows), "row")
        self._tell(
            f"The first {count}; `stepdeck query` gives all." if result.truncated else count, "ok"
        )

    def _tell(self, text: str, style: str) -> None:
        self._note.show_wrapped([[(text, style)]])


def _cell(value: Any) -> Text:
    if value is None:
        return Text("-", justify="right")
    if isinstance(value, int | float):
        return Text(str(value) if isinstance(value, int) else f"{value:.10g}", justify="right")
    text = printable(str(value)[: _WIDEST_CELL + 1])
    return Text(text if len(text) <= _WIDEST_CELL else text[:_WIDEST_CELL] + "…")
