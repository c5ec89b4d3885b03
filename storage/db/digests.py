"""Reads and caches the digests of stored events.

Each closed block of events keeps its digest in `step_blocks`, so that a long range is summed
without reading its rows. Only the events outside whole blocks are read each time.
"""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.digests import STEP_PEAKS, STEP_SUMS, Digest, digest
from storage.db import blocks
from storage.db.database import Database
from storage.db.event_rows import REQUESTS, STEPS, steps_before
from storage.db.events import Events
from storage.db.records import Range

_STALL_MS = f"iif({blocks.STALL}, {blocks.WORK_MS}, {{}})"
_DERIVED = {
    "output_tokens": "coalesce(output_tokens, decode_tokens)",
    "steps": "1",
    "stall_total_ms": _STALL_MS.format(0),
    "longest_decode_ms": f"iif(prefill_tokens = 0, {blocks.WORK_MS}, NULL)",
    "longest_prefill_ms": f"iif(prefill_tokens > 0 AND decode_reqs = 0, {blocks.WORK_MS}, NULL)",
    "longest_stall_ms": _STALL_MS.format("NULL"),
}
_STEP_COLUMNS = ", ".join(
    _DERIVED.get(name, name) for name in ("time", *STEP_SUMS, *STEP_PEAKS, "decode_reqs")
)
_KEEP_WAIT_S = 0.05
_seq = attrgetter("seq")


class Digests:
    def __init__(self, database: Database, events: Events) -> None:
        self._database = database
        self._events = events

    def of(self, span: Range, *, compact: bool) -> Iterator[Digest]:
        """Digests that together cover the span. A compact one times its steps only to the grain."""
        with self._database.connection() as connection:
            kept, rest = blocks.split(connection, "digest", *self._events.place(span))
        for block, packed in kept.items():
            if compact:
                yield Digest.unpacked(packed or self._cached(span.boot_id, block))
            else:
                rest.append(blocks.ends(block))
        yield from (self._read(Range(span.boot_id, *ends)) for ends in rest)

    def of_open(self, span: Range, until: float) -> Digest:
        """The requests that are open at the span's end, with their waits up to that time."""
        return self._read(Range(span.boot_id, span.last_seq + 1, span.last_seq), until)

    def keep(self, span: Range) -> None:
        """Store the digests that the whole blocks among these events lack."""
        key, first, last = self._events.place(span)
        for (block,) in self._database.rows(
            "SELECT block FROM step_blocks WHERE boot = ? AND block BETWEEN ? AND ?"
            " AND digest IS NULL",
            *(key, first // blocks.BLOCK_EVENTS, last // blocks.BLOCK_EVENTS),
        ):
            self._cached(span.boot_id, block)

    def _cached(self, boot_id: str, block: int) -> bytes:
        """The block's digest, which is stored unless the file cannot be written just now."""
        key = self._events.boot_key(boot_id)
        place = "WHERE boot = ? AND block = ?"
        totals = self._database.value(f"SELECT totals FROM step_blocks {place}", key, block)
        packed = self._read(Range(boot_id, *blocks.ends(block))).compact()
        with suppress(StepdeckError), self._database.write(_KEEP_WAIT_S) as connection:
            # Other totals mean that a recorder has meanwhile filled an event gap in the block.
            connection.execute(
                f"UPDATE step_blocks SET digest = ? {place} AND totals = ?",
                (packed, key, block, totals),
            )
        return packed

    def _read(self, span: Range, until: float | None = None) -> Digest:
        key, first, last = self._events.place(span)
        missing = self._events.boot(span.boot_id).missing

        def select(columns: str, source: str, first: int, last: int) -> list[tuple[float, ...]]:
            return self._database.rows(
                f"SELECT {columns} FROM {source} boot = ? AND seq BETWEEN ? AND ?", key, first, last
            )

        def with_prompts(
            turns: list[RequestEvent], first: int, last: int
        ) -> list[StepEvent | RequestEvent]:
            rows = select(STEPS.columns, "step_events WHERE prefill_tokens > 0 AND", first, last)
            steps = {step.seq: step for step in STEPS.events(rows, missing)}
            with self._database.connection() as connection:
                # A preempted request's token gap begins with the step before its preemption.
                for turn in (each for each in turns if each.phase == "retraction"):
                    for step in steps_before(connection, key, turn.replica, turn.seq, missing):
                        steps.setdefault(step.seq, step)
            return sorted([*turns, *steps.values()], key=_seq)

        opened = self._events.open_requests(span, first - 1)
        if until is not None and opened:
            # A request that began before an event gap may have ended in it.
            held_from = self._events.first_held(span.boot_id, first - 1)
            alive = {event.request_id for event in opened if event.seq >= held_from}
            opened = [event for event in opened if event.request_id in alive]
        # Only its steps tell whether a preempted request has resumed.
        preempted = min((turn.seq for turn in opened if turn.phase == "retraction"), default=first)
        turns = REQUESTS.events(select(REQUESTS.columns, "request_events WHERE", first, last))
        return digest(
            select(_STEP_COLUMNS, "step_events WHERE", first, last),
            with_prompts(opened, preempted, first - 1),
            with_prompts(turns, first, last),
            until,
        )
