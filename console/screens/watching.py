"""What the screens that follow time share: pause, step, speed, and the findings line."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from console.screens.base import DeckScreen
from console.screens.messages import TryChange
from console.watch.findings import WINDOW_S, Finding, findings
from console.widgets.canvas import Line, wrapped

_ONLY_IN_REPLAY = ("speed", "seek")


class WatchingScreen(DeckScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "pause", "Pause", tooltip="Pause, or go on"),
        Binding("[", "seek(-1)", "Seek", key_display="[ ]", tooltip="Half a screen back or on"),
        Binding("]", "seek(1)", "", show=False),
        Binding("<", "speed(-1)", "Speed", key_display="< >", tooltip="Slower or faster"),
        Binding(">", "speed(1)", "", show=False),
        Binding("a", "test_remedy", "A/B", show=False, tooltip="Test the findings' remedy"),
    ]

    _remedy: Finding | None = None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "test_remedy":
            return self._remedy is not None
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
        if self._remedy:
            self.post_message(TryChange(self._remedy.assignments))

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

    def findings_lines(self, width: int, height: int) -> list[Line]:
        """The findings that fit, or else why there are none."""
        deck, workspace = self.deck, self.workspace
        state, self._remedy = deck.state, None
        if state.link.state == "lost":
            news = [("✗ Disconnected. ", "bold failure"), "History is kept; trying again: "]
            return wrapped([*news, (state.link.detail, "muted")], width, 2)[:height]
        if state.boot is None:
            return []
        found = findings(state, deck.view.moment(state.now), deck.view.replica)
        if (recording := workspace.recording) and recording.problem and not deck.replay:
            found.append(Finding("Not recording", recording.problem, severity="failure"))
        if not found:
            return [self._all_clear()]
        if not workspace.read_only:
            self._remedy = next((finding for finding in found if finding.remedy), None)
        lines: list[Line] = []
        if self._remedy:
            offer = [("  a", "key"), (" tests ", "muted"), (self._remedy.assignments, "accent")]
            lines = [[*offer, (" against the current policy", "muted")]]
        room = height - len(lines)
        for place, finding in enumerate(found[:room]):
            glyph = "✗" if finding.severity == "failure" else "▲"
            title = (f"{glyph} {finding.title}: ", f"bold {finding.severity}")
            lines.insert(place, [title, finding.evidence])
        if self._remedy and (others := found[room:]):
            more = [("  also: ", "muted"), (", ".join(f.title.lower() for f in others), "pressure")]
            lines[-1] = [*offer, *more]
        elif others := found[room:]:
            lines[-1] = [*lines[-1], (f" (+{len(others)} more)", "muted")]
        return lines

    def _all_clear(self) -> Line:
        state = self.deck.state
        if state.sampled and state.boot:
            return [
                (f"{state.boot.server} gives /metrics only: no steps, requests or stalls.", "muted")
            ]
        if state.status and state.status.notices:
            return [(f"! {state.status.notices[0]}", "pressure")]
        if state.total.window(self.deck.view.moment(state.now), WINDOW_S).steps:
            return [("✓ ", "ok"), (f"Nothing wrong in the last {WINDOW_S:.0f} s.", "muted")]
        if self.deck.replay or self.workspace.read_only or self.deck.paused:
            return [(f"No steps in the last {WINDOW_S:.0f} s.", "muted")]
        if self.workspace.demo_running:
            return [("Demo traffic is starting.", "muted")]
        return [("Idle. ", "muted"), ("d", "key"), (" starts demo traffic.", "muted")]
