"""Token gaps in stored runs. SQL picks the few steps that matter, and LongestGaps explains them."""

import heapq
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from operator import attrgetter

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.support.display import milliseconds
from engine_bridge.support.times import BootTime
from engine_bridge.telemetry.gaps import LongestGaps, TokenGap
from storage.db import blocks
from storage.db.event_rows import REQUESTS, STEPS, steps_before
from storage.db.events import StepsThinned
from storage.db.records import Range, Run
from storage.history import History

_ROUNDING_MS = 1e-6
_PAUSE_MS = 100  # between steps: `next_hold_up` stops at a longer one
_HOLDS_UP = f"(gap_ms NOT NULL AND (prefill_tokens > 0 OR gap_ms - duration_ms > {_PAUSE_MS}))"
_length, _seq = attrgetter("gap_ms"), attrgetter("seq")


def longest_gaps(
    history: History,
    spans: Iterable[Range],
    since: float | None = None,
    until: float | None = None,
    request_id: str | None = None,
    limit: int = 20,
) -> list[TokenGap]:
    """The longest gaps that ended between those times (Unix, or BootTime), the longest first.

    `request_id` may be the engine's id or the client's.
    """
    searches = [_Search(history, span, since, until) for span in spans]
    if request_id is not None:
        found = [gap for search in searches for gap in search.of_request(request_id, limit)]
        return _named(history, heapq.nlargest(limit, found, key=_length))
    # Only the winners are worth the look-up of whom they delayed.
    candidates = [
        (gap_ms, partial(search.explain, seq))
        for search in searches
        for gap_ms, seq in search.longest_steps(limit)
    ]
    found = [explain() for _, explain in heapq.nlargest(limit, candidates, key=lambda c: c[0])]
    found += [gap for search in searches for gap in search.preemptions()]
    # The list ends where a gap that `--keep-steps` deleted might belong in it.
    thinned_ms = max((search.longest_thinned_ms() for search in searches), default=0.0)
    found = [gap for gap in found if gap.gap_ms >= thinned_ms - _ROUNDING_MS]
    if thinned_ms and not found:
        raise StepsThinned(
            "--keep-steps has thinned the steps of that time; none of its token gaps was longer "
            f"than {milliseconds(thinned_ms)}"
        )
    return _named(history, heapq.nlargest(limit, found, key=_length))


def _named(history: History, gaps: list[TokenGap]) -> list[TokenGap]:
    """Describe the prompts: a search for one request has not seen the other requests' events."""
    for gap in gaps:
        known = (history.events.known_as(gap.boot_id, span.request_id) for span in gap.prompts)
        gap.prompt_names = [name for name, _ in known]
        gap.count_reusable(partial(_reusable_tokens, history, gap.boot_id))
    return gaps


def _reusable_tokens(history: History, boot_id: str, request_id: str) -> int:
    events = history.events.of_request(boot_id, request_id)
    return max((event.reusable_tokens or 0 for event in events), default=0)


def next_hold_up(
    history: History, span: Range, seq: int, *, backward: bool = False
) -> TokenGap | None:
    """The nearest gap past that event at which a stall step or a pause began to delay decodes."""
    search = _Search(history, span)
    first, last = (span.first_seq, seq - 1) if backward else (seq + 1, span.last_seq)
    found = history.database.value(
        f"SELECT seq FROM step_events e WHERE boot = ?1 AND seq BETWEEN ?2 AND ?3 AND {_HOLDS_UP}"
        f" AND (SELECT {_HOLDS_UP} FROM step_events WHERE boot = ?1 AND replica = e.replica"
        " AND seq < e.seq ORDER BY seq DESC LIMIT 1) IS NOT 1"
        f" ORDER BY seq {'DESC' if backward else 'ASC'} LIMIT 1",
        *(search.key, max(first, span.first_seq), min(last, span.last_seq)),
    )
    return None if found is None else search.explain(found)


def run_with_request(history: History, name: str, server: str | None = None) -> Run:
    """The newest run that holds a request of that id, the engine's or a client's."""
    events = history.events
    for run in history.runs.list():
        if server is None or server in events.servers(run.run_id):
            spans = events.ranges(run.run_id, server)
            if any(request_ids(history, span, name) for span in spans):
                return run
    where = f" on {server}" if server else ""
    raise BadInput(f"no run in {history.path} holds a request {name!r}{where}")


def live_ranges(history: History, server: str | None = None) -> list[Range]:
    """Every stored event of an engine that really served, once, whichever runs cover it."""
    rows = history.database.rows(
        "SELECT server, boot_id, first_seq, last_seq FROM stored_ranges"
        " JOIN boot_records USING (boot) WHERE url NOT NULL"
    )
    if server is not None and server not in (known := sorted({row[0] for row in rows})):
        raise BadInput(unknown("server", server, known))
    return [Range(*span) for name, *span in rows if server in (None, name)]


def request_ids(history: History, span: Range, name: str) -> list[str]:
    """The engine's ids of the range's requests that go by that name, the engine's or a client's."""
    select = (
        "SELECT request_id FROM request_events INDEXED BY request_events_by_{0}"
        " WHERE {0}_id = ?1 AND boot = ?2 GROUP BY 1"
        " HAVING min(seq) <= ?4 AND (max(seq) >= ?3 OR NOT max(phase = 'end'))"
    )
    rows = history.database.rows(
        f"{select.format('request')} UNION {select.format('client')}",
        *(name, history.events.boot_key(span.boot_id), span.first_seq, span.last_seq),
    )
    return [row[0] for row in rows]


