"""Tells a table of prompts from lines of text, which may hold commas and the word "prompt" too."""

import csv
import re
from collections.abc import Sequence
from itertools import islice

from engine_bridge.protocol.errors import BadInput
from recipes.load.datasets.layouts import find_layout
from recipes.load.datasets.prompt_items import CONVERSATION_KEYS, IS_A_TRACE, TEXT_KEYS
from recipes.load.datasets.reading import FormatOptions, listed
from recipes.load.datasets.tables import ONE_COLUMN, Header, possible_headers
from recipes.load.datasets.text import TextFile, plain_name, refusal

_ROWS_SEEN = 50
_SENTENCE_END = re.compile(r"[.?!:。？！][\"')]?\s*$")
_NUMBER = re.compile(r'"?\d[\d.,]*"?')
_NAME = re.compile(r"(?:[^\W\d][\w.#()/-]*(?: [\w.#()/-]+){0,5})?")


def prompt_header(file: TextFile, stated: FormatOptions) -> Header | None:
    """A table's header, or None for lines of text. Refuses a table with no known prompt column."""
    column = stated.prompt_column
    wanted = {plain_name(column)} if column else {*TEXT_KEYS, *CONVERSATION_KEYS}
    lines = file.head.split("\n")
    first = next(number for number, line in enumerate(lines, 1) if line.strip())
    headers = list(possible_headers(file))
    table_stated = bool(column or stated.format)
    for header in headers:
        if not wanted.isdisjoint(header.names):
            bare = header.line == first and " " not in lines[first - 1].strip()
            if table_stated or bare or _full_row_share(lines, header) > 0.5:
                return header
        elif not column and find_layout(header.names):
            raise refusal(file.path, header.line, IS_A_TRACE)
    alone = Header(first, ONE_COLUMN, [lines[first - 1].strip().strip('"')])
    if alone.names[0] in wanted and (table_stated or _NAME.fullmatch(alone.cells[0])):
        return alone
    unknown = next((header for header in headers if _is_surely_a_table(lines, header)), None)
    if unknown is None and not table_stated and not _is_numeric_column(lines, alone):
        return None
    cells = (unknown or next(iter(headers), alone)).cells
    if column:
        raise BadInput(f"{file.path} has no column {column!r}, only {listed(cells)}")
    raise BadInput(
        f"{file.path} is a table, and no column is known to hold its prompts; set prompt_column "
        f'to one of {listed(cells)}, or format = "text" if each line is a prompt'
    )


def _is_surely_a_table(lines: Sequence[str], header: Header) -> bool:
    """Whether these lines cannot be prose, which has spaced commas in varying numbers."""
    spaced = header.separator != "\t" and header.separator + " " in lines[header.line - 1]
    named = all(_NAME.fullmatch(cell.strip()) for cell in header.cells)
    return named and not spaced and _full_row_share(lines, header) == 1


def _is_numeric_column(lines: Sequence[str], header: Header) -> bool:
    """Whether the first line is a column name with only numbers below it."""
    below = [line.strip() for line in lines[header.line : header.line + _ROWS_SEEN] if line.strip()]
    return bool(below and _NAME.fullmatch(header.cells[0]) and all(map(_NUMBER.fullmatch, below)))


def _full_row_share(lines: Sequence[str], header: Header) -> float:
    """The fraction of the next rows that are as wide as the header; 0 if it reads as prose."""
    if _SENTENCE_END.search(header.cells[-1]) and header.separator + " " in lines[header.line - 1]:
        return 0.0
    below = (line + "\n" for line in lines[header.line :])
    rows = csv.reader(below, delimiter=header.separator, skipinitialspace=True)
    filled = (row for row in rows if "".join(row).strip() and not row[0].startswith("```"))
    widths = [len(row) for row in islice(filled, _ROWS_SEEN)]
    return widths.count(len(header.cells)) / len(widths) if widths else 0.0
