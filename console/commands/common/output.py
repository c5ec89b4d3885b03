"""What commands print: results on stdout, progress and notes on stderr. Text is never markup."""

import io
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TextIO

import msgspec
from rich.console import Console
from rich.text import Text

from engine_bridge.support.display import printable
from recipes.reports.document import Column, Phrase, Table
from recipes.reports.render.palette import TERMINAL_THEME
from recipes.reports.render.table import FittedTable

out = Console(markup=False, emoji=False, highlight=False, theme=TERMINAL_THEME)
err = Console(markup=False, emoji=False, highlight=False, theme=TERMINAL_THEME, stderr=True)


class _Terminal(io.StringIO):
    def write(self, text: str) -> int:
        return sys.stdout.write(printable(text.replace("\r\n", "\n"), keep_lines=True))


def data_out() -> TextIO:
    """Stdout for CSV, JSON and the like: exact in a file or a pipe, and inert on a terminal."""
    return _Terminal() if sys.stdout.isatty() else sys.stdout


def print_json(value: object) -> None:
    """Takes structs, dataclasses, pydantic models and paths. NaN and infinity become null."""
    encoded = msgspec.json.encode(value, enc_hook=_plain)
    data_out().write(msgspec.json.format(encoded, indent=2).decode() + "\n")


def note(message: str, style: str = "") -> None:
    err.print(Text(printable(message, keep_lines=True), style), soft_wrap=True)


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    spare: Collection[str] = (),
    title: str | None = None,
) -> None:
    """None is shown as `-`. The `right` columns hold figures; the `spare` ones may be dropped."""
    columns = [Column(header, header in right, header in spare) for header in headers]
    if title:
        out.print(Text(printable(title), "bold"))
    out.print(FittedTable(Table(columns, [list(map(_cell, row)) for row in rows])))


def _cell(value: object) -> str | Phrase:
    return value if isinstance(value, Phrase) else "-" if value is None else str(value)


def _plain(value: object) -> object:
    dump = getattr(value, "model_dump", None)
    return dump(mode="json") if dump else str(value)
