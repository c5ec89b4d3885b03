"""A one-line question at the foot of the screen, checked as it is typed."""

import shlex
from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widgets import Input

from console.widgets.canvas import Canvas
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.display import printable
from recipes.reports.render.lines import Line, wrapped


def split_words(answer: str) -> list[str]:
    """Split an answer as a shell would, so that a path with a space in it can be quoted."""
    try:
        return shlex.split(answer)
    except ValueError as error:
        raise BadInput(str(error).lower()) from None


class PromptBar(ModalScreen[str | None]):
    """A one-line prompt. `check` raises BadInput for a bad answer, or says what it would do."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Cancel")]

    def __init__(
        self,
        title: str,
        value: str = "",
        hint: str = "",
        check: Callable[[str], str | None] = lambda answer: None,
        suggestions: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._title, self._hint, self._check = title, hint, check
        suggester = SuggestFromList(suggestions) if suggestions else None
        self._input = Input(printable(value), compact=True, suggester=suggester)
        self._input.cursor_blink = False
        self._note = Canvas()

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title = Content(printable(self._title))
            box.border_subtitle = "enter ok · esc cancel"
            yield self._input
            yield self._note

    def on_mount(self) -> None:
        self._review()

    def on_input_changed(self) -> None:
        self._review()

    def on_input_submitted(self) -> None:
        if self._review(submitted=True):
            self.dismiss(self._input.value.strip())

    def _review(self, submitted: bool = False) -> bool:
        answer, valid = self._input.value.strip(), True
        note: Line
        try:
            note = [(self._check(answer) or self._hint, "muted")]
        except BadInput as error:
            valid = False
            note = [(f"✗ {error}", "failure")] if answer or submitted else [(self._hint, "muted")]
        self._note.show(wrapped(note, self.app.size.width - 4))
        return valid
