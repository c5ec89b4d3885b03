"""The colour of each meaning, for the console, a plain terminal and HTML alike."""

from typing import NamedTuple

from rich.theme import Theme

from recipes.reports.document import Tone


class Colour(NamedTuple):
    dark: str  # on a dark background
    light: str
    terminal: str  # the nearest of a terminal's own colours, for where the background is unknown


_INK = Colour("#d7dde8", "#1e2530", "default")

COLOURS = {
    "decode": Colour("#56b6f2", "#0b69b0", "blue"),
    "prefill": Colour("#bb9af7", "#7a43c9", "magenta"),
    "stall": Colour("#f7a23b", "#b35400", "dark_orange"),  # decodes that were held up
    "pressure": Colour("#e8df72", "#756a00", "yellow"),  # a queue, a full pool or a warning
    "failure": Colour("#ff6b74", "#c4242f", "red"),
    "ok": Colour("#7ccf8a", "#1d7a35", "green"),
    "accent": Colour("#5fd4c4", "#00766c", "cyan"),  # what the operator can do, or has set
    "arm-a": _INK,
    "arm-b": Colour("#f58fd0", "#b5277f", "bright_magenta"),
    "arm-c": Colour("#a9d95b", "#4f7a00", "bright_green"),
    "arm-d": Colour("#4fb8c9", "#0a7f95", "bright_cyan"),
    "arm-e": Colour("#8c9cff", "#3f4fc4", "bright_blue"),
    "arm-f": Colour("#d9a08a", "#8f4a30", "bright_red"),
    "ink": _INK,  # no meaning
    "muted": Colour("#8b95a7", "#5d6675", "dim"),
    "faint": Colour("#3d4656", "#bcc3ce", "dim"),
    "page": Colour("#11151c", "#fbfbfc", "default"),
    "panel": Colour("#1b222e", "#e8ebf0", "default"),
    "selected": Colour("#2b3a52", "#d3e2f5", "reverse"),
}
TONE_COLOURS: dict[Tone, str] = {
    "plain": "",
    "good": "ok",
    "bad": "failure",
    "warn": "pressure",
    "dim": "muted",
}

# A rich console with this theme takes each meaning as the name of a style.
TERMINAL_THEME = Theme({meaning: colour.terminal for meaning, colour in COLOURS.items()})
