"""Colours by meaning. Text names a style, such as "prefill", and the theme in force colours it."""

from rich.theme import Theme as Styles
from textual.theme import BUILTIN_THEMES, Theme

# Each meaning on a dark and on a light background.
_COLOURS = {
    "decode": ("#56b6f2", "#0b69b0"),
    "prefill": ("#bb9af7", "#7a43c9"),
    "stall": ("#f2b04c", "#a35f00"),
    "failure": ("#ff6b74", "#c4242f"),
    "ok": ("#7ccf8a", "#1d7a35"),
    "accent": ("#5fd4c4", "#00766c"),
    "arm-a": ("#d7dde8", "#1e2530"),
    "arm-b": ("#f58fd0", "#b5277f"),
    "arm-c": ("#c9d66b", "#6b7400"),
    "arm-d": ("#5fd4c4", "#00766c"),
    "muted": ("#8b95a7", "#5d6675"),
    "faint": ("#3d4656", "#bcc3ce"),
}
_SELECTED = ("on #2b3a52", "on #d3e2f5")


def _theme(name: str, side: int, background: str, panel: str, foreground: str) -> Theme:
    colour = {meaning: pair[side] for meaning, pair in _COLOURS.items()}
    return Theme(
        name=name,
        dark=not side,
        primary=colour["decode"],
        accent=colour["accent"],
        warning=colour["stall"],
        error=colour["failure"],
        success=colour["ok"],
        foreground=foreground,
        background=background,
        surface=background,
        panel=panel,
        variables={
            "border-blurred": colour["faint"],
            "scrollbar": colour["faint"],
            "scrollbar-background": background,
        },
    )


DARK = _theme("stepdeck-dark", 0, "#11151c", "#1b222e", "#d7dde8")
LIGHT = _theme("stepdeck-light", 1, "#fbfbfc", "#e8ebf0", "#1e2530")
PLAIN = BUILTIN_THEMES["ansi-dark"]  # the terminal's own colours, for NO_COLOR


def styles(theme: Theme, coloured: bool) -> Styles:
    if coloured:
        named = {meaning: pair[not theme.dark] for meaning, pair in _COLOURS.items()}
        named["selected"] = _SELECTED[not theme.dark]
    else:
        named = dict.fromkeys(_COLOURS, "none")
        named |= {"stall": "bold", "failure": "bold", "faint": "dim", "selected": "reverse"}
    named["pressure"] = named["stall"]
    named["key"] = f"bold {named['accent']}".removesuffix(" none")
    # Reports name their tones as terminal colours.
    named |= {"green": named["ok"], "red": named["failure"], "yellow": named["stall"]}
    return Styles(named | {"dim": named["muted"]})
