"""Each request's life, rebuilt from events: its phases, and its waits for tokens."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from msgspec import Struct

from engine_bridge.protocol.events import COMPLETED, RequestEvent, StepEvent
from engine_bridge.telemetry.launches import Launches, as_worked

CHUNKS_KEPT = 256
_LONGER = 4  # a prompt this many times as long as another counts as far longer

Phase = Literal["queued", "prefill", "decode", "retracted"]


class TimeSpan(NamedTuple):
    start: float
    end: float
    tokens: int = 0


class StallStep(NamedTuple):
    """A step in which prompt tokens held the decodes up."""

    start: float
    end: float
    replica: int
    tokens: int
    prompt: str  # the id of the largest
    reason: str

    @property
    def ms(self) -> float:
        return (self.end - self.start) * 1000


@dataclass(slots=True)
class _Counters:
    """Running totals of a replica. A request reads them when it starts and stops decoding, so a
    step costs the same however many requests it serves."""

    tokens: float = 0  # of one decode: one a step, and an even share of the accepted drafts
    stalled_ms: float = 0.0
    launches: Launches = field(default_factory=Launches)
    last_stall: StallStep | None = None
    last_prompt: str = ""  # the first of the latest step that had any


@dataclass(slots=True)
class RequestLife:
    """Times are seconds, on the axis of the RequestLives that made it."""

    id: str
    client_id: str | None
    replica: int
    prompt_tokens: int
    max_tokens: int
    first_seen: float
    user: str | None = None
    priority: int = 0
    counters: _Counters = field(default_factory=_Counters)
    arrived: float | None = None  # None if the request arrived before the first event seen
    admitted: float | None = None  # for the first time
    first_token: float | None = None
    ended: float | None = None
    outcome: str | None = None  # "unknown" if the end event was lost
    error: str | None = None
    cached_tokens: int = 0
    reusable_tokens: int | None = None
    retractions: int = 0
    passed_steps: int = 0  # that served a later arrival while this was the oldest prompt left
    chunks: list[TimeSpan] = field(default_factory=list)
    phases: list[tuple[Phase, float]] = field(default_factory=list)  # each with its start
    # While the request is out of the decodes after a preemption: when its last token came, and
    # the step at which it was admitted again.
    paused_at: float | None = None
    readmitted_step: int | None = None
    known_tokens: int = 0  # its output as of its latest event
    _stalled_ms: float = 0.0
    _decoding_from: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        return self.client_id or self.id

    @property
    def state(self) -> str:
        return self.outcome or (self.phases[-1][0] if self.phases else "unknown")

    @property
    def output_tokens(self) -> int:
        tokens = self.known_tokens
        if since := self._decoding_from:
            tokens += max(round(self.counters.tokens - since[0]), 0)
        return tokens if tokens < self.max_tokens else self.max_tokens

    @property
    def stalled_ms(self) -> float:
        since = self._decoding_from
        # The step of its own prompt may be shortened after it has begun to decode.
        return self._stalled_ms + (max(self.counters.stalled_ms - since[1], 0.0) if since else 0.0)

    @property
    def ttft_ms(self) -> float | None:
        if self.arrived is None or self.first_token is None:
            return None
        return (self.first_token - self.arrived) * 1000

    @property
    def queue_ms(self) -> float | None:
        """From arrival to the first admission."""
        if self.arrived is None or self.admitted is None:
            return None
        return (self.admitted - self.arrived) * 1000

    def total_ms(self, now: float) -> float | None:
        return None if self.arrived is None else (self._until(now) - self.arrived) * 1000

    def tpot_ms(self, now: float) -> float | None:
        if self.first_token is None or self.output_tokens < 2:
            return None
        paused = self.paused_at is not None and self.outcome not in COMPLETED
        last_token = (self.paused_at or 0) if paused else self._until(now)
        return (last_token - self.first_token) * 1000 / (self.output_tokens - 1)

    def queued_ms(self, now: float) -> float | None:
        """As `queue_ms`, or so far for a request that was never admitted."""
        return self.total_ms(now) if self.admitted is None else self.queue_ms

    def spans(self, phase: Phase, now: float) -> list[TimeSpan]:
        return [period for name, period in self.periods(now) if name == phase]

    def periods(self, now: float) -> list[tuple[Phase, TimeSpan]]:
        ends = [start for _, start in self.phases[1:]] + [self._until(now)]
        pairs = zip(self.phases, ends, strict=False)
        return [(name, TimeSpan(start, max(end, start))) for (name, start), end in pairs]

    def frozen(self) -> "RequestLife":
        """A copy that later events leave alone."""
        if self.outcome:
            return self
        counters = replace(self.counters)
        return replace(self, counters=counters, phases=list(self.phases), chunks=list(self.chunks))

    def enter(self, phase: Phase, time: float, tokens: int) -> None:
        self._leave(tokens)
        self.phases.append((phase, time))
        if phase == "decode":
            self._decoding_from = (self.counters.tokens, self.counters.stalled_ms)

    def finish(self, outcome: str, time: float, tokens: int) -> None:
        self._leave(tokens)
        self.outcome, self.ended = outcome, time

    def _leave(self, tokens: int) -> None:
        self.known_tokens = tokens
        if self._decoding_from:
            self._stalled_ms, self._decoding_from = self.stalled_ms, None

    def _until(self, now: float) -> float:
        return max(now, self.first_seen) if self.ended is None else self.ended


class Waits(Struct, gc=False):
    """The token gaps that one step ended, in ms."""

    decodes_ms: float | None  # of each of the step's decodes; None if it had none
    resumed: Sequence[tuple[RequestLife, float]]  # of each preempted request that resumed
    # The step before, if it has just turned out that some of its time was this one's launch.
    shortened: StepEvent | None = None


class RequestLives:
    """The open requests of one boot, and the latest ended ones. Feed it the events in order.

    `origin` is added to the events' times.
    """

    def __init__(self, ended_kept: int = 0, stall_steps_kept: int = 0) -> None:
        self.origin = 0.0
        self.live: dict[str, RequestLife] = {}
        self.ended: deque[RequestLife] = deque(maxlen=ended_kept)
        self._stalls: deque[StallStep] = deque(maxlen=stall_steps_kept)
        self._counters: defaultdict[int, _Counters] = defaultdict(_Counters)

    def find(self, request_id: str) -> RequestLife | None:
        ended = (request for request in reversed(self.ended) if request.id == request_id)
        return self.live.get(request_id) or next(ended, None)

    def last_step(self, replica: int) -> StepEvent | None:
        return self._counters[replica].launches.last

    def decoding(self, replica: int) -> list[RequestLife]:
        """The replica's decoding requests, in the order in which they began to decode."""
        found = (r for r in self.live.values() if r.replica == replica and r.state == "decode")
        return sorted(found, key=lambda request: request.phases[-1][1])

    def stalls_of(self, request: RequestLife, now: float) -> list[StallStep]:
        """The stall steps, of those still held, that ran while this request was decoding."""
        spans = request.spans("decode", now)
        return [
            stall
            for stall in self._stalls
            if stall.replica == request.replica
            and any(span.start < (stall.start + stall.end) / 2 < span.end for span in spans)
        ]

    def behind_long_prompt_ms(self, request: RequestLife) -> float:
        """At its admission: the whole steps of a far longer prompt for which a request waited."""
        ahead = self.live.get(request.counters.last_prompt)
        if not ahead or ahead.prompt_tokens - ahead.cached_tokens < _LONGER * request.prompt_tokens:
            return 0.0
        waited = (chunk for chunk in ahead.chunks if chunk.start >= request.first_seen)
        return sum(chunk.end - chunk.start for chunk in waited) * 1000

    def on_step(self, step: StepEvent) -> Waits:
        """Also books the step, and so may change the `lent_ms` of the one before."""
        counters = self._counters[step.replica]
        launches = counters.launches
        unsettled = step.prefill_tokens and launches.last and launches.last.lent_ms is None
        held_up = launches.book(step)
        gap_ms = launches.gap_ms
        counters.tokens += step.decode_tokens / step.decode_reqs if step.accepted_tokens else 1
        if not (step.prefills and (largest := step.largest_prefill)):
            return Waits(gap_ms, ())
        shortened = held_up if unsettled and held_up and held_up.lent_ms else None
        if shortened and shortened.step_class == "stall":
            self._shorten_stall(counters, shortened.lent_ms or 0)
        work = as_worked(step)
        start, end = self.origin + work.started_at, self.origin + step.time
        if step.step_class == "stall":
            counters.stalled_ms += work.duration_ms
            until, prompt = self.origin + work.time, largest.request_id
            stall = StallStep(start, until, step.replica, step.prefill_tokens, prompt, step.reason)
            self._stalls.append(stall)
            counters.last_stall = stall
        counters.last_prompt = step.prefills[0].request_id
        if passed := self.live.get(step.passed_id or ""):
            passed.passed_steps += 1
        resumed = []
        for span in step.prefills:
            if not (request := self.live.get(span.request_id)):
                continue
            _add_chunk(request.chunks, TimeSpan(start, end, span.tokens))
            # No event marks the end of a preempted request's second prefill. A chunk from before
            # its readmission was in flight at the preemption, and its token was dropped.
            if request.paused_at is None or request.readmitted_step is None:
                continue
            length = request.prompt_tokens + request.known_tokens
            if span.start + span.tokens >= length and step.step >= request.readmitted_step:
                resumed.append((request, (end - request.paused_at) * 1000))
                request.paused_at = None
                request.enter("decode", end, request.known_tokens + 1)
        return Waits(gap_ms, resumed, shortened)

    def _shorten_stall(self, counters: _Counters, ms: float) -> None:
        counters.stalled_ms -= ms
        for back, stall in enumerate(reversed(self._stalls), 1):
            if stall is counters.last_stall:
                self._stalls[-back] = stall._replace(end=stall.end - ms / 1000)
                break

    def on_event(self, event: RequestEvent) -> RequestLife:
        time = self.origin + event.time
        request = self.live.get(event.request_id) or self._begin(event, time)
        request.replica, request.counters = event.replica, self._counters[event.replica]
        if event.cached_tokens > request.cached_tokens:
            request.cached_tokens = event.cached_tokens
        request.reusable_tokens = event.reusable_tokens
        match event.phase:
            case "arrival":
                request.arrived = time
                request.enter("queued", time, 0)
            case "admission":
                request.admitted = time if request.admitted is None else request.admitted
                request.readmitted_step = event.step
                if event.output_tokens and request.paused_at is None:
                    request.paused_at = request.first_token  # in flight at its preemption
                request.enter("prefill", time, event.output_tokens)
            case "first_token":
                request.first_token = time
                request.enter("decode", time, 1)
            case "retraction":
                request.retractions, request.readmitted_step = request.retractions + 1, None
                if event.output_tokens and request.paused_at is None:
                    last = request.counters.launches.last
                    request.paused_at = self.origin + last.time if last else time
                request.enter("retracted", time, event.output_tokens)
            case "end":
                request.error = event.error
                request.finish(event.outcome or "unknown", time, event.output_tokens)
                self.ended.append(self.live.pop(request.id))
        return request

    def catch_up(self, events: Sequence[RequestEvent], steps: dict[int, int]) -> None:
        """Take in requests whose steps so far were skipped. `steps` is each replica's count."""
        for event in events:
            self._counters[event.replica].tokens = event.step + (event.phase == "first_token")
            self.on_event(event)
        for replica, count in steps.items():
            self._counters[replica].tokens = count

    def lose_track(self, time: float) -> None:
        """Events were missed, so any live request may have ended unseen."""
        self.give_up(list(self.live.values()), time)
        for counters in self._counters.values():
            counters.launches.last = None

    def give_up(self, requests: Iterable[RequestLife], time: float) -> None:
        for request in requests:
            request.finish("unknown", time, request.output_tokens)
            self.ended.append(self.live.pop(request.id))

    def _begin(self, event: RequestEvent, time: float) -> RequestLife:
        request = self.live[event.request_id] = RequestLife(
            id=event.request_id,
            client_id=event.client_id,
            replica=event.replica,
            prompt_tokens=event.prompt_tokens,
            max_tokens=event.max_tokens,
            first_seen=time,
            user=event.user,
            priority=event.priority,
            counters=self._counters[event.replica],
        )
        return request


def _add_chunk(chunks: list[TimeSpan], chunk: TimeSpan) -> None:
    if len(chunks) < CHUNKS_KEPT:
        chunks.append(chunk)
    else:
        chunks[-1] = TimeSpan(chunks[-1].start, chunk.end, chunks[-1].tokens + chunk.tokens)
