"""A digest: the few columns of stored events from which their window is worked out.

Its tables are numpy records, so that millions of rows are summed at once. Stored histories hold
their bytes, so a change to their fields needs a migration that drops the stored digests.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine_bridge.protocol.events import COMPLETED, Outcome, RequestEvent, StepEvent
from engine_bridge.telemetry.histogram import BIN_MS, LONG_WAIT_MS, Histogram
from engine_bridge.telemetry.lives import RequestLife, RequestLives
from engine_bridge.telemetry.queueing import QueuedMs
from engine_bridge.telemetry.steps import StepSums
from engine_bridge.telemetry.window import Latency, Window, waits_of

Records = NDArray[Any]

GRAIN_S = 10.0  # a compact digest has one row of steps for each such grain of the boot's clock
OUTCOMES = (None, *get_args(Outcome), "unfinished")
WAITS: tuple[Latency, ...] = ("queue", "ttft", "tpot", "e2e", "itl")

STEP_SUMS = ("steps", "prefill_tokens", "output_tokens", "stall_total_ms")  # of StepSums
STEP_PEAKS = (
    *("gap_ms", "longest_decode_ms", "longest_prefill_ms", "longest_stall_ms"),
    *("running", "waiting", "kv_used_blocks"),
)
# In each table, what was not measured is NaN.
STEP_ROW = np.dtype([(name, "<f8") for name in ("time", *STEP_SUMS, *STEP_PEAKS)])
GAP_ROW = np.dtype([("time", "<f8"), ("bin", "<u2"), ("count", "<u4")])
# The stall time and the queue time that a request caused and suffered among a digest's events.
_BLAME = ("caused_ms", "suffered_ms", "queue_caused_ms", "queue_suffered_ms")
REQUEST_ROW = np.dtype(
    [
        ("time", "<f8"),  # of its arrival, or else of its first known event
        ("arrival_seq", "<i8"),  # 0 if unknown
        ("arrives", "?"),  # here. A request has a row in each digest of its life
        ("outcome", "u1"),  # a place in OUTCOMES, if it ends among these events
        ("user", "<u4"),  # a place in the digest's `users`
        *((name, "<u4") for name in ("prompt_tokens", "cached_tokens", "output_tokens")),
        *((name, "<f8") for name in WAITS),  # in ms, if it ends among these events
        ("unfinished", "u1"),  # a bit for each of WAITS that was cut short
        *((name, "<f4") for name in _BLAME),
    ]
)
_DONE = [OUTCOMES.index(outcome) for outcome in COMPLETED]
_BIN_EDGES_MS = np.sqrt(np.multiply(BIN_MS[:-1], BIN_MS[1:]))


@dataclass
class Digest:
    steps: Records
    gaps: Records  # token gaps, counted by histogram bin
    requests: Records
    users: list[str | None]

    @classmethod
    def joined(cls, parts: Iterable["Digest"]) -> Self:
        users: dict[str | None, int] = {}
        tables: list[list[Records]] = [[], [], []]
        for part in parts:
            places = [users.setdefault(user, len(users)) for user in part.users]
            requests = part.requests.copy()
            requests["user"] = np.array(places, np.uint32)[requests["user"]]
            for table, rows in zip(tables, (part.steps, part.gaps, requests), strict=True):
                table.append(rows)
        # Joining the bytes is several times quicker than numpy's copy of each field.
        steps, gaps, requests = (
            np.frombuffer(bytearray().join(rows.tobytes() for rows in table), row)
            for table, row in zip(tables, (STEP_ROW, GAP_ROW, REQUEST_ROW), strict=True)
        )
        return cls(steps, gaps, requests, list(users))

    def endings(self) -> "Digest":
        """Only how its requests ended, to complete the digest of an earlier time."""
        ended = self.requests[self.requests["outcome"] > 0]
        for name in _BLAME:
            ended[name] = 0
        return Digest(self.steps[:0], self.gaps[:0], ended, self.users)

    def of_user(self, user: str | None) -> "Digest":
        """Only that user's requests."""
        place = self.users.index(user) if user in self.users else len(self.users)
        own = self.requests[self.requests["user"] == place]
        return Digest(self.steps[:0], self.gaps[:0], own, self.users)

    def leave_out(self, requests: Records) -> None:
        """Drop the masked requests from every figure but the stall and queue time."""
        for name in ("arrives", "outcome", "output_tokens"):
            self.requests[name][requests] = 0
        for name in WAITS:
            self.requests[name][requests] = math.nan

    def window(self, *, with_sums: bool = True) -> Window:
        """The digest as a Window. Omit the sums to merge it into a window that has them already."""
        window, steps, rows = Window(), self.steps, self.requests
        if with_sums:
            window.sums = StepSums(**{name: float(steps[name].sum()) for name in STEP_SUMS})  # type: ignore[arg-type]
            window.unknown = frozenset(StepSums.__struct_fields__) - set(STEP_SUMS)
        peaks = {name: float(np.fmax.reduce(steps[name], initial=math.nan)) for name in STEP_PEAKS}
        window.peaks = {name: peak for name, peak in peaks.items() if not math.isnan(peak)}
        counts = np.bincount(rows["outcome"], None, len(OUTCOMES)).tolist()
        window.outcomes = {name: n for name, n in zip(OUTCOMES, counts, strict=True) if name and n}
        if len(rows):
            window.totals = {
                "arrivals": int(rows["arrives"].sum()),
                "arrived_tokens": int(rows["prompt_tokens"][rows["arrives"]].sum()),
                "admitted_tokens": int(rows["prompt_tokens"][is_finished(rows, "queue")].sum()),
                "completed_tokens": int(
                    rows["output_tokens"][np.isin(rows["outcome"], _DONE)].sum()
                ),
            }
        for name in WAITS:
            window.latencies[name] = waits_among(rows, name)
        by_bin = np.bincount(self.gaps["bin"], self.gaps["count"])
        gaps = {BIN_MS[place]: int(by_bin[place]) for place in np.flatnonzero(by_bin)}
        window.latencies["itl"].merge(Histogram.binned(gaps, window.peaks.get("gap_ms")))
        return window

    def cut(self, times: Sequence[float]) -> list["Digest"]:
        """The parts before, between and after these rising times."""
        tables = []
        for rows in (self.steps, self.gaps, self.requests):
            parts = np.searchsorted(times, rows["time"], "right")
            ordered = rows.take(np.argsort(parts, kind="stable"))
            tables.append(np.split(ordered, np.bincount(parts, None, len(times) + 1).cumsum()[:-1]))
        return [Digest(*rows, self.users) for rows in zip(*tables, strict=True)]  # type: ignore[call-arg]

    def compact(self) -> bytes:
        """Serialise, with the steps and gaps of each GRAIN_S merged and timed at its middle."""
        grains, places = np.unique(self.steps["time"] // GRAIN_S, return_inverse=True)
        steps = np.empty(len(grains), STEP_ROW)
        steps["time"] = (grains + 0.5) * GRAIN_S
        for name in STEP_SUMS:
            steps[name] = np.bincount(places, self.steps[name], len(grains))
        for name in STEP_PEAKS:
            steps[name] = math.nan
            np.fmax.at(steps[name], places, self.steps[name])
        keys = self.gaps["time"] // GRAIN_S * len(BIN_MS) + self.gaps["bin"]
        keys, places = np.unique(keys, return_inverse=True)
        gaps = np.empty(len(keys), GAP_ROW)
        gaps["time"], gaps["bin"] = (keys // len(BIN_MS) + 0.5) * GRAIN_S, keys % len(BIN_MS)
        gaps["count"] = np.bincount(places, self.gaps["count"], len(keys))
        tables = [rows.tobytes() for rows in (steps, gaps, self.requests)]
        return msgspec.msgpack.encode((*tables, self.users))

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        steps, gaps, requests, users = msgspec.msgpack.decode(packed)
        return cls(
            np.frombuffer(steps, STEP_ROW),
            np.frombuffer(gaps, GAP_ROW),
            np.frombuffer(requests, REQUEST_ROW),
            users,
        )


def is_finished(requests: Records, wait: Latency) -> Records:
    cut_short = requests["unfinished"] & (1 << WAITS.index(wait))
    found: Records = ~np.isnan(requests[wait]) & (cut_short == 0)
    return found


def waits_among(requests: Records, wait: Latency) -> Histogram:
    found, finished, values = Histogram(), is_finished(requests, wait), requests[wait]
    found.extend(values[finished])
    if len(cut_short := values[~finished & ~np.isnan(values)]):
        found.of_unfinished().extend(cut_short)
    return found


def digest(
    steps: Sequence[Sequence[float | None]],
    earlier: Iterable[StepEvent | RequestEvent],
    events: Iterable[StepEvent | RequestEvent],
    until: float | None = None,
    queued: QueuedMs | None = None,
) -> Digest:
    """`steps` has the fields of STEP_ROW and then `decode_reqs`, for every step. `events` needs
    only the steps that carry prompts or come before a preemption, and `earlier` likewise, of
    requests open at the start. Those that are still open at `until` end there as unfinished.

    A stall step holds each of its decodes up for all its work. Each of them suffers that time,
    and its prompts cause the sum, in proportion to their tokens.
    """
    lives, arrival_seqs = RequestLives(), dict[str, int]()
    for event in earlier:
        if isinstance(event, StepEvent):
            lives.on_step(event)
        elif lives.on_event(event) and event.phase == "arrival":
            arrival_seqs[event.request_id] = event.seq
    seen = dict(lives.live)
    stalled_before = {name: life.stalled_ms for name, life in seen.items()}
    caused: Any = Counter()
    resumptions = []
    for event in events:
        if isinstance(event, RequestEvent):
            seen[event.request_id] = lives.on_event(event)
            if event.phase == "arrival":
                arrival_seqs[event.request_id] = event.seq
            continue
        resumptions += [(event.time, ms, 1) for _, ms in lives.on_step(event).resumed]
        for span in event.prefills:
            share = span.tokens / (event.prefill_tokens or 1)
            caused[span.request_id] += event.work_ms * event.decode_reqs * share
    queued = queued or QueuedMs()
    users = {user: place for place, user in enumerate({life.user: 0 for life in seen.values()})}
    requests = [
        (
            *(life.first_seen, arrival_seqs.get(name, 0)),
            name in arrival_seqs and name not in stalled_before,
            OUTCOMES.index(life.outcome or (None if until is None else "unfinished")),
            users[life.user],
            *(life.prompt_tokens, life.cached_tokens, life.known_tokens if life.outcome else 0),
            *_waits(life, until),
            *(caused[name], life.stalled_ms - stalled_before.get(name, 0)),
            *(queued.caused.get(name, 0), queued.suffered.get(name, 0)),
        )
        for name, life in seen.items()
    ]
    return Digest(*_step_tables(steps, resumptions), np.array(requests, REQUEST_ROW), list(users))


def _waits(life: RequestLife, until: float | None) -> list[float | None]:
    """Each of WAITS, and then their `unfinished` bits."""
    values: list[float | None] = [None] * len(WAITS)
    bits = 0
    for wait in waits_of(life, until or 0) if life.outcome or until else ():
        if wait.finished or life.outcome or wait.ms >= LONG_WAIT_MS:
            values[place := WAITS.index(wait.latency)] = wait.ms
            bits |= 0 if wait.finished else 1 << place
    return [*values, bits]


def _step_tables(
    steps: Sequence[Sequence[float | None]], resumptions: list[tuple[float, float, int]]
) -> tuple[Records, Records]:
    """`resumptions` are the gaps of preempted requests: when each ended, its length, and 1."""
    width = len(STEP_SUMS) + len(STEP_PEAKS) + 2
    columns = np.fromiter(chain.from_iterable(steps), float, width * len(steps)).reshape(-1, width)
    table = np.ascontiguousarray(columns[:, :-1]).view(STEP_ROW).reshape(-1)
    waits = np.column_stack([table["time"], table["gap_ms"], columns[:, -1]])
    waits = np.vstack([waits[~np.isnan(waits[:, 1])], np.reshape(resumptions, (-1, 3))])
    gaps = np.empty(len(waits), GAP_ROW)
    gaps["time"], gaps["count"] = waits[:, 0], waits[:, 2]
    gaps["bin"] = np.searchsorted(_BIN_EDGES_MS, waits[:, 1])
    for time, ms, _ in resumptions:
        ending = table["time"] == time
        table["gap_ms"][ending] = np.fmax(table["gap_ms"][ending], ms)
    return table, gaps
