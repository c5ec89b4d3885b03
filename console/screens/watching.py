"""What the screens that follow time share: pause, step, speed, and the offered A/B."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from console.screens.base import ConsoleScreen
from console.screens.messages import TryChange
from console.session.workspace import Workspace
from console.widgets.findings import FindingsLine

_ONLY_IN_REPLAY = ("speed", "seek")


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
        self.findings = FindingsLine(id="findings")  # for the screens that show it

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "test_remedy":
            return self.findings.offered is not None
        if action in _ONLY_IN_REPLAY:
            return self.deck.replay is not None
        return super().check_action(action, parameters)

    def action_pause(self) -> None:
        deck = self.deck
        if deck.paused:
            deck.view.follow()
            if deck.replay:
                deck.replay.play()
        elif deck.replay:
            deck.replay.playing = False
        else:
            self.move_cursor(deck.state.now)
        self.redraw()

    def action_seek(self, halves: int) -> None:
        deck = self.deck
        seconds = halves * deck.view.span_s / 2
        if deck.replay:
            deck.view.follow()
            deck.replay.seek(deck.replay.position + seconds)
        else:
            self.move_cursor(deck.view.moment(deck.state.now) + seconds)
        self.redraw()

    def action_speed(self, notches: int) -> None:
        if self.deck.replay:
            self.deck.replay.change_speed(notches)
            self.redraw()

    def action_test_remedy(self) -> None:
        if self.findings.offered:
            self.post_message(TryChange(self.findings.offered.assignments))

    def move_cursor(self, time: float) -> None:
        state = self.deck.state
        self.deck.view.place(
            time, state.now, state.now if state.earliest is None else state.earliest
        )
        if self.deck.replay:
            self.deck.replay.playing = False

    def go_to(self, time: float) -> None:
        """Show that moment on the timeline, with what followed it."""
        deck = self.deck
        if deck.replay:
            deck.replay.playing = False
            deck.replay.seek(time + deck.view.span_s / 2)
        deck.view.centre(time, deck.replay.position if deck.replay else deck.state.now)
