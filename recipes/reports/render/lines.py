"""Lines of styled text as plain tuples, which are quick to make and to compare."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

from rich.cells import cell_len, set_cell_size

from engine_bridge.support.display import printable

Part = str | tuple[str, str]  # text, or text and its styles: meanings of the palette, or "bold"
Line = Sequence[Part]


def plain(line: Line) -> str:
    return printable("".join(part if isinstance(part, str) else part[0] for part in line))


def width_of(line: Line) -> int:
    return cell_len(plain(line))


def sized(text: str, width: int, *, keep_end: bool = False, right: bool = False) -> str:
    """Untrusted text, padded or cut to `width` columns. `keep_end` cuts its start instead."""
    text = printable(text[-400:] if keep_end else text[:400])
    if (room := width - cell_len(text)) >= 0:
        return " " * room + text if right else text + " " * room
    direction = -1 if keep_end else 1
    return (set_cell_size(text[::direction], width - 1) + "…")[::direction]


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
    rows: list[list[tuple[str, str]]] = [[]]
    used = 0
    for part in line:
        text, style = (part, "") if isinstance(part, str) else part
        for word in filter(None, printable(text).replace(" ", " \0").split("\0")):
            if used + cell_len(word.rstrip()) > width and used > indent:
                rows.append([(" " * indent, "")])
                used = indent
            fits = used + cell_len(word) <= width  # a space past the edge would cut the row short
            rows[-1].append((word if fits else word.rstrip(), style))
            used += cell_len(word)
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
