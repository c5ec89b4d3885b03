"""A trace's sessions, tenants and cached tokens.

Tools disagree on whether a row counts its whole prompt or only what is new. Here every row comes to
hold the whole, so that a window may begin in the middle of a session.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from recipes.load.datasets.columns import unit_in
from recipes.load.datasets.counts import parse_count
from recipes.load.datasets.layouts import TraceLayout
from recipes.load.datasets.rows import UNKNOWN, Integers, Trace
from recipes.load.datasets.times import TimeColumn

_EMPTY = (None, "")
_DURATION = re.compile(r"[\d.,][\d.,\s'’]{0,24}(?:[eE][+-]?\d\d?)?")


class Sessions:
    """Collects these columns row by row. `place` finds a column among a row's cells."""

    def __init__(
        self, layout: TraceLayout, place: Callable[[str | None], int | None], separator: str
    ) -> None:
        self._layout, self._separator = layout, separator
        self._places = {
            field: at
            for field in layout.SESSION_FIELDS
            if (at := place(getattr(layout, field))) is not None
        }
        self._durations: dict[str, TimeColumn] = {
            field: TimeColumn(column, unit_in(column) or "ms", separator, stated=True)
            for field in ("pause", "pause_after", "reply")
            if field in self._places and (column := getattr(layout, field))
        }
        self._rows: dict[str, list[int]] = defaultdict(list)  # of each session
        self._cached, self._turns = array("q"), array("q")
        self._users: list[str | None] = []
        self._names: dict[str, str] = {}  # so that each tenant's name is held once
        self._untimed: set[int] = set()
        self._self_contained: set[int] = set()
        self.prompts_were_new_tokens = layout.prompt_is_new

    def __bool__(self) -> bool:
        return bool(self._places)

    def uncounted_tokens(self, cells: Sequence[Any]) -> int:
        """The tokens of a row's prompt that the layout counts in other columns."""
        if not self._layout.prompt_is_new:
            return 0
        return max(0, self._count(cells, "cached")) + max(0, self._count(cells, "cache_writes"))

    def add(self, row: int, cells: Sequence[Any], *, timed: bool) -> bool:
        """Take the next row, and tell whether it continues a session. May raise ValueError."""
        if "cached" in self._places:
            self._cached.append(self._count(cells, "cached"))
        if "user" in self._places:
            user = self._text(cells, "user")
            self._users.append(self._names.setdefault(user, user) or None)
        if "session" not in self._places:
            return False
        turn = self._text(cells, "turn")
        self._turns.append(int(turn) if turn.isdecimal() and len(turn) < 10 else 0)
        for field, durations in self._durations.items():
            if not _DURATION.fullmatch(length := self._text(cells, field) or "0"):
                column = getattr(self._layout, field)
                raise ValueError(f"{column} must be a plain length of time, not {length!r:.40}")
            durations.add(length)
        if self._text(cells, "context_mode").startswith("message_array"):
            self._self_contained.add(row)
        if not (session := self._text(cells, "session")):
            return False
        self._rows[session].append(row)
        if not timed:
            self._untimed.add(row)
        return len(self._rows[session]) > 1

    def joined(self, trace: Trace) -> Trace:
        """The trace, still in the file's order, with these columns and with whole prompts."""
        cached = np.array(self._cached) if self._cached else np.full(len(trace), UNKNOWN)
        prompts = trace.prompt_tokens.astype(np.int64)
        if (cached > prompts).any():  # which shows that the prompts leave it out
            prompts += cached.clip(0)
            self.prompts_were_new_tokens = True
        trace = replace(trace, prompt_tokens=prompts, users=self._users)
        if all(len(rows) == 1 for rows in self._rows.values()):
            return replace(trace, cached_tokens=cached if self._cached else None)
        sessions, pauses_us = np.full(len(trace), UNKNOWN), np.zeros(len(trace), np.int64)
        at_us = None if trace.at_us is None else trace.at_us.copy()
        order = np.arange(len(trace))
        durations_us = {field: each.microseconds() for field, each in self._durations.items()}
        for number, in_file in enumerate(self._rows.values()):
            rows = self._in_turn(in_file, trace)
            sessions[rows], order[in_file] = number, rows
            for before, row in pairwise(rows):
                pauses_us[row] = _pause_us(durations_us, before, row, trace)
                if at_us is not None and not self._layout.reply:
                    earliest = at_us[before] + pauses_us[row]
                    at_us[row] = earliest if row in self._untimed else max(earliest, at_us[row])
                context = prompts[before] + trace.output_tokens[before]
                if self._stands_alone(before, row, trace):
                    cached[row] = 0
                elif self._layout.later_turns_are_new and not self._cached:
                    cached[row], prompts[row] = context, context + prompts[row]
                    self.prompts_were_new_tokens = True
                elif cached[row] == UNKNOWN:  # a prompt that shrank was written anew
                    cached[row] = context if prompts[row] > prompts[before] else 0
        return replace(
            trace,
            at_us=at_us,
            cached_tokens=cached,
            sessions=sessions,
            pauses_us=pauses_us,
            paced_by_replies=bool(self._layout.reply),
        ).picked(order)

    def _in_turn(self, rows: list[int], trace: Trace) -> list[int]:
        times = trace.at_us
        if times is None or not self._untimed.isdisjoint(rows):
            return sorted(rows, key=self._turns.__getitem__)
        return sorted(rows, key=lambda row: (times[row], self._turns[row]))

    def _stands_alone(self, before: int, row: int, trace: Trace) -> bool:
        """Whether the row spells out its whole prompt, and so needs nothing of the turn before."""
        ids, texts = trace.block_ids, trace.texts
        if row in self._self_contained or (texts and not isinstance(texts[row], str | None)):
            return True
        if not self._layout.later_turns_are_new:
            return bool(ids and ids[row]) or bool(texts and texts[row])
        return bool(ids and ids[row]) and ids[row][:1] == ids[before][:1]

    def _text(self, cells: Sequence[Any], field: str) -> str:
        value = cells[self._places[field]] if field in self._places else None
        return "" if value is None else str(value).strip()

    def _count(self, cells: Sequence[Any], field: str) -> int:
        if field not in self._places or (value := cells[self._places[field]]) in _EMPTY:
            return UNKNOWN
        return parse_count(value, getattr(self._layout, field), self._separator)


def _pause_us(durations: Mapping[str, Integers], before: int, row: int, trace: Trace) -> int:
    if "reply" in durations and trace.at_us is not None:
        return max(0, int(trace.at_us[row] - trace.at_us[before] - durations["reply"][before]))
    places = ("pause", row), ("pause_after", before)
    return sum(int(durations[field][at]) for field, at in places if field in durations)
