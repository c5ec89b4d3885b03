"""Lines of styled text that repaint only where they changed."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from engine_bridge.support.display import printable

Part = str | tuple[str, str]  # text, or text and the name of its style
Line = Sequence[Part]


def plain(line: Line) -> str:
    return printable("".join(part if isinstance(part, str) else part[0] for part in line))


def width_of(line: Line) -> int:
    return cell_len(plain(line))


def hint(text: str) -> list[Part]:
    """Quiet words of our own, in which each `key` stands out."""
    return [(words, "key" if i % 2 else "muted") for i, words in enumerate(text.split("`"))]


def runs(cells: Iterable[tuple[str, str]]) -> list[Part]:
    """The same cells, with neighbours of one style joined."""
    groups = groupby(cells, key=itemgetter(1))
    return [("".join([text for text, _ in group]), style) for style, group in groups]


def fitting(width: int, pieces: Iterable[Line], gap: str = "  ") -> list[Part]:
    """As many whole pieces as fit, in order: a figure is dropped, never cut."""
    line: list[Part] = []
    for piece in pieces:
        longer = [*line, (gap, "muted"), *piece] if line else list(piece)
        if line and width_of(longer) > width:
            break
        line = longer
    return line


def wrapped(line: Line, width: int, indent: int = 0) -> list[Line]:
    """`line` broken between words, with its later rows indented."""
    rows: list[list[Part]] = [[]]
    used = 0
    for part in line:
        text, style = (part, "") if isinstance(part, str) else part
        for word in filter(None, printable(text).replace(" ", " \0").split("\0")):
            if used + len(word.rstrip()) > width and used > indent:
                rows.append([" " * indent])
                used = indent
            rows[-1].append((word, style))
            used += len(word)
    return list(rows)


def to_strip(line: Line, width: int, base: Style, console: Console) -> Strip:
    """Every line reaches the terminal through here, which is what keeps users' text plain."""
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
    ALLOW_SELECT = False

    class Resized(Message):
        """Its lines were made for another size."""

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
