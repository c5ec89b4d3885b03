"""What commands print: results on stdout, progress and notes on stderr. Text is never markup."""

import sys
from collections.abc import Collection, Iterable, Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine_bridge.support.display import printable

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_json(value: object) -> None:
    """Takes structs, dataclasses, pydantic models and paths. NaN and infinity become null."""
    encoded = msgspec.json.encode(value, enc_hook=_plain)
    sys.stdout.write(msgspec.json.format(encoded, indent=2).decode() + "\n")


def note(message: str, style: str = "") -> None:
    err.print(Text(printable(message, keep_lines=True), style), soft_wrap=True)


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    title: str | None = None,
) -> Table:
    """A table of plain cells, with None as `-`. `right` names the right-aligned columns."""
    result = Table(
        title=None if title is None else _cell(title),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for header in headers:
        justify = "right" if header in right else "left"
        result.add_column(_cell(header), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(value: object) -> Text:
    return value if isinstance(value, Text) else Text("-" if value is None else printable(value))


def _plain(value: object) -> object:
    dump = getattr(value, "model_dump", None)
    return dump(mode="json") if dump else str(value)
