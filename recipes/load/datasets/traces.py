"""Trace files, recognised by their content."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from engine_bridge.protocol.errors import BadInput
from recipes.load.datasets.blocks import MOONCAKE_BLOCK_TOKENS, BlockIds, UnknownBlocks
from recipes.load.datasets.counts import parse_count
from recipes.load.datasets.layouts import CHAT_COLUMNS, EXPORT, MOONCAKE
from recipes.load.datasets.prefix_tree import PrefixTree
from recipes.load.datasets.prompt_items import ItemReader
from recipes.load.datasets.reading import NO_FORMAT_OPTIONS, FormatOptions, Reading
from recipes.load.datasets.rows import (
    DEFAULT_MAX_TOKENS,
    UNKNOWN,
    Integers,
    Text,
    Trace,
    estimated_tokens,
)
from recipes.load.datasets.sessions import Sessions
from recipes.load.datasets.tables import Header
from recipes.load.datasets.text import TextBudget, open_dataset, plain_name, refusal, sendable
from recipes.load.datasets.times import AmbiguousTime, TimeColumn, unit_us
from recipes.load.datasets.trace_tables import LateKey, TraceTable, trace_table
from recipes.load.datasets.trials import COLUMNS, TrialSequence

MAX_LINES = 100_000_000

_LONGEST_USUAL_GAP_US = 60e6
_UNIT_NAMES = {1e6: "seconds", 1e3: "milliseconds", 1: "microseconds", 1e-3: "nanoseconds"}


def read_trace(path: Path, stated: FormatOptions = NO_FORMAT_OPTIONS) -> Trace:
    """Every request of the file, in order of arrival."""
    late_keys: list[str] = []
    while True:
        # A stray byte in a column that is not read does no harm.
        with open_dataset(path, errors="replace") as file:
            table = trace_table(file, stated, late_keys)
            try:
                if table.layout.name == EXPORT.name:
                    return _collect_requests(str(path), table, stated, PrefixTree())
                return _Collector(str(path), table, stated).collect().in_order()
            except LateKey as late:
                late_keys.append(late.key)


def stored_requests_trace(
    source: str, rows: Iterable[Sequence[Any]], prefixes: PrefixTree
) -> Trace:
    """The trace of a stored run, from the COLUMNS of its `requests` view."""
    table = TraceTable(EXPORT, Header(0, ",", list(COLUMNS)), enumerate(rows, 1))
    trace = _collect_requests(source, table, NO_FORMAT_OPTIONS, prefixes)
    return replace(trace, reading=Reading("a trace of its requests"))


def _collect_requests(
    source: str, table: TraceTable, stated: FormatOptions, prefixes: PrefixTree
) -> Trace:
    """Rows of the `requests` view as a trace, with the run's trials one after another."""
    trials = TrialSequence(source, table.header)
    trace = _Collector(source, replace(table, rows=trials.replayable(table.rows)), stated).collect()
    assert trace.at_us is not None
    ignored = tuple(name for name in trace.reading.ignored if name not in COLUMNS)
    trace = replace(
        trace,
        cached_tokens=np.asarray(trials.cached_tokens),
        nodes=np.array([prefixes.numbers.get(ids, UNKNOWN) for ids in trials.ids]),
        reading=replace(trace.reading, ignored=ignored),
        at_us=trials.end_to_end(trace.at_us),
        skipped=trials.skipped,
        priorities=trials.priorities if any(trials.priorities) else (),
        origin=trials.origin(trace.at_us),
    ).in_order()
    return _with_prefixes(trace, prefixes)


def _with_prefixes(trace: Trace, prefixes: PrefixTree) -> Trace:
    """The trace with the tree, to which the requests that it lacks are added."""
    assert trace.nodes is not None and trace.cached_tokens is not None
    if not (trace.cached_tokens.any() or prefixes.shares_any):
        return replace(trace, nodes=None, cached_tokens=None)
    nodes, columns = (
        trace.nodes.copy(),
        (trace.prompt_tokens, trace.output_tokens, trace.cached_tokens),
    )
    for row in np.flatnonzero(nodes == UNKNOWN).tolist():
        prompt, output, cached = (int(column[row]) for column in columns)
        user = trace.users[row] if trace.users else None
        nodes[row] = prefixes.add_guessed(prompt, output, cached, user)
    return replace(trace, prefixes=prefixes, nodes=nodes)


