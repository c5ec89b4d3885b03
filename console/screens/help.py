"""What this screen shows and which keys it takes, made from its bindings."""

from collections.abc import Iterable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen

from console.screens.base import ConsoleScreen
from console.widgets.canvas import Canvas
from recipes.reports.render.lines import Line, side_by_side, wrapped

_WIDTH = 74
_EVERYWHERE = {
    "1 to 9": "Go to a screen",
    ":": "Command palette",
    "d": "Demo traffic on or off",
    "t": "Light or dark theme",
    "↑ ↓ j k": "Move in a list",
    "esc ⌫": "Back",
    "mouse": "Click, or use the wheel",
    "q": "Quit",
}
_QUITTING = "Quitting leaves an attached engine running, and stops one that the console started."


class HelpScreen(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss", "Close")]

    def __init__(self, about: ConsoleScreen) -> None:
        super().__init__()
        self._about = about.HELP
        own = [active.binding for active in about.active_bindings.values() if active.node is about]
        self._keys = {
            binding.action: (
                about.app.get_key_display(binding),
                binding.tooltip or binding.description,
            )
            for binding in reversed(own)
            if binding.description
            and "focus" not in binding.action
            and "copy" not in binding.action
        }

    def compose(self) -> ComposeResult:
        text = Canvas()
        everywhere = _key_lines(_EVERYWHERE.items())
        half = len(everywhere) // 2
        text.show(
            [
                *wrapped([self._about], _WIDTH),
                (),
                *_key_lines(reversed(self._keys.values())),
                (),
                *side_by_side([everywhere[:half], everywhere[half:]], _WIDTH // 2),
                (),
                *wrapped([(_QUITTING, "muted")], _WIDTH),
            ]
        )
        box = VerticalScroll(text)
        box.border_title, box.border_subtitle = "Help", "esc closes"
        yield box


def _key_lines(keys: Iterable[tuple[str, str]]) -> list[Line]:
    return [[(key.rjust(8), "key"), f"  {does}"] for key, does in keys]
