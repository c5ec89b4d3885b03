"""Base of every screen: the bars around its body, notifications, and background work."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import ClassVar, TypeVar

from textual import events, getters
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from console.screens.tabs import TabbedApp
from console.session.workspace import Source, Workspace
from console.widgets.bars import WATCHING, KeyHints, SeekBar, TopBar
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.support.display import printable
from storage.history import History

Result = TypeVar("Result")

BACK = Binding("escape,backspace", "app.close_screen", "Back")


def say(app: App[None], message: object, *, trouble: bool = False) -> None:
    """Show a notification, in place of any earlier one."""
    text = printable(message, keep_lines=True)
    app.clear_notifications()
    app.notify(text, severity="error" if trouble else "information", timeout=8, markup=False)


@contextmanager
def saying_errors(app: App[None]) -> Iterator[None]:
    try:
        yield
    except StepdeckError as error:
        say(app, error, trouble=True)


async def in_thread(call: Callable[[], Result]) -> Result:
    """Await a blocking call in a daemon thread.

    Python joins the threads of `@work(thread=True)` as it exits, so with those, quitting would wait
    for a drain of up to two minutes.
    """
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


class ConsoleScreen(Screen[None]):
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (150, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = []
    ALLOW_SELECT = False
    HELP: ClassVar[str] = ""  # what the help screen says above this screen's keys

    app = getters.app(TabbedApp)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self._top, self._seek, self._hints = TopBar(), SeekBar(), KeyHints()
        self._redraw_due = False
        self._styled_for = self.app.theme

    @property
    def source(self) -> Source:
        return self.workspace.source

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def draw(self) -> None:
        """Bring the body up to date. The app calls this twice a second for the screen in front."""

    def compose(self) -> ComposeResult:
        yield self._top
        yield self._seek
        yield from self.body()
        yield self._hints

    def redraw(self) -> None:
        self._redraw_due = False
        if self._hints.is_mounted and self._hints.is_attached:
            self._top.draw(self.workspace, self.app.tab)
            timed = self.app.tab in (*WATCHING, "policy", "servers")
            self.set_class(timed and self.source.stale, "-stale")
            self._seek.draw(self.source.replay if timed else None, self.source.moment)
            self.draw()
            self._hints.draw()

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        """Styling a screen again is slow, and only a new theme calls for it."""
        event.refresh_styles = self._styled_for != self.app.theme
        if event.refresh_styles:
            self._styled_for = self.app.theme
            self.query("*").refresh()
        self.redraw()

    def on_canvas_resized(self) -> None:
        """Several widgets change size at once; one redraw serves them all."""
        if not self._redraw_due:
            self._redraw_due = True
            self.call_later(self.redraw)

    def on_list_table_moved(self) -> None:
        self.redraw()

    def say(self, message: object) -> None:
        say(self.app, message)

    async def with_history(self, call: Callable[[History], Result]) -> Result:
        """For a worker: open the history in a thread, and make the call there."""

        def opened() -> Result:
            with History(self.workspace.settings.db, create=False) as history:
                return call(history)

        return await in_thread(opened)
