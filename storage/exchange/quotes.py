"""Keeps the errors of runs from formats 1 and 2 out of exports, as they may quote a request."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from storage.history import History
from storage.inspect.timed_ranges import view_of

LEFT_OUT = "[left out]"
_SHORTEST_QUOTING = 12  # a shorter error, such as "timeout", is also a word of our own prose
_PROSE_COLUMNS = ("problems", "cause", "evidence", "note")  # which repeat requests' errors


class EarlyErrors:
    def __init__(self, history: History, run_id: int) -> None:
        database = history.database
        self._is_early = bool(database.value(f"SELECT 1 FROM early_runs WHERE run_id = {run_id:d}"))
        self._texts: list[str] = []
        if self._is_early:
            found = database.value(
                f"SELECT json_group_array(DISTINCT error) FROM "
                f"{view_of(history, 'requests', run_id, None)} "
                f"WHERE length(error) >= {_SHORTEST_QUOTING}"
            )
            self._texts = sorted(msgspec.json.decode(found), key=len, reverse=True)

    def out_of_rows(
        self, columns: Sequence[str], rows: Iterable[Sequence[Any]]
    ) -> Iterable[Sequence[Any]]:
        has_text = {"error", *_PROSE_COLUMNS}.intersection(columns)
        return self._cleaned(columns, rows) if self._is_early and has_text else rows

    def out_of(self, value: Any) -> Any:
        """A copy of a text, or of anything that holds texts, such as a report."""
        if not self._texts:
            return value
        if type(value) is str:
            for text in self._texts:
                value = value.replace(text, LEFT_OUT)
        elif isinstance(value, list | tuple):
            make = getattr(value, "_make", type(value))
            return make(map(self.out_of, value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value)]
            return dataclasses.replace(value, **{n: self.out_of(getattr(value, n)) for n in names})
        return value

    def _cleaned(
        self, columns: Sequence[str], rows: Iterable[Sequence[Any]]
    ) -> Iterator[Sequence[Any]]:
        for row in rows:
            yield [self._cell(name, value) for name, value in zip(columns, row, strict=True)]

    def _cell(self, column: str, value: Any) -> Any:
        if not value:
            return value
        if column == "error":
            return LEFT_OUT
        if column == "problems" and self._texts:
            return msgspec.json.encode(self.out_of(msgspec.json.decode(value))).decode()
        return self.out_of(value) if column in _PROSE_COLUMNS else value
