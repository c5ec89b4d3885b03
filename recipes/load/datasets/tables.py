"""Reads CSV-like tables: finds the separator and the header, and skips titles and notes."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from recipes.load.datasets.text import MAX_RECORD_CHARS, TextFile, plain_name, refusal

HEADER_SEARCH_LINES = 50
ONE_COLUMN = "\x1f"  # as a separator, which no text holds
_SEPARATORS = ",;\t|"
TOTALS = {
    spell(word) + colon
    for word in ("total", "totals", "sum", "grand total")
    for spell in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
}

Rows = Iterator[tuple[int, Sequence[Any]]]  # each with its line

csv.field_size_limit(MAX_RECORD_CHARS)


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [plain_name(cell) for cell in self.cells]

    @property
    def container(self) -> str:
        return f"a table whose header is line {self.line}" if self.line > 1 else "a table"


def possible_headers(file: TextFile) -> Iterator[Header]:
    """Each of the first lines, under each separator that splits it."""
    for number, line in enumerate(file.head.split("\n")[:HEADER_SEARCH_LINES], 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if len(cells) > 1:
                yield Header(number, separator, cells)


class TableRows:
    """The rows below the header, each with its line and at least as many cells as the header."""

    def __init__(self, file: TextFile, header: Header) -> None:
        self.header = header
        self.passed_over = 0  # notes and totals
        self._file = file

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        header, path = self.header, self._file.path
        width = len(header.cells)
        lines = islice(self._file.lines(), header.line, None)
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
        end = header.line
        try:
            for cells in reader:
                line, end = end + 1, header.line + reader.line_num
                if not cells or cells == header.cells:
                    continue
                if not cells[0].strip() and not "".join(cells).strip():
                    continue
                if len(cells) != width:
                    if cells[0].startswith(("#", "```")):
                        self.passed_over += 1
                        continue
                    if "".join(cells[width:]).strip():
                        cause = f"{len(cells)} cells under {width} column names"
                        fix = f"quote values that hold {header.separator!r}"
                        raise refusal(path, line, f"{cause}; {fix}")
                    cells += [""] * (width - len(cells))
                yield line, cells
        except csv.Error:
            raise refusal(path, end + 1, "a quotation mark is misplaced or not closed") from None
