"""Events: stored once by (boot_id, seq), and read back by range or time."""

import time
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from engine_bridge.protocol.boot import CLOCK_SLACK_S, AnyEvent, Boot
from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.support.display import date_and_time
from engine_bridge.telemetry.launches import Launches
from storage.db import blocks, ranges
from storage.db.database import Database
from storage.db.event_rows import (
    EVENT_TABLES,
    REQUESTS,
    STEPS,
    EventTable,
    insert_events,
    step_after,
)
from storage.db.records import EventGap, Range
from storage.db.schema import unix_time

PAGE_EVENTS = 2000
_WRITER_EVENTS = 20_000
_BOOTS_REMEMBERED = 256
_STEPS_OF_ALL_REPLICAS = 1000  # each busy replica has a step among this many
_seq = attrgetter("seq")


class StepsThinned(BadInput):
    """What was asked needs each step of a time in which `--keep-steps` has deleted some."""


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database
        # By boot id, after its latest page stored: the last seq, and each replica's launch state.
        self._booked: dict[str, tuple[int, dict[int, Launches]]] = {}

    def store(self, run_id: int, boot: Boot, events: Sequence[AnyEvent], after: int) -> None:
        """Store the events, and extend the run from the seq `after` to the last of them.

        Their seqs must be consecutive. Those held already are skipped, and any seqs between `after`
        and the first become an event gap.
        """
        first, last = (events[0].seq, events[-1].seq) if events else (after + 1, after)
        if last - first + 1 != len(events):
            raise ValueError(f"{len(events)} events cannot be numbered {first} to {last}")
        with self._database.write() as connection:
            key = self._database.value(
                "SELECT boot FROM boot_records WHERE boot_id = ?", boot.boot_id
            )
            if key is None:
                key = self._add_boot(boot)
            for start, end in ranges.holes(
                first, last, ranges.stored(connection, key, first, last)
            ):
                booked_to, replicas = self._booked.pop(boot.boot_id, (0, {}))
                replicas = replicas if booked_to == start - 1 else {}
                new = events[start - first : end - first + 1]
                changed_from = insert_events(connection, key, new, boot.missing, replicas)
                self._booked[boot.boot_id] = end, replicas
                if len(self._booked) > _BOOTS_REMEMBERED:
                    del self._booked[next(iter(self._booked))]
                ranges.mark_stored(connection, key, start, end)
                blocks.refresh_totals(connection, key, changed_from, end)
            ranges.cover(connection, run_id, key, after + 1, last)
            connection.execute(
                "UPDATE run_records SET active_unix = ? WHERE run_id = ?", (time.time(), run_id)
            )

    def writer(self, run_id: int, boot: Boot) -> "EventWriter":
        """A writer for a new boot whose events have no seqs yet, such as an imported log's."""
        return EventWriter(self, run_id, boot)

    def mark_cut(self, run_id: int, boot_id: str) -> None:
        """Note that an unknown number of the boot's events may have followed the run's last."""
        with self._database.write() as connection:
            connection.execute(
                "UPDATE run_ranges SET cut = 1 WHERE range_id ="
                " (SELECT max(range_id) FROM run_ranges JOIN boot_records USING (boot)"
                " WHERE run_id = ? AND boot_id = ?)",
                (run_id, boot_id),
            )

    def ranges(self, run_id: int, server: str | None = None) -> list[Range]:
        """A run's events, or one server's, in the order it met them. Each boot has its own clock.

        Raises BadInput if the run holds nothing of that server.
        """
        rows = self._database.rows(
            "SELECT boot_id, first_seq, last_seq FROM run_ranges JOIN boot_records USING (boot)"
            " WHERE run_id = ? AND server = coalesce(?, server) ORDER BY range_id",
            *(run_id, server),
        )
        if server is not None and not rows:
            raise BadInput(f"run {run_id}: {unknown('server', server, self.servers(run_id))}")
        return [Range(*row) for row in rows]

    def servers(self, run_id: int) -> list[str]:
        """The names of the servers whose events the run covers, in order."""
        rows = self._database.rows(
            "SELECT DISTINCT server FROM run_ranges JOIN boot_records USING (boot)"
            " WHERE run_id = ? ORDER BY 1",
            run_id,
        )
        return [name for (name,) in rows]

    def event_gaps(self, run_id: int) -> list[EventGap]:
        rows = self._database.rows(
            "SELECT boot_id, first_seq, last_seq FROM gaps WHERE run_id = ? ORDER BY 1, 2", run_id
        )
        return [EventGap(*row) for row in rows]

    def boot(self, boot_id: str) -> Boot:
        key = self.boot_key(boot_id)
        description = self._database.value(
            "SELECT description FROM boot_records WHERE boot = ?", key
        )
        boot = msgspec.json.decode(description, type=Boot)
        boot.clock_jumps = self._database.rows(
            "SELECT since, origin FROM clock_jumps WHERE boot = ? ORDER BY since", key
        )
        return boot

    def date(self, boot_id: str, since: float, origin: float) -> None:
        """Record a clock jump: from `since` on, the boot's time 0 is the Unix time `origin`."""
        with self._database.write() as connection:
            connection.execute(
                "INSERT INTO clock_jumps SELECT boot, ?2, ?3 FROM boot_records b WHERE boot_id = ?1"
                f" AND abs({unix_time('b', '?2')} - ?2 - ?3) >= ?4"
                " AND NOT EXISTS (SELECT 1 FROM clock_jumps WHERE boot = b.boot AND since >= ?2)",
                (boot_id, since, origin, CLOCK_SLACK_S),
            )

    def boot_key(self, boot_id: str) -> int:
        key = self._database.value("SELECT boot FROM boot_records WHERE boot_id = ?", boot_id)
        if key is None:
            raise BadInput(f"{self._database.path} holds no events of boot {boot_id}")
        return int(key)

    def place(self, span: Range) -> tuple[int, int, int]:
        """The range as SQL parameters: (boot key, first seq, last seq)."""
        return self.boot_key(span.boot_id), span.first_seq, span.last_seq

    def read(
        self,
        span: Range,
        after: int = 0,
        limit: int = PAGE_EVENTS,
        kinds: Collection[type[AnyEvent]] | None = None,
        *,
        thinned_ok: bool = False,
    ) -> list[AnyEvent]:
        """The range's next events after that seq, in order. Empty only at the range's end.

        Raises StepsThinned rather than leave steps out, unless that is `thinned_ok`.
        """
        key, missing = self._key_and_missing(span.boot_id)
        tables = [table for table in EVENT_TABLES if kinds is None or table.struct in kinds]
        first, last = max(span.first_seq, after + 1), span.last_seq
        with self._database.connection():
            # Bound the page by what is stored now, so that a writer cannot slip between tables.
            held = "SELECT max(last_seq) FROM stored_ranges WHERE boot = ?"
            last = min(last, self._database.value(held, key) or 0)
            events: list[AnyEvent] = []
            for table in tables:
                rows = self._database.rows(
                    f"SELECT {table.columns} FROM {table.name}"
                    " WHERE boot = ? AND seq BETWEEN ? AND ? ORDER BY seq LIMIT ?",
                    *(key, first, last, limit),
                )
                events += table.events(rows, missing if table is STEPS else ())
                if len(rows) == limit:
                    last = rows[-1][0]
        if STEPS in tables and not thinned_ok:
            self.require_all_steps(Range(span.boot_id, first, last))
        return sorted(events, key=_seq)[:limit]

    def thinned_until(self, span: Range) -> float | None:
        """The start of the range's last grain from which steps were deleted, if there is one."""
        start: float | None = self._database.value(
            "SELECT time FROM thinned_steps WHERE boot = ?1 AND seq BETWEEN ?2 - ?4 AND ?3 + ?4"
            " AND last_seq >= ?2 AND first_seq <= ?3 AND ?2 <= ?3 ORDER BY seq DESC LIMIT 1",
            *(*self.place(span), blocks.BLOCK_EVENTS),
        )
        return start

    def thinned_grain(self, span: Range, moment: float) -> tuple[float, float]:
        """The ends of the thinned grain that this time lies within, or else the time twice.

        Thinned steps are known only by the grain, so a range must not be cut between them.
        """
        if self.thinned_until(span) is None:
            return moment, moment
        from engine_bridge.telemetry.digests import GRAIN_S  # numpy is slow to import

        start = self._database.value(
            "SELECT time FROM thinned_steps WHERE boot = ? AND time BETWEEN ? AND ? LIMIT 1",
            *(self.boot_key(span.boot_id), moment - GRAIN_S + 1e-3, moment - 1e-3),
        )
        return (moment, moment) if start is None else (start, start + GRAIN_S)

    def require_all_steps(self, span: Range) -> None:
        if self.thinned_until(span) is not None:
            boot = self.boot(span.boot_id)
            until = self.thinned_until(Range(span.boot_id, span.first_seq, 2**62)) or 0.0
            raise StepsThinned(
                f"this needs every step, and --keep-steps has thinned those of {boot.server} until "
                f"about {date_and_time(boot.unix_time(until))}; give a later range"
            )

    def scan(
        self,
        span: Range,
        after: int = 0,
        kinds: Collection[type[AnyEvent]] | None = None,
        *,
        thinned_ok: bool = False,
    ) -> Iterator[AnyEvent]:
        """All that `read` would give, a page at a time. No transaction is held between pages."""
        while page := self.read(span, after, kinds=kinds, thinned_ok=thinned_ok):
            yield from page
            after = page[-1].seq

    def steps(self, spans: Iterable[Range]) -> Iterator[StepEvent]:
        for span in spans:
            yield from (e for e in self.scan(span, kinds=[StepEvent]) if isinstance(e, StepEvent))

    def step_after(self, boot_id: str, replica: int, seq: int) -> StepEvent | None:
        key, missing = self._key_and_missing(boot_id)
        with self._database.connection() as connection:
            return step_after(connection, key, replica, seq, missing)

    def first_held(self, boot_id: str, seq: int) -> int:
        """The first seq of the gap-free stored range that holds `seq`."""
        with self._database.connection() as connection:
            held = ranges.stored(connection, self.boot_key(boot_id), seq, seq)
        return min((first for first, _ in held), default=seq)

    def last_held(self, boot_id: str, seq: int) -> int:
        """The last seq of the gap-free stored range that holds `seq`."""
        with self._database.connection() as connection:
            return ranges.stored(connection, self.boot_key(boot_id), seq, seq)[-1][1]

    def time_span(self, span: Range) -> tuple[float, float] | None:
        """The times of the range's first and last events, or None if it holds none."""
        key = self.boot_key(span.boot_id)
        times = [
            moment
            for table in EVENT_TABLES
            for order in ("ASC", "DESC")
            for (moment,) in self._database.rows(
                f"SELECT time FROM {table.name} WHERE boot = ? AND seq BETWEEN ? AND ?"
                f" ORDER BY seq {order} LIMIT 1",
                *(key, span.first_seq, span.last_seq),
            )
        ]
        return (min(times), max(times)) if times else None

    def seek_time(self, span: Range, moment: float) -> int:
        """The `after` seq to give `read`, so that it starts at that time on the boot's clock."""
        return min(self._seek(span, table, moment) for table in EVENT_TABLES)

    def of_request(self, boot_id: str, request_id: str) -> list[RequestEvent]:
        rows = self._database.rows(
            f"SELECT {REQUESTS.columns} FROM request_events INDEXED BY request_events_by_request"
            " WHERE request_id = ? AND boot = ? ORDER BY seq",
            *(request_id, self.boot_key(boot_id)),
        )
        return REQUESTS.events(rows)

    def known_as(self, boot_id: str, request_id: str) -> tuple[str, str | None]:
        """A request's name, which is the client's own if it gave one, and its user."""
        rows = self._database.rows(
            "SELECT coalesce(client_id, request_id), user FROM request_events"
            " INDEXED BY request_events_by_request WHERE request_id = ? AND boot = ? LIMIT 1",
            *(request_id, self.boot_key(boot_id)),
        )
        return rows[0] if rows else (request_id, None)

    def open_requests(self, span: Range, seq: int) -> list[RequestEvent]:
        """The earlier events of the requests that are unfinished at `seq`."""
        key = self.boot_key(span.boot_id)
        last_steps = self._database.rows(
            "SELECT max(seq), replica, step, open"
            " FROM (SELECT seq, replica, step, running + waiting AS open"
            " FROM step_events WHERE boot = ? AND seq <= ? ORDER BY seq DESC LIMIT ?) GROUP BY 2",
            *(key, seq, _STEPS_OF_ALL_REPLICAS),
        )
        since = min((self._oldest_open(key, *step) for step in last_steps), default=0)
        rows = self._database.rows(
            f"SELECT {REQUESTS.columns} FROM request_events e"
            " WHERE boot = ?1 AND seq BETWEEN ?2 AND ?3 AND NOT EXISTS ("
            " SELECT 1 FROM request_events o INDEXED BY request_events_by_request WHERE"
            " o.request_id = e.request_id AND o.boot = ?1 AND o.seq <= ?3 AND o.phase = 'end')"
            " ORDER BY seq",
            *(key, since, seq),
        )
        return REQUESTS.events(rows)

    def policy_at(self, boot_id: str, seq: int) -> dict[str, Any] | None:
        """The policy in force once that event had happened."""
        # A trial knows its policy even where the switch before it was not stored.
        known = self._database.rows(
            'SELECT "after", seq FROM policy_events WHERE boot = ?1 AND seq <= ?2 UNION ALL'
            " SELECT policy, first_seq - 1 FROM trial_ranges JOIN trial_records USING (trial_id)"
            " WHERE boot = ?1 AND ?2 BETWEEN first_seq - 1 AND last_seq AND policy NOT NULL"
            " ORDER BY 2 DESC LIMIT 1",
            *(key := self.boot_key(boot_id), seq),
        ) or self._database.rows(
            'SELECT "before" FROM policy_events WHERE boot = ? ORDER BY seq LIMIT 1', key
        )
        if not known:
            return self.boot(boot_id).policy
        return msgspec.json.decode(known[0][0], type=dict[str, Any])

    def _add_boot(self, boot: Boot) -> int:
        from storage.db.tables import BootRow, session_in

        known = {name: getattr(boot, name) for name in ("boot_id", "started_unix", "url", "server")}
        with session_in(self._database) as session:
            session.add(row := BootRow(description=msgspec.to_builtins(boot), **known))
            session.flush()
            return row.boot

    def _oldest_open(
        self, key: int, step_seq: int, replica: int, step: int, open_then: int | None
    ) -> int:
        """The arrival of the replica's oldest open request. Its step says how many to look for,
        of those that came before it was planned: under async scheduling more come as it runs."""
        arrivals = self._database.rows(
            "SELECT seq FROM request_events e WHERE boot = ?1 AND seq <= ?2 AND phase = 'arrival'"
            " AND replica = ?4 AND step <= ?5"
            " AND NOT EXISTS (SELECT 1 FROM request_events o INDEXED BY request_events_by_request"
            " WHERE o.request_id = e.request_id AND o.boot = ?1 AND o.seq <= ?2"
            " AND o.phase = 'end') ORDER BY seq DESC LIMIT ?3",
            *(key, step_seq, open_then or 0, replica, step),
        )
        return min([step_seq, *(row[0] for row in arrivals)])

    def _key_and_missing(self, boot_id: str) -> tuple[int, list[str]]:
        key = self.boot_key(boot_id)
        missing = self._database.value(
            "SELECT json_extract(description, '$.missing') FROM boot_records WHERE boot = ?", key
        )
        return key, msgspec.json.decode(missing)

    def _seek(self, span: Range, table: EventTable[Any], moment: float) -> int:
        """`seek_time` in one table: a binary search along the primary key, so no index on time."""
        key = self.boot_key(span.boot_id)
        select = (
            f"SELECT time, seq FROM {table.name} WHERE boot = ? AND seq BETWEEN ? AND ?"
            " ORDER BY seq LIMIT 1"
        )

        def next_row(seq: int) -> tuple[float, int]:
            rows = self._database.rows(select, key, seq, span.last_seq)
            return rows[0] if rows else (float("inf"), span.last_seq + 1)

        seqs = range(span.first_seq, span.last_seq + 1)
        index = bisect_left(seqs, moment, key=lambda seq: next_row(seq)[0])
        return next_row(span.first_seq + index)[1] - 1


class EventWriter:
    """Numbers events in place and stores them in batches. Call `flush` at the end."""

    def __init__(self, events: Events, run_id: int, boot: Boot) -> None:
        self.last_seq = 0
        self._events = events
        self._run_id = run_id
        self._boot = boot
        self._pending: list[AnyEvent] = []

    def add(self, events: Iterable[AnyEvent]) -> None:
        for event in events:
            self.last_seq += 1
            event.seq = self.last_seq
            self._pending.append(event)
        if len(self._pending) >= _WRITER_EVENTS:
            self.flush()

    def flush(self) -> Range:
        """Store what is pending, and give the range of all so far."""
        after = self.last_seq - len(self._pending)
        self._events.store(self._run_id, self._boot, self._pending, after)
        self._pending = []
        return Range(self._boot.boot_id, 1, self.last_seq)
