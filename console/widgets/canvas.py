"""Lines of styled text that repaint only where they changed."""

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from engine_bridge.support.display import printable
from recipes.reports.render.lines import Line, Part, wrapped


def hint(text: str) -> list[Part]:
    """A muted line in which each `key` in backticks stands out. Not for users' text."""
    return [(words, "key" if i % 2 else "muted") for i, words in enumerate(text.split("`"))]


def labelled(facts: Mapping[str, Line]) -> list[Line]:
    """A line for each fact that is not empty, after its name. Wrap them with an indent of 9."""
    return [[(name.ljust(9), "muted"), *parts] for name, parts in facts.items() if parts]


def to_strip(line: Line, width: int, base: Style, console: Console) -> Strip:
    """Render a line. All text reaches the terminal here, so users' text is escaped here."""
    segments = []
    for part in line:
        text, names = (part, "") if isinstance(part, str) else part
        style = base
        for name in names.split():
            style += console.get_style(name)
        if text:
            segments.append(Segment(printable(text), style))
    strip = Strip(segments)
    if strip.cell_length > width > 0:
        strip = Strip.join([strip.crop(0, width - 1), Strip([Segment("…", base)])])
    return strip.adjust_cell_length(width, base)


class Canvas(Widget):
    """A text widget that repaints only the lines that changed; Textual's Static repaints all."""

    ALLOW_SELECT = False

    class Resized(Message):
        """The canvas has a new size, so its screen must draw it again."""

    def __init__(self, title: str = "", *, id: str | None = None, classes: str = "") -> None:
        super().__init__(id=id, classes=classes)
        self._title = ""
        self.retitle(title)
        self.lines: Sequence[Line] = ()
        self.auto_links = False

    def show(self, lines: Sequence[Line]) -> None:
        before, self.lines = self.lines, lines
        if len(before) != len(lines):
            self.refresh(layout=self.styles.auto_dimensions)
        elif changed := [y for y, line in enumerate(lines) if line != before[y]]:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def show_wrapped(self, lines: Iterable[Line], indent: int = 0) -> None:
        width = self.size.width or self.app.size.width - 2  # it has no size before its first layout
        self.show([row for line in lines for row in wrapped(line, width, indent)])

    def retitle(self, title: str) -> None:
        if title != self._title:
            self._title = title
            self.border_title = Content(printable(title))

    def on_resize(self) -> None:
        self.post_message(self.Resized())

    def get_content_height(self, *_: object) -> int:
        return len(self.lines)

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else ()
        return to_strip(line, self.size.width, self.rich_style, self.app.console)
