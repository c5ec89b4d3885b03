"""Lines of styled text as plain tuples, which are quick to make and to compare."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

from rich.cells import cell_len

from engine_bridge.support.display import printable

Part = str | tuple[str, str]  # text, or text and its styles: meanings of the palette, or "bold"
Line = Sequence[Part]


def plain(line: Line) -> str:
    return printable("".join(part if isinstance(part, str) else part[0] for part in line))


def width_of(line: Line) -> int:
    return cell_len(plain(line))


def join_cells(cells: Iterable[tuple[str, str]]) -> list[Part]:
    """A line from one (character, style) pair for each cell."""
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


def side_by_side(blocks: Sequence[list[Line]], width: int) -> list[Line]:
    """Each block of lines in a column of its own, `width` wide."""
    rows: list[Line] = []
    for y in range(max(map(len, blocks))):
        lines = [block[y] if y < len(block) else () for block in blocks]
        rows.append([part for line in lines for part in (*line, " " * (width - width_of(line)))])
    return rows


def progress_bar(fraction: float, width: int, style: str) -> list[tuple[str, str]]:
    filled = round(min(max(fraction, 0), 1) * width)
    return [("━" * filled, style), ("┈" * (width - filled), "faint")]
