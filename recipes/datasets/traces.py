"""Trace files, recognised by their content."""

import json
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import unit_seconds
from recipes.datasets.counts import parse_count
from recipes.datasets.json_items import is_json, json_items
from recipes.datasets.layouts import (
    EXPORT,
    SECONDS,
    TraceLayout,
    find_layout,
    known_columns,
    nearest_layout,
)
from recipes.datasets.rows import BLOCK_TOKENS, Trace
from recipes.datasets.tables import Header, Rows, possible_headers, table_rows
from recipes.datasets.text import TextFile, open_dataset, plain_name, refusal
from recipes.datasets.times import AmbiguousTime, TimeColumn
from recipes.datasets.trials import COLUMNS, TrialSequence

MAX_LINES = 100_000_000


def read_trace(path: Path) -> Trace:
    """Every request of the file, in order of arrival."""
    # Only times and counts are read, so a stray byte in another column does no harm.
    with open_dataset(path, errors="replace") as file:
        layout, header, rows = _json_table(file) if is_json(file) else _text_table(file)
        if layout is EXPORT:
            return _collect_requests(str(path), header, rows)
        return _collect(str(path), layout, header, rows).in_order()


def stored_requests_trace(source: str, rows: Iterable[Sequence[Any]]) -> Trace:
    """The trace of a stored run, from the COLUMNS of its `requests` view."""
    return _collect_requests(source, Header(0, ",", list(COLUMNS)), enumerate(rows, 1))


def _collect_requests(source: str, header: Header, rows: Rows) -> Trace:
    """Rows of the `requests` view as a trace, with the run's trials one after another."""
    trials = TrialSequence(source, header)
    trace = _collect(source, EXPORT, header, trials.replayable(rows))
    assert trace.at_us is not None
    return replace(
        trace,
        at_us=trials.end_to_end(trace.at_us),
        skipped=trials.skipped,
        origin=trials.origin(trace.at_us),
    ).in_order()


def _choose(path: Path, headers: Sequence[Header]) -> tuple[TraceLayout, Header]:
    if any({"runid", "stepclass"} <= set(header.names) for header in headers):
        raise BadInput(f"{path} holds a run's steps; for a trace, export it with --view requests")
    for find in (find_layout, nearest_layout):
        for header in headers:
            if layout := find(header.names):
                try:
                    layout.check(header.cells)
                except ValueError as error:
                    raise refusal(path, header.line, error) from None
                return layout, header
    raise BadInput(
        f"{path} is not a trace: it needs one of these sets of columns: {known_columns()}. "
        f'A file of prompt text goes in a cell of kind "prompts"'
    )


def _text_table(file: TextFile) -> tuple[TraceLayout, Header, Rows]:
    layout, header = _choose(file.path, list(possible_headers(file)))
    rows = table_rows(file, header)
    for line, cells in rows:
        if any(character.isdigit() for character in "".join(cells)):
            return layout, header, chain([(line, cells)], rows)
        # A row of units, or the rule under a Markdown table's header.
        unit = plain_name(
            dict(zip(header.names, cells, strict=False)).get(plain_name(layout.time), "")
        )
        if (
            layout.unit_us
            and (seconds := unit_seconds(unit))
            and seconds * SECONDS != layout.unit_us
        ):
            expected = "seconds" if layout.unit_us == SECONDS else "milliseconds"
            raise refusal(file.path, line, f"{layout.time} must be in {expected}, not {unit}")
    return layout, header, rows


def _json_table(file: TextFile) -> tuple[TraceLayout, Header, Rows]:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, item in json_items(file):
            if not isinstance(item, dict):
                raise refusal(file.path, line, f"a request must be an object, not {item!r:.40}")
            yield line, item

    rest = records()
    if (first := next(rest, None)) is None:
        raise BadInput(f"{file.path} has no requests")
    layout, header = _choose(file.path, [Header(first[0], ",", list(first[1]))])
    # A later request may have a key that the first one lacks.
    extra = [name for name in (layout.max_tokens, layout.block_ids) if name]
    cells = header.cells + [name for name in extra if plain_name(name) not in header.names]
    header = Header(header.line, header.separator, cells)
    return layout, header, _aligned(chain([first], rest), header.names)


def _aligned(records: Iterable[tuple[int, dict[str, Any]]], names: list[str]) -> Rows:
    for line, record in records:
        plain = {plain_name(key): value for key, value in record.items()}
        yield line, [plain.get(name) for name in names]


def _collect(path: str, layout: TraceLayout, header: Header, rows: Rows) -> Trace:
    places = {name: index for index, name in enumerate(header.names)}
    time_at, _, _, limit_at, blocks_at = (
        places.get(plain_name(column)) if column else None for column in layout.columns
    )
    prompt_at, output_at = places[plain_name(layout.prompt)], places[plain_name(layout.output)]
    separator = header.separator
    times = TimeColumn(layout.time, layout.unit_us, separator)
    lines, prompts, outputs, limits = (array("i") for _ in range(4))
    block_ids = []
    skipped = 0
    for line, cells in rows:
        try:
            prompt = parse_count(cells[prompt_at], layout.prompt, separator)
            output = limit = parse_count(cells[output_at], layout.output, separator)
            if not (prompt and output):
                skipped += 1
                continue
            if limit_at is not None and cells[limit_at] not in (None, ""):
                limit = max(output, parse_count(cells[limit_at], "max_tokens", separator))
            if time_at is not None:
                times.add(cells[time_at])
            if blocks_at is not None:
                block_ids.append(_block_ids(cells[blocks_at], prompt))
        except ValueError as error:
            raise refusal(path, line, error) from None
        if line > MAX_LINES:
            raise BadInput(f"{path} has more than the limit of {MAX_LINES:,} lines; split it")
        lines.append(line)
        prompts.append(prompt)
        outputs.append(output)
        limits.append(limit)
    try:
        at_us = None if time_at is None else times.microseconds()
    except AmbiguousTime as error:
        raise refusal(path, lines[error.index], error) from None
    return Trace(
        source=path,
        format=layout.name,
        lines=np.asarray(lines),
        at_us=at_us,
        prompt_tokens=np.asarray(prompts),
        output_tokens=np.asarray(outputs),
        max_tokens=np.asarray(limits),
        block_ids=block_ids,
        skipped=skipped,
        origin=times.origin,
    )


def _block_ids(value: object, prompt_tokens: int) -> tuple[int, ...]:
    if value is None or value == "":
        return ()
    try:
        ids = json.loads(value) if isinstance(value, str) else value
        if not isinstance(ids, list) or any(type(each) is float and each % 1 for each in ids):
            raise ValueError
        whole = tuple(map(int, ids))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"hash_ids must be a list of whole numbers, not {value!r:.40}") from None
    if len(whole) > (blocks := math.ceil(prompt_tokens / BLOCK_TOKENS)):
        raise ValueError(
            f"there are {len(whole)} hash_ids, but {prompt_tokens} tokens make {blocks} blocks of "
            f"{BLOCK_TOKENS}; traces with another block size are not read"
        )
    return whole