class _Search:
    """A search for gaps in one range. `first` and `last` bound the steps at which a gap may end."""

    def __init__(
        self, history: History, span: Range, since: float | None = None, until: float | None = None
    ) -> None:
        self.history = history
        self.span = span
        self.key = history.events.boot_key(span.boot_id)
        self.boot = history.events.boot(span.boot_id)
        self.first, self.last = span.first_seq, span.last_seq
        if since is not None:
            self.first = history.events.seek_time(span, self._on_clock(since)) + 1
        if until is not None:
            self.last = history.events.seek_time(span, self._on_clock(until))

    def longest_steps(self, limit: int) -> list[tuple[float, int]]:
        with self.history.database.connection() as connection:
            return blocks.longest_gaps(connection, self.key, self.first, self.last, limit)

    def longest_thinned_ms(self) -> float:
        longest: float | None = self.history.database.value(
            "SELECT max(longest_gap_ms) FROM thinned_steps WHERE boot = ?1"
            " AND seq BETWEEN ?2 - ?4 AND ?3 + ?4 AND last_seq >= ?2 AND first_seq <= ?3",
            *(self.key, self.first, self.last, blocks.BLOCK_EVENTS),
        )
        return longest or 0.0

    def explain(self, seq: int) -> TokenGap:
        """The gap of that step's decodes."""
        step = next(self._steps(seq, seq))
        request_events = self.history.events.open_requests(self.span, seq)
        events: list[StepEvent | RequestEvent] = [*request_events, *self._before(step.replica, seq)]
        for preemption in (event for event in request_events if event.phase == "retraction"):
            events += self._steps(preemption.seq, seq - 1, carrying=preemption.request_id)
        finder = LongestGaps(len(step.prefills) + 1, boot_id=self.boot.boot_id)
        finder.feed(_in_order(events))
        finder.forget_before(float("inf"))
        finder.feed([step])
        self._look_ahead(finder, step.replica, seq)
        return next(gap for gap in finder.worst() if gap.cause != "retraction")

    def preemptions(self) -> Iterator[TokenGap]:
        with self.history.database.connection() as connection:
            spans = blocks.with_preemptions(connection, self.key, self.span.first_seq, self.last)
        names = {
            row[0]: None
            for span in spans
            for row in self.history.database.rows(
                f"SELECT request_id FROM {REQUESTS.name}"
                " WHERE boot = ? AND seq BETWEEN ? AND ? AND phase = 'retraction'",
                *(self.key, *span),
            )
        }
        for name in names:
            yield from self._preemptions_of(name)

    def of_request(self, name: str, limit: int) -> Iterator[TokenGap]:
        for request_id in request_ids(self.history, self.span, name):
            request_events = self.history.events.of_request(self.boot.boot_id, request_id)
            last = (
                min(self.last, request_events[-1].seq)
                if request_events[-1].phase == "end"
                else self.last
            )
            finder = LongestGaps(limit, request_id, self.boot.boot_id)
            scan, boot_id = self.history.events.scan, self.boot.boot_id
            finder.feed(scan(Range(boot_id, request_events[0].seq, min(last, self.first - 1))))
            finder.forget_before(float("inf"))
            finder.feed(scan(Range(boot_id, max(request_events[0].seq, self.first), last)))
            self._look_ahead(finder, request_events[-1].replica, last)
            yield from finder.worst()

    def _on_clock(self, moment: float) -> float:
        return moment if isinstance(moment, BootTime) else self.boot.time_at(moment)

    def _preemptions_of(self, request_id: str) -> Iterator[TokenGap]:
        request_events = self.history.events.of_request(self.boot.boot_id, request_id)
        events: list[StepEvent | RequestEvent] = [*request_events]
        for event, following in pairwise([*request_events, None]):
            assert event
            if event.phase == "retraction":
                events += self._before(event.replica, event.seq)
            elif event.phase == "admission" and event.output_tokens:
                events += self._steps(
                    event.seq, following.seq if following else self.last, request_id
                )
        finder = LongestGaps(2 * len(events), request_id, self.boot.boot_id)
        finder.feed(_in_order(events))
        for gap in finder.worst():
            if gap.cause == "retraction" and self.first <= gap.seq <= self.last:
                yield gap

    def _before(self, replica: int, seq: int) -> list[StepEvent]:
        with self.history.database.connection() as connection:
            return steps_before(connection, self.key, replica, seq, self.boot.missing)

    def _look_ahead(self, finder: LongestGaps, replica: int, seq: int) -> None:
        """The launch of the step after that event may be what filled the finder's last gap."""
        if following := self.history.events.step_after(self.boot.boot_id, replica, seq):
            finder.followed_by(following)

    def _steps(self, first: int, last: int, carrying: str | None = None) -> Iterator[StepEvent]:
        """The steps in that range, or with `carrying`, those that hold some of its prompt."""
        rows = self.history.database.rows(
            f"SELECT {STEPS.columns} FROM step_events WHERE boot = ?1 AND seq BETWEEN ?2 AND ?3"
            " AND (?4 IS NULL OR prefill_reqs > 0 AND instr(prefills, json_quote(?4)))",
            *(self.key, first, last, carrying),
        )
        return iter(STEPS.events(rows, self.boot.missing))


def _in_order(events: Iterable[StepEvent | RequestEvent]) -> list[StepEvent | RequestEvent]:
    return sorted({event.seq: event for event in events}.values(), key=_seq)