class _Collector:
    def __init__(self, source: str, table: TraceTable, stated: FormatOptions) -> None:
        self._source, self._table, self._stated = source, table, stated
        layout = self._layout = table.layout
        self._places = {name: index for index, name in enumerate(table.header.names)}
        unit, separator = stated.time_unit or layout.unit, table.header.separator
        self._times = TimeColumn(layout.time, unit, separator, stated=bool(stated.time_unit))
        self._blocks = BlockIds(stated.block_tokens)
        self._texts = TextBudget()
        self._sessions = Sessions(layout, self._at, separator)
        self._chats = ItemReader(None) if layout.text in CHAT_COLUMNS else None

    def collect(self) -> Trace:
        layout, separator = self._layout, self._table.header.separator
        time_at, prompt_at, output_at, limit_at, blocks_at, text_at = map(self._at, layout.columns)
        sessions = self._sessions or None
        lines, prompts, outputs, limits = (array("i") for _ in range(4))
        texts: list[Text | None] = []
        skipped, output, text, asked = 0, DEFAULT_MAX_TOKENS, None, None
        for line, cells in self._table.rows:
            try:
                if text_at is not None:
                    text, asked = (
                        self._chat(cells) if self._chats else (self._text(cells[text_at]), None)
                    )
                if text is not None or prompt_at is None:
                    prompt = estimated_tokens(text or "")
                else:
                    prompt = parse_count(cells[prompt_at], layout.prompt, separator)
                if output_at is not None:
                    unsaid = text_at is not None and cells[output_at] in (None, "")
                    given = (asked or DEFAULT_MAX_TOKENS) if unsaid else cells[output_at]
                    output = parse_count(given, layout.output, separator)
                elif self._chats:
                    output = asked or DEFAULT_MAX_TOKENS
                if sessions is not None:
                    prompt += sessions.uncounted_tokens(cells)
                if not (prompt and output):
                    skipped += 1
                    continue
                limit = output
                if limit_at is not None and cells[limit_at] not in (None, ""):
                    limit = max(output, parse_count(cells[limit_at], "max_tokens", separator))
                if sessions is not None:
                    self._add_in_session(len(lines), cells, time_at)
                elif time_at is not None:
                    self._times.add(cells[time_at])
                if blocks_at is not None:
                    self._blocks.add(cells[blocks_at], prompt, line)
            except ValueError as error:
                raise refusal(self._source, line, error) from None
            if line > MAX_LINES:
                limit_text = f"the limit of {MAX_LINES:,} lines"
                raise BadInput(f"{self._source} has more than {limit_text}; split it")
            lines.append(line)
            prompts.append(prompt)
            outputs.append(output)
            limits.append(limit)
            if text_at is not None:
                texts.append(text)
        try:
            block_tokens = self._block_tokens()
            at_us, unit = self._arrivals(block_tokens)
        except AmbiguousTime as error:
            raise refusal(self._source, lines[error.index], error) from None
        except UnknownBlocks as error:
            raise refusal(self._source, error.line, error) from None
        table_rows = self._table.text_rows
        trace = Trace(
            source=self._source,
            reading=Reading(""),
            lines=np.asarray(lines),
            at_us=at_us,
            prompt_tokens=np.asarray(prompts),
            output_tokens=np.asarray(outputs),
            max_tokens=np.asarray(limits),
            block_ids=self._blocks.rows if block_tokens else [],
            block_tokens=block_tokens or MOONCAKE_BLOCK_TOKENS,
            texts=texts,
            has_outputs=output_at is not None
            or bool(self._chats and set(outputs) != {DEFAULT_MAX_TOKENS}),
            rows=len(lines),
            skipped=skipped,
            passed_over=table_rows.passed_over if table_rows else 0,
            origin=self._times.origin,
        )
        if sessions is not None:
            try:
                trace = sessions.joined(trace)
            except AmbiguousTime as error:
                raise refusal(self._source, lines[error.index], error) from None
        return replace(trace, reading=self._reading(unit, block_tokens))

    def _at(self, column: str | None) -> int | None:
        return self._places.get(plain_name(column)) if column else None

    def _text(self, value: object) -> str | None:
        if value is None or value == "":
            return None
        if not isinstance(value, str):
            raise ValueError(f"{self._layout.text} must be text, not {value!r:.40}")
        self._texts.add(value)
        return sendable(value)

    def _chat(self, cells: Sequence[Any]) -> tuple[Text | None, int | None]:
        """A row's whole request, and the output that it asks for."""
        assert self._chats is not None
        row = dict(zip(self._table.header.names, cells, strict=False))
        if (request := row[str(self._layout.text)]) in (None, ""):
            return None, None
        prompt = next(
            self._chats.prompts({"body": row if self._layout.text == "messages" else request})
        )
        self._texts.add(*prompt.texts)
        return prompt.turns[0].messages if prompt.turns else prompt.text, prompt.max_tokens

    def _add_in_session(self, row: int, cells: Sequence[Any], time_at: int | None) -> None:
        """Add a row and its time, which a session's later turn need not have."""
        time = None if time_at is None else cells[time_at]
        timed = time not in (None, "")
        follows = self._sessions.add(row, cells, timed=timed)
        if time_at is None:
            return
        if not timed and (follows or (row and self._layout.reply)):
            self._times.repeat()
        else:
            self._times.add(time)

    def _block_tokens(self) -> int | None:
        if any(self._blocks.rows):
            return self._blocks.block_tokens()
        if self._stated.block_tokens:
            raise BadInput(f"{self._source} has no hash_ids, so block_tokens cannot apply")
        return None

    def _arrivals(self, block_tokens: int | None) -> tuple[Integers | None, str]:
        """The times in microseconds, and their unit in words."""
        stated, times = self._stated.time_unit, self._times
        if self._at(self._layout.time) is None or times.origin:
            if stated:
                raise BadInput(f"{self._source} has no times in numbers, so time_unit cannot apply")
            if not times.origin:
                return None, ""
        at_us, unit = times.microseconds(), "dates"
        if not times.origin:
            size, why = times.unit_us, ""
            if times.unit_by_size:
                why = ", as Unix times"
            elif not (stated or self._layout.unit):
                if self._look_like_milliseconds(at_us, block_tokens):
                    at_us, size = at_us // 1000, unit_us("ms")
                why = ", by the look of them; time_unit can say otherwise"
            unit = _UNIT_NAMES.get(size, f"units of {size / 1e6:g} s") + why
        return at_us, unit

    def _look_like_milliseconds(self, at_us: Integers, block_tokens: int | None) -> bool:
        """Whether `timestamp` is in ms, as Mooncake and AIPerf write it. Others write seconds."""
        sparse = len(at_us) > 1 and np.ptp(at_us) / (len(at_us) - 1) > _LONGEST_USUAL_GAP_US
        if self._layout.prompt != MOONCAKE.prompt:
            if sparse:
                raise BadInput(
                    f"{self._source}: {self._layout.time} has no unit, and as seconds it gives "
                    'under one request a minute; set time_unit, such as "ms" or "s"'
                )
            return False
        if block_tokens == MOONCAKE_BLOCK_TOKENS or self._layout.text or self._layout.pause:
            return True
        return bool(sparse) or not self._times.has_decimals

    def _reading(self, unit: str, block_tokens: int | None) -> Reading:
        layout, header = self._layout, self._table.header
        remarks = {
            layout.time: f" ({unit})",
            layout.block_ids: f" ({block_tokens} tokens each)",
            layout.prompt: " (new tokens only)" if self._sessions.prompts_were_new_tokens else "",
            layout.cached: " (cached)",
            layout.user: " (tenant)",
            layout.pause: " (pause after the last reply)",
            layout.pause_after: " (pause after the reply)",
        }
        used = layout.all_columns + (["tools"] if self._chats else [])
        shown = [
            name
            for name in used
            if name != layout.reply and (name != layout.block_ids or block_tokens)
        ]
        name = layout.name
        if name == MOONCAKE.name and unit.startswith("seconds"):
            name = "GuideLLM"
        return Reading(
            f"a trace of the {name} format",
            self._table.container,
            tuple(name + remarks.get(name, "") for name in shown if self._at(name) is not None),
            tuple(cell for cell in header.cells if plain_name(cell) not in map(plain_name, used)),
        )
