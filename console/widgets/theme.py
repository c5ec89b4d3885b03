"""The palette as Textual's themes, and as the styles that lines of text name."""

from rich.theme import Theme as Styles
from textual.theme import BUILTIN_THEMES, Theme

from recipes.reports.render.palette import COLOURS


def _colours(dark: bool) -> dict[str, str]:
    return {meaning: each.dark if dark else each.light for meaning, each in COLOURS.items()}


def _theme(name: str, dark: bool) -> Theme:
    colour = _colours(dark)
    return Theme(
        name=name,
        dark=dark,
        primary=colour["accent"],
        accent=colour["accent"],
        warning=colour["pressure"],
        error=colour["failure"],
        success=colour["ok"],
        foreground=colour["ink"],
        background=colour["page"],
        surface=colour["page"],
        panel=colour["panel"],
        variables={
            "border-blurred": colour["faint"],
            "scrollbar": colour["faint"],
            "scrollbar-background": colour["page"],
        },
    )


DARK = _theme("stepdeck-dark", dark=True)
LIGHT = _theme("stepdeck-light", dark=False)
PLAIN = BUILTIN_THEMES["ansi-dark"]  # the terminal's own colours, for NO_COLOR


def styles(theme: Theme) -> Styles:
    """A style for each meaning of the palette, for a `key`, and for what is `selected`."""
    if theme is PLAIN:
        bold = dict.fromkeys(("stall", "pressure", "failure", "key"), "bold")
        return Styles(
            dict.fromkeys(COLOURS, "none") | bold | {"faint": "dim", "selected": "reverse"}
        )
    colour = _colours(theme.dark)
    return Styles(
        colour | {"key": f"bold {colour['accent']}", "selected": f"on {colour['selected']}"}
    )
