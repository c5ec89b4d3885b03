"""Prepares the rows of stepdeck's `requests` view for replay as a trace."""

from array import array
from datetime import UTC, datetime
from sys import intern

import numpy as np

from recipes.load.datasets.counts import parse_count
from recipes.load.datasets.layouts import EXPORT
from recipes.load.datasets.rows import Integers
from recipes.load.datasets.tables import Header, Rows
from recipes.load.datasets.text import plain_name, refusal

COLUMNS = (
    *EXPORT.all_columns,
    *("trial_id", "due_s", "e2e_ms", "priority", "open_ended"),
    *("cached_tokens", "boot_id", "request_id"),
)
_FIRST_DATE_US, _LAST_DATE_US = 10**15, 10**17


class TrialSequence:
    """Lays a run's trials end to end. A simulated trial, or one on another server, has a clock of
    its own, so the requests of two trials would otherwise seem to overlap."""

    def __init__(self, source: str, header: Header) -> None:
        self.skipped = 0
        self.priorities = array("q")
        self.cached_tokens = array("q")
        self.ids: list[tuple[str, str]] = []  # of each request's boot, and its own
        self._source = source
        self._header = header
        self._numbers: dict[str, int] = {}
        self._trials = array("i")
        self._durations_us = array("q")

    def replayable(self, rows: Rows) -> Rows:
        """The requests that gave some output, each with a time in the time column."""
        names = self._header.names
        places = {
            name: names.index(plain) for name in COLUMNS if (plain := plain_name(name)) in names
        }
        for line, cells in rows:
            row = {name: cells[place] for name, place in places.items()}
            if not (
                self._count(row, EXPORT.prompt, line) and self._count(row, EXPORT.output, line)
            ):
                self.skipped += 1
                continue
            if row[EXPORT.time] in (None, ""):
                if row.get("due_s") in (None, ""):  # it arrived before the recording began
                    self.skipped += 1
                    continue
                cells = list(cells)
                cells[places[EXPORT.time]] = row["due_s"]
            try:
                self._durations_us.append(
                    round(1000 * float(str(row.get("e2e_ms") or 0).replace(",", ".")))
                )
            except (ValueError, OverflowError):
                cause = f"e2e_ms must be a plain number, not {row['e2e_ms']!r:.40}"
                raise refusal(self._source, line, cause) from None
            try:
                self.priorities.append(int(str(row.get("priority") or 0)))
            except (ValueError, OverflowError):
                cause = f"priority must be a whole number, not {row['priority']!r:.40}"
                raise refusal(self._source, line, cause) from None
            # Its max_tokens was the whole context, which a replay would have reserved.
            if str(row.get("open_ended")).lower() in ("1", "true") and "max_tokens" in places:
                cells = list(cells)
                cells[places["max_tokens"]] = ""
            self.cached_tokens.append(self._count(row, "cached_tokens", line))
            self.ids.append((intern(str(row.get("boot_id"))), str(row.get("request_id"))))
            trial = str(row.get("trial_id") or "")
            self._trials.append(self._numbers.setdefault(trial, len(self._numbers)))
            yield line, cells

    def _count(self, row: dict[str, object], column: str, line: int) -> int:
        if row.get(column) in (None, ""):
            return 0
        try:
            return parse_count(row[column], column, self._header.separator)
        except ValueError as error:
            raise refusal(self._source, line, error) from None

    def end_to_end(self, at_us: Integers) -> Integers:
        """The times shifted so that each trial starts when the one before it has ended."""
        if len(self._numbers) < 2:
            return at_us
        trials = np.asarray(self._trials)
        starts = np.full(len(self._numbers), np.iinfo(np.int64).max)
        ends = np.full(len(self._numbers), np.iinfo(np.int64).min)
        np.minimum.at(starts, trials, at_us)
        np.maximum.at(ends, trials, at_us + np.asarray(self._durations_us))
        lengths = ends - starts
        shifted: Integers = at_us + (np.cumsum(lengths) - lengths - starts)[trials]
        return shifted

    def origin(self, at_us: Integers) -> datetime | None:
        """The origin of a recording's times, in the local time zone; None if they are not dates."""
        if len(self._numbers) != 1 or not _FIRST_DATE_US < at_us.min() < _LAST_DATE_US:
            return None
        zone = datetime.fromtimestamp(int(at_us.min()) / 1e6, UTC).astimezone().tzinfo
        return datetime.fromtimestamp(0, zone)
