"""A terminal's screen as an SVG. Blocks, rules and braille are shapes, so no font can bend them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from html import escape
from itertools import groupby

import pyte

CELL_W, CELL_H, FONT, MARGIN = 9, 18, 15, 10
_FONTS = "'DejaVu Sans Mono',Menlo,Consolas,monospace"
_DEFAULT_INK, _DEFAULT_PAPER = "#dddddd", "#000000"
_BLOCKS = "▁▂▃▄▅▆▇█"
_BRAILLE_DOTS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))
# The arms of each box-drawing glyph: left, right, up and down.
_ARMS = {
    "─": "lr",
    "│": "ud",
    "┤": "lud",
    "┴": "lru",
    "┼": "lrud",
    "└": "ru",
    "╭": "rd",
    "╮": "ld",
    "╰": "ru",
    "╯": "lu",
}


def to_svg(screen: pyte.Screen) -> str:
    backs: dict[str, list[str]] = defaultdict(list)
    shapes: dict[str, list[str]] = defaultdict(list)
    words = []
    rows = [[screen.buffer[y][x] for x in range(screen.columns)] for y in range(screen.lines)]
    background = Counter(_look(cell)[1] for row in rows for cell in row).most_common(1)[0][0]
    for row, cells in enumerate(rows):
        column, y = 0, row * CELL_H
        for (ink, paper, bold), alike in groupby(cells, _look):
            text = "".join(cell.data[:1] or " " for cell in alike)
            if paper != background:
                backs[paper].append(_box(column * CELL_W, y, len(text) * CELL_W, CELL_H))
            weight = ' font-weight="bold"' if bold else ""
            for found in re.finditer(r"[!-~]+(?: [!-~]+)*|\S", text):
                x, word = (column + found.start()) * CELL_W, found[0]
                if drawn := list(_shapes(word, x, y)):
                    shapes[ink] += drawn
                else:
                    place = f'x="{x}" y="{y + 14}" textLength="{len(word) * CELL_W}"'
                    words.append(f'<text {place} fill="{ink}"{weight}>{escape(word)}</text>')
            column += len(text)
    width, height = screen.columns * CELL_W + 2 * MARGIN, len(rows) * CELL_H + 2 * MARGIN
    layers = (*backs.items(), *shapes.items())
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
            f' width="{width}" font-family="{_FONTS}" font-size="{FONT}">',
            f'<rect width="{width}" height="{height}" rx="8" fill="{background}"/>',
            f'<g transform="translate({MARGIN} {MARGIN})">',
            *(f'<path fill="{colour}" d="{"".join(parts)}"/>' for colour, parts in layers),
            *words,
            "</g></svg>\n",
        ]
    )


def _look(cell: pyte.screens.Char) -> tuple[str, str, bool]:
    ink, paper = (
        f"#{colour}" if re.fullmatch("[0-9a-f]{6}", colour) else default
        for colour, default in ((cell.fg, _DEFAULT_INK), (cell.bg, _DEFAULT_PAPER))
    )
    return (paper, ink, cell.bold) if cell.reverse else (ink, paper, cell.bold)


def _box(x: float, y: float, width: float, height: float) -> str:
    return f"M{x:g} {y:g}h{width:g}v{height:g}h{-width:g}z"


def _shapes(glyph: str, x: int, y: int) -> Iterator[str]:
    if len(glyph) > 1:
        return
    if glyph in _BLOCKS:
        height = CELL_H * (_BLOCKS.index(glyph) + 1) / 8
        yield _box(x, y + CELL_H - height, CELL_W, height)
    elif "\u2800" < glyph <= "\u28ff":
        for bit, (across, down) in enumerate(_BRAILLE_DOTS):
            if ord(glyph) >> bit & 1:
                yield _box(x + 1 + across * 4.5, y + 1 + down * 4.5, 2.5, 2.5)
    elif glyph == "━":
        yield _box(x, y + 7, CELL_W, 4)
    else:
        arms = {"l": (0, 9, 5, 1), "r": (4, 9, 5, 1), "u": (4, 0, 1, 10), "d": (4, 9, 1, 9)}
        for left, top, width, height in (arms[arm] for arm in _ARMS.get(glyph, "")):
            yield _box(x + left, y + top, width, height)
