"""The frame around each screen, and the way that screens do slow work."""

import threading
from collections.abc import Callable
from functools import partial
from typing import ClassVar, TypeVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from console.session.workspace import Source, Workspace
from console.widgets.frame import WATCHING, Hints, SeekBar, TopBar
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.support.display import printable

Result = TypeVar("Result")

BACK = Binding("escape,backspace", "app.pop_screen", "Back")


def say(app: App[None], message: object, *, trouble: bool = False) -> None:
    text = printable(message, keep_lines=True)
    app.clear_notifications()
    app.notify(text, severity="error" if trouble else "information", timeout=8, markup=False)


class ConsoleScreen(Screen[None]):
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (150, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = []
    ALLOW_SELECT = False
    HELP: ClassVar[str] = ""  # what the help screen says above this screen's keys

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self._top, self._seek, self._hints = TopBar(), SeekBar(), Hints()
        self._redraw_due = False
        self._styled_for = self.app.theme

    @property
    def deck(self) -> Source:
        return self.workspace.deck

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def draw(self) -> None:
        """Bring the body up to date. Called on a timer, and only while the screen is in front."""

    def compose(self) -> ComposeResult:
        yield self._top
        yield self._seek
        yield from self.body()
        yield self._hints

    def redraw(self) -> None:
        if self._hints.is_mounted and self._hints.is_attached:
            self._top.draw(self.workspace, self.app.current_mode)
            deck, timed = self.deck, self.app.current_mode in (*WATCHING, "policy")
            self._seek.draw(deck.replay if timed else None, deck.view.moment(deck.state.now))
            self.draw()
            self._hints.draw()

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        event.refresh_styles = self._styled_for != self.app.theme
        if event.refresh_styles:
            self._styled_for = self.app.theme
            self.query("*").refresh()
        self.redraw()

    def on_canvas_resized(self) -> None:
        """Several parts change size at once; one redraw serves them all."""
        if not self._redraw_due:
            self._redraw_due = True
            self.call_later(self._redraw_once)

    def _redraw_once(self) -> None:
        self._redraw_due = False
        self.redraw()

    def say(self, message: object, *, trouble: bool = False) -> None:
        say(self.app, message, trouble=trouble)

    def in_background(
        self,
        work: Callable[[], Result],
        done: Callable[[Result], object],
        failed: Callable[[StepdeckError], object] | None = None,
    ) -> None:
        """Do network or SQLite work in a thread, which quitting does not wait for."""

        def finish(outcome: Callable[[], object]) -> None:
            if self.is_attached:
                outcome()
                self.redraw()

        def run() -> None:
            outcome: Callable[[], object]
            try:
                outcome = partial(done, work())
            except StepdeckError as error:
                outcome = partial(failed or partial(self.say, trouble=True), error)
            except Exception as error:
                outcome = partial(_raise, error)
            app.call_later(finish, outcome)

        app = self.app
        threading.Thread(target=run, daemon=True).start()


def _raise(error: Exception) -> None:
    raise error
