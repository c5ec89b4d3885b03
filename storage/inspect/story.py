"""One request's timeline for `stepdeck request`, found by its engine or client id in any run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from engine_bridge.protocol.errors import BadInput
from engine_bridge.telemetry.gaps import TokenGap
from storage.db.records import ClientRequest, Range
from storage.db.schema import unix_time
from storage.history import History
from storage.inspect.gaps import longest_gaps
from storage.inspect.waits import (
    Ahead,
    PhaseAccount,
    QueuedFor,
    ahead_of,
    life_and_waits,
    queued_for,
)

_GAPS = 3
_NAMESAKES = 10
_CLIENT_COLUMNS = ", ".join(f"c.{name}" for name in ClientRequest.__struct_fields__)


class Namesake(msgspec.Struct):
    """An earlier request with the same id."""

    run_id: int
    request_id: str
    unix_time: float
    trial: str | None
    server: str


class RequestStory(msgspec.Struct, kw_only=True):
    """Times are the engine's, in ms. What was not recorded is None."""

    name: str
    request_id: str | None = None
    client_id: str | None
    user: str | None = None
    priority: int | None = None
    run_id: int
    trial: str | None
    simulated: bool
    server: str | None = None
    boot_id: str | None = None
    replica: int | None = None
    unix_time: float | None = None  # of its arrival, or else of its first known event
    outcome: str | None = None  # None while it is open
    error: str | None = None
    prompt_tokens: int | None
    cached_tokens: int | None = None
    reusable_tokens: int | None = None
    output_tokens: int | None
    retractions: int | None = None
    queue_ms: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    stalled_ms: float | None = None
    ahead: list[Ahead] = []
    queued_for: list[QueuedFor] = []
    phases: list[PhaseAccount] = []
    longest_gaps: list[TokenGap] = []
    client: ClientRequest | None = None  # in a trial, as its sender saw it
    events_missing: bool = False
    steps_thinned: bool = False  # so its phases tell only of prompts, and it has no token gaps
    namesakes: int = 0  # earlier requests that go by the same id
    latest_namesakes: list[Namesake] = []


class _Found(NamedTuple):
    run_id: int
    request_id: str
    unix_time: float
    boot_id: str
    first_seq: int
    last_seq: int
    server: str


def request_story(
    history: History,
    name: str,
    run_id: int | None = None,
    spans: Sequence[Range] | None = None,
    trial: str | None = None,
    server: str | None = None,
) -> RequestStory:
    """The latest request with that id, the engine's or a client's, in those spans of that run.

    `trial` is a trial's name, as in `landing paced #0`.
    """
    found = [
        each
        for each in _search(history, name, run_id)
        if spans is None or any(_overlap(each, span) for span in spans)
        if trial is None or trial == trial_name(history, each.boot_id, each.first_seq)
        if server in (None, each.server)
    ]
    if not found:
        if (
            spans is None
            and server is None
            and (story := _client_only(history, name, run_id, trial))
        ):
            return story
        where = f"run {run_id} holds no" if run_id else f"no run in {history.path} holds a"
        within = (" in that range" if spans is not None else "") + (
            f" in a trial {trial!r}" if trial else ""
        )
        raise BadInput(f"{where} request {name!r}{within}{f' on {server}' if server else ''}")
    story = _story(history, found[0])
    story.namesakes = len(found) - 1
    story.latest_namesakes = [
        Namesake(*each[:3], trial_name(history, each.boot_id, each.first_seq), each.server)
        for each in found[1 : _NAMESAKES + 1]
    ]
    return story


def trial_name(history: History, boot_id: str, seq: int) -> str | None:
    trial = history.trials.at(boot_id, seq)
    return trial and "{} {} #{}".format(*trial)


def _search(history: History, name: str, run_id: int | None) -> list[_Found]:
    """The stored requests with that id, the latest first, each under its newest run."""
    select = (
        "SELECT boot, request_id, seq, time FROM request_events"
        " INDEXED BY request_events_by_{0} WHERE {0}_id = ?1"
    )
    rows = history.database.rows(
        f"SELECT max(run_id), request_id, min({unix_time('b', 'time')}), boot_id,"
        " min(seq), max(seq), server, url"
        f" FROM ({select.format('request')} UNION {select.format('client')}) e"
        " JOIN boot_records b USING (boot) JOIN run_ranges r ON r.boot = e.boot"
        " AND seq BETWEEN first_seq AND last_seq AND run_id = coalesce(?2, run_id)"
        " GROUP BY e.boot, request_id ORDER BY e.boot DESC, 5 DESC",
        *(name, run_id),
    )
    if all(url for *_, url in rows):  # boots may overlap, and only virtual time outruns its dates
        rows.sort(key=lambda row: -row[2])
    return [_Found(*row[:-1]) for row in rows]


