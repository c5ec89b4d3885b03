"""Finds a trace's format, header and rows, in a table or in JSON."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.parquet import is_parquet
from recipes.load.datasets import columns, layouts, tracelab
from recipes.load.datasets.counts import parse_count
from recipes.load.datasets.json_items import is_json
from recipes.load.datasets.layouts import TraceLayout
from recipes.load.datasets.nesting import json_rows
from recipes.load.datasets.reading import FormatOptions, listed
from recipes.load.datasets.tables import TOTALS, Header, Rows, TableRows, possible_headers
from recipes.load.datasets.text import TextFile, plain_name, refusal
from recipes.load.datasets.times import unit_us

_KEYS_FROM_ROWS = 100
_MAX_NESTING = 4
_OF_USAGE = re.compile(r"usage|tokens_details", re.IGNORECASE)
_REST_OF_PROMPT = re.compile(r"cache(?:creation|write)|^new")


@dataclass
class TraceTable:
    layout: TraceLayout
    header: Header
    rows: Rows
    container: str = ""
    text_rows: TableRows | None = None


class LateKey(Exception):
    """A JSON row has a key that matters, and that the first rows lack. Read the file again."""

    def __init__(self, key: str) -> None:
        self.key = key


def trace_table(file: TextFile, stated: FormatOptions, late_keys: Sequence[str]) -> TraceTable:
    in_json = stated.format == "json" or (stated.format != "table" and is_json(file))
    table = _in_json(file, stated, late_keys) if in_json else _in_text(file, stated)
    if table.layout.name in (layouts.EXPORT.name, layouts.WEKA.name) or table.layout.reply:
        return table  # all that these formats hold is known
    first = list(islice(table.rows, _KEYS_FROM_ROWS))
    try:
        _check_unused(table, [cells for _, cells in first], dict(stated.columns))
    except ValueError as error:
        raise refusal(file.path, table.header.line, error) from None
    return replace(table, rows=chain(first, table.rows))


def _check_unused(table: TraceTable, rows: list[Sequence[Any]], stated: dict[str, str]) -> None:
    """Raise ValueError if the load may depend on a column that the layout does not use."""
    layout, used = table.layout, set(map(plain_name, table.layout.all_columns))
    values = {
        plain_name(cell): [row[at] for row in rows if row[at] not in (None, "")]
        for at, cell in enumerate(table.header.cells)
    }
    unused = {
        c.strip(): values[name] for c in table.header.cells if (name := plain_name(c)) not in used
    }
    if "time" not in stated:
        times = values.get(plain_name(layout.time))
        columns.check_clock(None if times is None else layout.time, times or (), unused)
    if layout.session and layout.pause is None and layout.pause_after is None:
        columns.check_pauses(unused)
    if "prompt" not in stated and not layout.text:
        counts = layout.prompt, layout.output, layout.cached, layout.cache_writes
        counted = {name: values.get(plain_name(name), ()) for name in counts if name}
        if layout.cached:  # the rest of a prompt adds nothing to it, whatever it is called
            unused = {
                c: held for c, held in unused.items() if not _REST_OF_PROMPT.search(plain_name(c))
            }
        columns.check_tokens(layout.prompt, counted, unused)


def _choose(
    file: TextFile, headers: Sequence[Header], stated: FormatOptions
) -> tuple[TraceLayout, Header]:
    if any({"runid", "stepclass"} <= set(header.names) for header in headers):
        raise BadInput(
            f"{file.path} holds a run's steps; for a trace, export it with --view requests"
        )
    with_text = partial(layouts.text_layout, column=stated.prompt_column)
    with_stated = partial(layouts.own_layout, stated=dict(stated.columns))
    finders = layouts.find_layout, with_stated, with_text, layouts.nearest_layout
    for find in (with_text,) if stated.prompt_column else finders:
        for header in headers:
            if layout := find(header.names):
                try:
                    return _checked(layout, header, stated), header
                except ValueError as error:
                    raise refusal(file.path, header.line, error) from None
    widest = max(headers, key=lambda header: len(header.cells), default=None)
    names = [name for header in headers for name in header.names]
    wanted = [stated.prompt_column, *dict(stated.columns).values()]
    if missing := next(
        (c for c in wanted if c and plain_name(c) not in names), stated.prompt_column
    ):
        raise BadInput(
            f"{file.path} has no column {missing!r}, only "
            f"{listed(widest.cells if widest else ['one'])}"
        )
    raise BadInput(
        f"{file.path} is not a trace: it needs one of these sets of columns: "
        f"{layouts.known_columns()}. Name others with "
        'columns = {time = "NAME", prompt = "NAME", output = "NAME"}. '
        'A file of prompt text goes in a cell of kind "prompts"'
    )


def _checked(layout: TraceLayout, header: Header, stated: FormatOptions) -> TraceLayout:
    named = layouts.NAMED.get(stated.format or "")
    if named and (named.name != layout.name or layout is layouts.MOONCAKE):
        layout = replace(named, text=named.text and layout.text)
    if layout.text and plain_name(layout.text) not in header.names:
        layout = replace(layout, text=None, needs=("prompt",))
    return layout.for_header(header.cells, dict(stated.columns))


def _in_text(file: TextFile, stated: FormatOptions) -> TraceTable:
    layout, header = _choose(file, list(possible_headers(file)), stated)
    table = TableRows(file, header)
    rows = iter(table)
    for line, cells in rows:
        if layout.text or any(character.isdigit() for character in "".join(cells)):
            rows = chain([(line, cells)], rows)
            break
        # A row of units, or the rule under a Markdown table's header.
        row = dict(zip(header.names, cells, strict=False))
        if unit_us(unit := plain_name(row.get(plain_name(layout.time), ""))):
            layout = replace(layout, unit=unit)
    rows = _without_totals(rows, table, layout)
    return TraceTable(layout, header, rows, header.container, table)


def _without_totals(
    rows: Iterator[tuple[int, list[str]]], table: TableRows, layout: TraceLayout
) -> Iterator[tuple[int, list[str]]]:
    """The rows less any totals. In a column of labels `sum` may be an ordinary row's label, so
    there a row counts as a total only if its figures show that."""
    names, separator = table.header.names, table.header.separator
    labelled = names[0] not in map(plain_name, filter(None, layout.columns))
    time_at, prompt_at = (
        names.index(name) if (name := plain_name(column)) in names else None
        for column in (layout.time, layout.prompt)
    )
    so_far = 0
    for line, cells in rows:
        prompt = None
        if labelled and prompt_at is not None:
            with suppress(ValueError):
                prompt = parse_count(cells[prompt_at], "", separator)
        if cells[0] in TOTALS:
            untimed = time_at is not None and not cells[time_at].strip()
            if not labelled or untimed or (prompt_at is not None and prompt in (None, so_far)):
                table.passed_over += 1
                continue
        so_far += prompt or 0
        yield line, cells


def _in_json(file: TextFile, stated: FormatOptions, late_keys: Sequence[str]) -> TraceTable:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, item in json_rows(file):
            if not isinstance(item, dict):
                raise refusal(file.path, line, f"a request must be an object, not {item!r:.40}")
            try:
                yield line, tracelab.with_times(item) if "timing_events" in item else item
            except ValueError as error:
                raise refusal(file.path, line, error) from None

    rest = records()
    if not (first := list(islice(rest, _KEYS_FROM_ROWS))):
        raise BadInput(f"{file.path} has no requests")
    named = {plain_name(column) for _, column in stated.columns}
    found = (key for _, record in first for key in _flat(record, named))
    keys = {plain_name(key): key for key in (*found, *late_keys)}
    layout, header = _choose(file, [Header(first[0][0], ",", list(keys.values()))], stated)
    # A later request may have a key that the first ones lack.
    late = (layout.max_tokens, layout.block_ids)
    cells = header.cells + [name for name in late if name and plain_name(name) not in keys]
    header = replace(header, cells=cells)
    container = "Parquet" if is_parquet(file.path) else "JSON"
    return TraceTable(layout, header, _aligned(chain(first, rest), header.names, named), container)


def _aligned(
    records: Iterable[tuple[int, dict[str, Any]]], names: list[str], named: set[str]
) -> Rows:
    seen = set(names)
    for line, record in records:
        flat = _flat(record, named)
        plain = {plain_name(key): value for key, value in flat.items()}
        if not seen.issuperset(plain):
            for key in flat:
                if plain_name(key) not in seen and columns.is_known(key):
                    raise LateKey(key)
            seen.update(plain)
        yield line, [plain.get(name) for name in names]


def _flat(record: dict[str, Any], named: set[str]) -> dict[str, Any]:
    """The record, with each nested value that tells of usage or is `named` as `outer.inner`."""
    if dict not in map(type, record.values()):
        return record
    nested = _nested(record, "", _MAX_NESTING)
    return record | {
        path: value for path, value in nested if _OF_USAGE.search(path) or plain_name(path) in named
    }


def _nested(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if type(value) is not dict:
            yield prefix + key, value
        elif depth:
            yield from _nested(value, f"{prefix}{key}.", depth - 1)
