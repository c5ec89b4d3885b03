"""Each request's life, rebuilt from events: all that are live and the last that ended."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from engine_bridge.protocol.events import RequestEvent, StepEvent

ENDED_KEPT = 2000
STALL_STEPS_KEPT = 10_000
CHUNKS_KEPT = 256

Phase = Literal["queued", "prefill", "decode", "retracted"]


class Period(NamedTuple):
    start: float
    end: float
    tokens: int = 0


class StallStep(NamedTuple):
    """A step in which prompt tokens held the decodes up."""

    start: float
    end: float
    replica: int
    tokens: int
    prompts: tuple[str, ...]
    reason: str

    @property
    def ms(self) -> float:
        return (self.end - self.start) * 1000


@dataclass(slots=True)
class _Counters:
    """Running totals of a replica. A request reads them when it starts and stops decoding, so a
    step costs the same however many requests it serves."""

    steps: int = 0
    stalled_ms: float = 0.0


@dataclass(slots=True)
class RequestLife:
    id: str
    client_id: str | None
    replica: int
    prompt_tokens: int
    max_tokens: int
    counters: _Counters
    first_seen: float
    arrived: float | None = None  # None if it began before the events that we hold
    first_token: float | None = None
    ended: float | None = None
    outcome: str | None = None  # "unknown" if its end was lost with the engine or in a gap
    error: str | None = None
    cached_tokens: int = 0
    retractions: int = 0
    chunks: list[Period] = field(default_factory=list)
    phases: list[tuple[Phase, float]] = field(default_factory=list)  # each with its start
    _tokens: int = 0
    _stalled_ms: float = 0.0
    _decoding_from: tuple[int, float] | None = None

    @property
    def name(self) -> str:
        return self.client_id or self.id

    @property
    def state(self) -> str:
        return self.outcome or (self.phases[-1][0] if self.phases else "unknown")

    @property
    def output_tokens(self) -> int:
        since = self._decoding_from
        return self._tokens + (max(self.counters.steps - since[0], 0) if since else 0)

    @property
    def stalled_ms(self) -> float:
        since = self._decoding_from
        return self._stalled_ms + (self.counters.stalled_ms - since[1] if since else 0.0)

    @property
    def ttft_ms(self) -> float | None:
        if self.arrived is None or self.first_token is None:
            return None
        return (self.first_token - self.arrived) * 1000

    def total_ms(self, now: float) -> float | None:
        return None if self.arrived is None else (self._until(now) - self.arrived) * 1000

    def tpot_ms(self, now: float) -> float | None:
        if self.first_token is None or self.output_tokens < 2:
            return None
        return (self._until(now) - self.first_token) * 1000 / (self.output_tokens - 1)

    def queued_ms(self, now: float) -> float | None:
        if self.arrived is None:
            return None
        return sum(span.end - span.start for span in self.spans("queued", now)) * 1000

    def spans(self, phase: Phase, now: float) -> list[Period]:
        ends = [start for _, start in self.phases[1:]] + [self._until(now)]
        pairs = zip(self.phases, ends, strict=False)
        return [Period(start, max(end, start)) for (name, start), end in pairs if name == phase]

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
            self._decoding_from = (self.counters.steps, self.counters.stalled_ms)

    def finish(self, outcome: str, time: float, tokens: int) -> None:
        self._leave(tokens)
        self.outcome, self.ended = outcome, time

    def _leave(self, tokens: int) -> None:
        self._tokens, self._stalled_ms, self._decoding_from = tokens, self.stalled_ms, None

    def _until(self, now: float) -> float:
        return max(now, self.first_seen) if self.ended is None else self.ended


class RequestLives:
    def __init__(self) -> None:
        self.live: dict[str, RequestLife] = {}
        self.ended: deque[RequestLife] = deque(maxlen=ENDED_KEPT)
        self._stalls: deque[StallStep] = deque(maxlen=STALL_STEPS_KEPT)
        self._counters: dict[int, _Counters] = {}

    def find(self, request_id: str) -> RequestLife | None:
        ended = (request for request in reversed(self.ended) if request.id == request_id)
        return self.live.get(request_id) or next(ended, None)

    def stalls_of(self, request: RequestLife, now: float) -> list[StallStep]:
        """The stall steps, of those still held, that ran while this request was decoding."""
        spans = request.spans("decode", now)
        return [
            stall
            for stall in self._stalls
            if stall.replica == request.replica
            and any(span.start < (stall.start + stall.end) / 2 < span.end for span in spans)
        ]

    def on_step(self, step: StepEvent, origin: float) -> list[float]:
        """Returns how long each request that this step resumed had gone without a token, in ms."""
        counters = self._counters_of(step.replica)
        counters.steps += 1
        pauses: list[float] = []
        start, end = origin + step.started_at, origin + step.time
        if step.prefills and step.decode_reqs:
            counters.stalled_ms += step.duration_ms
            prompts = tuple(span.request_id for span in step.prefills)
            stall = StallStep(start, end, step.replica, step.prefill_tokens, prompts, step.reason)
            self._stalls.append(stall)
        for span in step.prefills:
            if request := self.live.get(span.request_id):
                _add_chunk(request.chunks, Period(start, end, span.tokens))
                # No event marks the end of a retracted request's second prefill.
                known = request.prompt_tokens + request.output_tokens
                if request.output_tokens and span.start + span.tokens >= known:
                    last_token = max((s.end for s in request.spans("decode", end)), default=start)
                    pauses.append((end - last_token) * 1000)
                    request.enter("decode", end, request.output_tokens + 1)
        return pauses

    def on_event(self, event: RequestEvent, origin: float) -> RequestLife:
        time = origin + event.time
        request = self.live.get(event.request_id) or self._begin(event, time)
        request.replica, request.counters = event.replica, self._counters_of(event.replica)
        request.cached_tokens = max(request.cached_tokens, event.cached_tokens)
        match event.phase:
            case "arrival":
                request.arrived = time
                request.enter("queued", time, 0)
            case "admission":
                request.enter("prefill", time, event.output_tokens)
            case "first_token":
                request.first_token = time
                request.enter("decode", time, 1)
            case "retraction":
                request.retractions += 1
                request.enter("retracted", time, event.output_tokens)
            case "end":
                request.error = event.error
                request.finish(event.outcome or "unknown", time, event.output_tokens)
                self.ended.append(self.live.pop(request.id))
        return request

    def catch_up(
        self, events: Sequence[RequestEvent], steps: dict[int, int], origin: float
    ) -> None:
        """Take in requests whose steps so far were skipped. `steps` is each replica's count."""
        for event in events:
            self._counters_of(event.replica).steps = event.step + (event.phase == "first_token")
            self.on_event(event, origin)
        for replica, count in steps.items():
            self._counters_of(replica).steps = count

    def lose_track(self, time: float) -> None:
        """Events were missed, so any live request may have ended unseen."""
        for request in self.live.values():
            request.finish("unknown", time, request.output_tokens)
        self.ended.extend(self.live.values())
        self.live.clear()

    def _begin(self, event: RequestEvent, time: float) -> RequestLife:
        request = self.live[event.request_id] = RequestLife(
            id=event.request_id,
            client_id=event.client_id,
            replica=event.replica,
            prompt_tokens=event.prompt_tokens,
            max_tokens=event.max_tokens,
            counters=self._counters_of(event.replica),
            first_seen=time,
        )
        return request

    def _counters_of(self, replica: int) -> _Counters:
        if replica not in self._counters:
            self._counters[replica] = _Counters()
        return self._counters[replica]


def _add_chunk(chunks: list[Period], chunk: Period) -> None:
    if len(chunks) < CHUNKS_KEPT:
        chunks.append(chunk)
    else:
        chunks[-1] = Period(chunks[-1].start, chunk.end, chunks[-1].tokens + chunk.tokens)