def _overlap(found: _Found, span: Range) -> bool:
    inside = found.first_seq <= span.last_seq and found.last_seq >= span.first_seq
    return inside and found.boot_id == span.boot_id


def _story(history: History, found: _Found) -> RequestStory:
    request_events = history.events.of_request(found.boot_id, found.request_id)
    life, phases = life_and_waits(history, found.boot_id, request_events)
    last_seq = (
        request_events[-1].seq
        if life.outcome
        else history.events.last_held(found.boot_id, request_events[-1].seq)
    )
    span = Range(found.boot_id, request_events[0].seq, last_seq)
    if thinned := history.events.thinned_until(span) is not None:
        for phase in phases:
            phase.spent_on = [work for work in phase.spent_on if work.kind.endswith("prompt")]
            phase.held_by = []
    sent = history.database.rows(
        f"SELECT {_CLIENT_COLUMNS} FROM trial_ranges JOIN boot_records USING (boot)"
        " JOIN client_requests c USING (trial_id) WHERE run_id = ? AND boot_id = ?"
        " AND ? BETWEEN first_seq AND last_seq AND client_id = ?",
        *(found.run_id, found.boot_id, found.first_seq, life.client_id),
    )
    return RequestStory(
        name=life.name,
        request_id=life.id,
        client_id=life.client_id,
        user=life.user,
        priority=life.priority,
        run_id=found.run_id,
        trial=trial_name(history, found.boot_id, found.first_seq),
        simulated=history.events.boot(found.boot_id).simulated,
        server=found.server,
        boot_id=found.boot_id,
        replica=life.replica,
        unix_time=found.unix_time,
        outcome=life.outcome,
        error=life.error,
        prompt_tokens=life.prompt_tokens,
        cached_tokens=life.cached_tokens,
        reusable_tokens=life.reusable_tokens,
        output_tokens=life.output_tokens,
        retractions=life.retractions,
        queue_ms=life.queue_ms,
        ttft_ms=life.ttft_ms,
        tpot_ms=life.tpot_ms(math.inf) if life.outcome else None,
        e2e_ms=life.total_ms(math.inf) if life.outcome else None,
        stalled_ms=life.stalled_ms,
        ahead=[] if life.arrived is None else ahead_of(history, found.boot_id, request_events[0]),
        queued_for=queued_for(history, found.boot_id, request_events),
        phases=phases,
        longest_gaps=[]
        if thinned
        else longest_gaps(history, [span], request_id=life.id, limit=_GAPS),
        steps_thinned=thinned,
        client=_sent(sent[0]) if sent else None,
        events_missing=life.arrived is None
        or history.events.last_held(found.boot_id, span.first_seq) < span.last_seq,
    )


def _client_only(
    history: History, name: str, run_id: int | None, trial: str | None
) -> RequestStory | None:
    """A trial's request that left no event: it was refused, or its server gives none."""
    rows = history.database.rows(
        f"SELECT run_id, cell || ' ' || arm || ' #' || repeat AS trial, {_CLIENT_COLUMNS}"
        " FROM trial_records CROSS JOIN client_requests c USING (trial_id)"
        " WHERE client_id = ?1 AND run_id = coalesce(?2, run_id) AND trial = coalesce(?3, trial)"
        " ORDER BY trial_id DESC",
        *(name, run_id, trial),
    )
    if not rows:
        return None
    sent = _sent(rows[0][2:])
    return RequestStory(
        name=name,
        client_id=name,
        run_id=rows[0][0],
        trial=rows[0][1],
        simulated=history.runs.get(rows[0][0]).simulated,
        outcome=sent.outcome,
        error=sent.error,
        prompt_tokens=sent.prompt_tokens,
        output_tokens=sent.output_tokens,
        client=sent,
        namesakes=len(rows) - 1,
    )


def _sent(row: Sequence[object]) -> ClientRequest:
    return msgspec.convert(
        dict(zip(ClientRequest.__struct_fields__, row, strict=True)), ClientRequest
    )
