"""Builds digests from stored events, and caches them.

A digest (`telemetry/digests.py`) is a set of numpy tables, of steps, token gaps and requests, from
which latency percentiles and totals are computed. Building one reads every event in its range. So
each closed block of events (see `blocks.py`) caches a compact digest in `step_blocks.digest`, and
a long range reads only the events that lie outside whole blocks.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.support.progress import stage
from engine_bridge.telemetry.digests import STEP_PEAKS, STEP_SUMS, Digest, digest
from engine_bridge.telemetry.queueing import QueueBlame, QueuedMs
from storage.db import blocks, ranges
from storage.db.database import Database
from storage.db.event_rows import REQUESTS, STEPS, steps_before
from storage.db.events import Events
from storage.db.records import Range

# SQL for the digest's step fields that are not plain columns of `step_events`.
_COMPUTED_FIELDS = {
    "output_tokens": "coalesce(output_tokens, decode_tokens)",
    "steps": "1",
    "stall_total_ms": f"iif({blocks.STALL}, {blocks.WORK_MS}, 0)",
    "longest_decode_ms": f"iif(prefill_tokens = 0, {blocks.WORK_MS}, NULL)",
    "longest_prefill_ms": f"iif(prefill_tokens > 0 AND decode_reqs = 0, {blocks.WORK_MS}, NULL)",
    "longest_stall_ms": f"iif({blocks.STALL}, {blocks.WORK_MS}, NULL)",
}
_STEP_COLUMNS = ", ".join(
    _COMPUTED_FIELDS.get(name, name) for name in ("time", *STEP_SUMS, *STEP_PEAKS, "decode_reqs")
)
_IN_RANGE = "boot = ? AND seq BETWEEN ? AND ?"
_CACHE_LOCK_WAIT_S = 0.05


class Digests:
    def __init__(self, database: Database, events: Events) -> None:
        self._database = database
        self._events = events

    def covering(self, span: Range, *, compact: bool) -> Iterator[Digest]:
        """Digests that together cover the span, in no particular order.

        With `compact`, whole blocks come from the cache, where steps are merged into buckets of
        GRAIN_S seconds. Without it, every step is read and keeps its exact time.
        """
        with self._database.connection() as connection:
            cached, to_read = blocks.split(connection, "digest", *self._events.place(span))
        if compact:
            cached |= self._build_all(span.boot_id, [n for n in cached if not cached[n]])
            yield from map(Digest.unpacked, cached.values())
        else:
            to_read += map(blocks.seq_range, cached)
        for first, last in to_read:
            yield self._build(Range(span.boot_id, first, last))

    def of_open_requests(self, span: Range, until: float) -> Digest:
        """A digest of the requests unfinished at the span's end, with their waits up to `until`."""
        empty_range = Range(span.boot_id, span.last_seq + 1, span.last_seq)
        return self._build(empty_range, until)

    def keep(self, span: Range) -> None:
        """Cache a digest for each closed block that overlaps the span and has none yet."""
        boot_key, first, last = self._events.place(span)
        for (block,) in self._database.rows(
            "SELECT block FROM step_blocks WHERE boot = ? AND block BETWEEN ? AND ?"
            " AND digest IS NULL",
            *(boot_key, first // blocks.BLOCK_EVENTS, last // blocks.BLOCK_EVENTS),
        ):
            self._build_and_cache(span.boot_id, block)

    def _build_all(self, boot_id: str, numbers: Sequence[int]) -> dict[int, bytes]:
        built: dict[int, bytes] = {}
        with stage("Summarising its events, once only") as progress:
            for block in numbers:
                progress(len(built) / len(numbers))
                built[block] = self._build_and_cache(boot_id, block)
        return built

    def _build_and_cache(self, boot_id: str, block: int) -> bytes:
        """Build the block's compact digest, and cache it unless the file is locked or read-only."""
        boot_key = self._events.boot_key(boot_id)
        totals = self._database.value(
            "SELECT totals FROM step_blocks WHERE boot = ? AND block = ?", boot_key, block
        )
        packed = self._build(Range(boot_id, *blocks.seq_range(block))).compact()
        with suppress(StepdeckError), self._database.write(_CACHE_LOCK_WAIT_S) as connection:
            # If the totals have changed, a recorder added events meanwhile and our digest is stale.
            connection.execute(
                "UPDATE step_blocks SET digest = ? WHERE boot = ? AND block = ? AND totals = ?",
                (packed, boot_key, block, totals),
            )
        return packed

    def _build(self, span: Range, until: float | None = None) -> Digest:
        """Digest the span's events. Requests still open at `until` are counted as unfinished."""
        boot_key, first, last = self._events.place(span)

        # Requests that are in flight as the span begins need their earlier events too.
        earlier = self._events.open_requests(span, first - 1)
        if until is not None and earlier:
            # Drop those last seen before an event gap: they may have ended in it.
            gap_free_from = self._events.first_held(span.boot_id, first - 1)
            alive = {event.request_id for event in earlier if event.seq >= gap_free_from}
            earlier = [event for event in earlier if event.request_id in alive]
        # Only the steps since its preemption tell whether such a request has resumed.
        first_preemption = min((e.seq for e in earlier if e.phase == "retraction"), default=first)

        request_rows = self._database.rows(
            f"SELECT {REQUESTS.columns} FROM request_events WHERE {_IN_RANGE}",
            *(boot_key, first, last),
        )
        thinned = self._database.rows(
            f"SELECT digest FROM thinned_steps WHERE {_IN_RANGE}", boot_key, first, last
        )
        events = self._with_prefill_steps(REQUESTS.events(request_rows), span)
        held = digest(
            self._step_rows(_IN_RANGE, (boot_key, first, last)),
            self._with_prefill_steps(earlier, Range(span.boot_id, first_preemption, first - 1)),
            events,
            until,
            self._queued_ms(span, earlier, events),
        )
        if not thinned:
            return held
        return Digest.joined([held, *(Digest.unpacked(packed) for (packed,) in thinned)])

    def _queued_ms(
        self, span: Range, earlier: list[RequestEvent], events: list[StepEvent | RequestEvent]
    ) -> QueuedMs:
        """Each unbroken part is blamed by itself, since requests may have ended in an event gap."""
        found, boot_id = QueuedMs(), span.boot_id
        with self._database.connection() as connection:
            held = ranges.stored(connection, *self._events.place(span))
        for first, last in held:
            if (last := min(last, span.last_seq)) < max(first, span.first_seq):
                continue
            before = self._events.time_span(Range(boot_id, first, span.first_seq - 1))
            since = before[1] if before else -math.inf
            blame = QueueBlame(found.on_caused, found.on_suffered, since=since)
            blame.use_policy(self._events.policy_at(boot_id, max(first, span.first_seq)))
            for event in earlier if before else ():
                if event.seq >= first:
                    blame.on_event(event, earlier=True)
            own = (event for event in events if first <= event.seq <= last)
            blame.feed(own, partial(self._events.policy_at, boot_id))
            if whole := self._events.time_span(Range(boot_id, first, last)):
                blame.settle(whole[1])
        return found

    def of_steps(self, where: str, parameters: Sequence[object]) -> Digest:
        """A digest of some decode-only steps, with no requests."""
        return digest(self._step_rows(where, parameters), [], [])

    def _step_rows(self, where: str, parameters: Sequence[object]) -> list[Any]:
        select = f"SELECT {_STEP_COLUMNS} FROM step_events WHERE {where}"
        return self._database.rows(select, *parameters)

    def _with_prefill_steps(
        self, request_events: list[RequestEvent], span: Range
    ) -> list[StepEvent | RequestEvent]:
        """The request events merged, by seq, with the steps needed to follow those requests.

        These are the span's steps that prefill, and the step before each preemption, at which the
        preempted request's token gap begins.
        """
        boot_key, first, last = self._events.place(span)
        missing = self._events.boot(span.boot_id).missing
        rows = self._database.rows(
            f"SELECT {STEPS.columns} FROM step_events WHERE prefill_tokens > 0 AND {_IN_RANGE}",
            *(boot_key, first, last),
        )
        steps = {step.seq: step for step in STEPS.events(rows, missing)}
        preemptions = [event for event in request_events if event.phase == "retraction"]
        with self._database.connection() as connection:
            for event in preemptions:
                for step in steps_before(connection, boot_key, event.replica, event.seq, missing):
                    steps.setdefault(step.seq, step)
        return sorted([*request_events, *steps.values()], key=attrgetter("seq"))
