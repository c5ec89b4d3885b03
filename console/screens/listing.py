"""A screen around one table: open, sort and filter."""

from typing import Any, ClassVar

from textual.binding import Binding, BindingType

from console.screens.base import ConsoleScreen
from console.screens.prompt import PromptBar
from console.widgets.canvas import hint
from console.widgets.table import ListTable
from recipes.reports.render.lines import Line


class Listing(ConsoleScreen):
    """A subclass sets `table`, and gives `action_open` for the row under the cursor."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open"),
        Binding("/", "filter", "Filter"),
        Binding("s", "sort", "Sort", tooltip="Sort by the next column; a click on one works too"),
        Binding("S", "reverse", "Reverse the order", show=False),
        Binding("escape", "unfilter", "Clear filter"),
    ]

    table: ListTable[Any]
    words: tuple[str, ...] = ()  # of the filter

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "unfilter":
            return bool(self.words)
        if action in ("open", "sort", "reverse"):
            return bool(self.table.rows)
        return super().check_action(action, parameters)

    def matches(self, *texts: object) -> bool:
        whole = " ".join(str(text) for text in texts if text is not None).lower()
        return all(word in whole for word in self.words)

    def titled(self, title: str) -> str:
        return f"{title} · filter: {' '.join(self.words)}" if self.words else title

    def no_match(self) -> Line:
        if not self.words:
            return ()
        return hint("Nothing matches. `esc` clears the filter.")

    def not_reported(self, what: str) -> Line:
        boot = self.source.state.boot
        advice = boot.how_to_get_steps if boot else ""
        return hint(f"This server does not report its {what}. {advice}".strip())

    def action_filter(self) -> None:
        def apply(answer: str | None) -> None:
            self.filter_by(before if answer is None else answer)

        before = " ".join(self.words)
        advice = "Rows that hold every word are kept."
        self.app.push_screen(PromptBar("Filter", before, advice, check=apply), apply)

    def filter_by(self, text: str) -> None:
        self.words = tuple(text.lower().split())
        self.redraw()

    def action_unfilter(self) -> None:
        self.filter_by("")

    def action_sort(self) -> None:
        self.table.sort_by_next()
        self.redraw()

    def action_reverse(self) -> None:
        self.table.sort_by(self.table.sorted_by)
        self.redraw()
