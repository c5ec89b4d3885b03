"""Base of the screens that follow the time cursor: pause, seek, speed, go to, test a remedy."""

from collections.abc import Callable
from typing import ClassVar

from textual import work
from textual.binding import Binding, BindingType

from console.screens.base import ConsoleScreen, saying_errors
from console.screens.messages import GoTo, ShowCache, TryChange
from console.screens.prompt import PromptBar
from console.session.workspace import Workspace
from console.widgets.findings import FindingsLine
from engine_bridge.protocol.errors import StepdeckError
from recipes.monitor.findings import Finding
from recipes.monitor.remedies import Remedy
from storage.history import History


class WatchingScreen(ConsoleScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "pause", "Pause", tooltip="Pause, or go on"),
        Binding("[", "seek(-1)", "Seek", key_display="[ ]", tooltip="Half a screen back or on"),
        Binding("]", "seek(1)", "", show=False),
        Binding("<", "speed(-1)", "Speed", key_display="< >", tooltip="Slower or faster"),
        Binding(">", "speed(1)", "", show=False),
        Binding("a", "test_remedy", "Test", show=False, tooltip="Test a remedy, in three ways"),
        Binding("@", "find", "Go to", tooltip="Go to a time or a request"),
        Binding("c", "cache", "Cache", show=False, tooltip="Prefix-cache hits, and why it missed"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.findings = FindingsLine(id="findings")  # a subclass that shows it yields it

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "pause":
            return self.source.fleet is None
        if action == "test_remedy":
            return self.findings.offered is not None
        if action == "find":
            return self.source.state.boot is not None
        if action in ("speed", "seek"):
            return self.source.replay is not None
        return super().check_action(action, parameters)

    def action_cache(self) -> None:
        self.post_message(ShowCache())

    def action_pause(self) -> None:
        source = self.source
        if source.paused:
            source.view.follow()
            if source.replay:
                source.replay.play()
        elif source.replay:
            source.replay.playing = False
        else:
            self.move_cursor(source.state.now)
        self.redraw()

    def action_seek(self, halves: int) -> None:
        source = self.source
        seconds = halves * source.view.span_s / 2
        if source.replay:
            source.view.follow()
            source.replay.seek(source.replay.position + seconds)
        else:
            self.move_cursor(source.moment + seconds)
        self.redraw()

    def action_speed(self, notches: int) -> None:
        if self.source.replay:
            self.source.replay.change_speed(notches)
            self.redraw()

    def action_test_remedy(self) -> None:
        if finding := self.findings.offered:
            self.offer_test(finding, finding.time or self.source.moment)

    @work
    async def offer_test(
        self, finding: Finding, moment: float, remedy: Callable[[History], Remedy] | None = None
    ) -> None:
        """Open the screen that tests the finding's remedy. `remedy` reads one from the history."""
        segments = self.source.feed.segments

        def read(history: History) -> TryChange:
            from recipes.monitor.places import place_at  # slow to import

            found = finding.with_remedy(remedy(history)) if remedy else finding
            return TryChange(found.remedy, found, place_at(segments(history), moment))

        try:
            self.post_message(await self.with_history(read))
        except StepdeckError:  # with no recording, the other test methods still work
            self.post_message(TryChange(finding.remedy, finding))

    @work
    async def action_find(self) -> None:
        source = self.source
        advice = "A request's id, or a time: 14:03, yesterday 14:03:20, 15m (ago)."
        if not (text := await self.app.push_screen_wait(PromptBar("Go to", "", advice))):
            return

        def find(history: History) -> GoTo:
            from recipes.monitor.places import find_in_replay, find_place  # slow to import

            if source.replay:
                return GoTo(find_in_replay(history, source.replay.timeline, text))
            return GoTo(find_place(history, source.feed.segments(history), text))

        with saying_errors(self.app):
            self.post_message(await self.with_history(find))

    def move_cursor(self, time: float) -> None:
        state = self.source.state
        self.source.view.place(
            time, state.now, state.now if state.earliest is None else state.earliest
        )
        if self.source.replay:
            self.source.replay.playing = False
