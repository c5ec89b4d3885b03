"""A list that is read from the history, for the time that the other screens show."""

import time
from collections.abc import Sequence
from typing import ClassVar, Generic

from textual import work
from textual.binding import Binding, BindingType

from console.screens.listing import Listing
from console.screens.watching import WatchingScreen
from console.session.workspace import Source, Workspace
from console.widgets.canvas import hint
from console.widgets.table import Row
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.support.display import rough_time
from engine_bridge.support.progress import listening
from recipes.monitor.timeline import Segment
from recipes.reports.render.lines import Line
from storage.history import History

RECENT_S = 300
REFRESH_S = 5.0
SCOPES = _LATELY, WHOLE, _IN_VIEW = ("last 5 min", "whole run", "in view on the timeline")
_READING = "Reading the history…"
_PROGRESS_EVERY_S = 1.0
_OLD_S = 3 * REFRESH_S
_AHEAD_S = 3600  # of now, so that a window takes in what is stored while it is read

Window = tuple[float, float] | None  # on the source's time axis; None is all of it


class RecordedListing(WatchingScreen, Listing, Generic[Row]):
    """A table of stored rows. A subclass gives `read`, and calls `read_if_due` to draw."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("w", "scope", "Window", tooltip="Lately, the whole run, or what is in view"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.found: list[Row] | None = None
        self._scope_index = 0  # how often the scope was changed
        self._problem = ""
        self._query_key: object = None
        self._read_at = 0.0
        self._reading = False
        self._doing = _READING

    def read(
        self, history: History, source: Source, segments: Sequence[Segment], window: Window
    ) -> list[Row]:
        """Read the rows for that window. Called in a worker thread."""
        raise NotImplementedError

    @property
    def scope(self) -> str:
        scopes: Sequence[str] = SCOPES[1:] if self.source.replay else SCOPES
        if self.source.fleet:  # which has no timeline
            scopes = (WHOLE,) if self.source.is_stored else (_LATELY, WHOLE)
        return scopes[self._scope_index % len(scopes)]

    def titled(self, title: str) -> str:
        age_s = time.monotonic() - self._read_at
        old = self.found is not None and not self.source.is_stored and age_s > _OLD_S
        return super().titled(title + (f" · {rough_time(age_s)} old" if old else ""))

    def why_empty(self, otherwise: str) -> Line:
        if self._problem:
            return [(f"✗ {self._problem}", "failure")]
        if self.found is None:
            return hint(self._doing)
        return self.no_match() or hint(otherwise)

    def read_if_due(self) -> None:
        if self not in self.app.stacks.get(self.app.tab, ()):
            return  # it is being built out of sight, and a read can take minutes
        source, scope = self.source, self.scope
        now, view = source.state.now, source.view
        query_key = (source.feed, scope, scope == _IN_VIEW and (view.zoom, view.cursor))
        if query_key != self._query_key:
            self.found, self._problem = None, ""
        settled = source.paused or (source.is_stored and scope == WHOLE)
        due = not settled and time.monotonic() - self._read_at > (REFRESH_S if self.found else 1.0)
        if self._reading or (query_key == self._query_key and not due):
            return
        end = (view.last_column(now) + 1) * view.column_s
        windows = {_LATELY: (now - RECENT_S, now + _AHEAD_S), _IN_VIEW: (end - view.span_s, end)}
        self._reading = True
        self._read(query_key, source, windows.get(scope))

    @work
    async def _read(self, query_key: object, source: Source, window: Window) -> None:
        def note_stage(stage: str | None, done: float | None) -> None:
            self._doing = f"{stage}, {done:.0%}" if stage else _READING

        def read(history: History) -> list[Row]:
            with listening(note_stage):
                return self.read(history, source, source.feed.segments(history), window)

        redrawing = self.set_interval(_PROGRESS_EVERY_S, self.redraw)
        try:
            self.found, self._problem = await self.with_history(read), ""
        except StepdeckError as error:
            self.found, self._problem = [], str(error)
        finally:
            redrawing.stop()
        self._query_key, self._read_at, self._reading = query_key, time.monotonic(), False
        self.redraw()

    def action_scope(self) -> None:
        self._scope_index += 1
        self.redraw()
