"""What the screens that follow time share: pause, step, speed, and the offered A/B."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from console.screens.base import ConsoleScreen
from console.screens.messages import TryChange
from console.session.workspace import Workspace
from console.widgets.findings import FindingsLine


class WatchingScreen(ConsoleScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "pause", "Pause", tooltip="Pause, or go on"),
        Binding("[", "seek(-1)", "Seek", key_display="[ ]", tooltip="Half a screen back or on"),
        Binding("]", "seek(1)", "", show=False),
        Binding("<", "speed(-1)", "Speed", key_display="< >", tooltip="Slower or faster"),
        Binding(">", "speed(1)", "", show=False),
        Binding("a", "test_remedy", "A/B", show=False, tooltip="Test the findings' remedy"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.findings = FindingsLine(id="findings")  # a subclass that shows it yields it

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "test_remedy":
            return self.findings.offered is not None
        if action in ("speed", "seek"):
            return self.source.replay is not None
        return super().check_action(action, parameters)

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
        if self.findings.offered:
            self.post_message(TryChange(self.findings.offered.assignments))

    def move_cursor(self, time: float) -> None:
        state = self.source.state
        self.source.view.place(
            time, state.now, state.now if state.earliest is None else state.earliest
        )
        if self.source.replay:
            self.source.replay.playing = False

    def go_to(self, time: float) -> None:
        """Show that moment on the timeline, with what followed it."""
        source = self.source
        if source.replay:
            source.replay.playing = False
            source.replay.seek(time + source.view.span_s / 2)
        source.view.centre(time, source.replay.position if source.replay else source.state.now)
