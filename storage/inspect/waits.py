"""Where one request's time went: each phase of its life, and what the engine did meanwhile."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from engine_bridge.protocol.events import PolicyEvent, RequestEvent, StepEvent
from engine_bridge.protocol.reasons import Reason, meaning
from engine_bridge.telemetry.launches import as_worked
from engine_bridge.telemetry.lives import Phase, RequestLife, RequestLives, TimeSpan
from engine_bridge.telemetry.queueing import QueueBlame, QueueCause
from storage.db.records import Range
from storage.history import History

_OTHER_REASONS = {
    "step_under_way": "a step was already under way",
    "switch": "the engine was finishing its requests for a policy switch",
    "prompts_ahead": "prompts ahead of it took the step's budget",
    "passed": "a prompt that arrived later passed it, as shorter or more urgent",
}
_SEARCH_EVENTS = 200_000  # before its arrival event, for the steps that ran while it was held
_SHORTEST_MS = 0.005
_QUEUING = ("arrival", "retraction")


class TimeSpent(Struct, kw_only=True):
    """What the replica spent some of a phase on. A step's prompts share its time by tokens."""

    kind: Literal["own_prompt", "prompt", "decode", "between_steps"]
    ms: float
    name: str | None = None  # name, user and tokens are set only for a prompt
    user: str | None = None
    tokens: int = 0


class Hold(Struct):
    """Time in which steps scheduled none of the request's prompt, and the reason."""

    reason: str
    meaning: str
    ms: float


class PhaseAccount(Struct, kw_only=True):
    """One phase of a request, and what the engine did during it."""

    phase: Phase
    after_ms: float  # from its arrival, or else its first known event
    ms: float
    spent_on: list[TimeSpent]  # these add up to `ms`; the largest first
    held_by: list[Hold]


class Ahead(Struct):
    """One user's requests on the replica when a request arrived."""

    user: str | None
    running: int = 0
    waiting: int = 0


class QueuedFor(Struct):
    """A request's time in the queue that is blamed on one user, for holding one thing."""

    user: str | None
    cause: QueueCause
    ms: float


def queued_for(
    history: History, boot_id: str, request_events: Sequence[RequestEvent]
) -> list[QueuedFor]:
    """Whom a request's time in the queue is blamed on, the largest part first."""
    events, first, last = history.events, request_events[0], request_events[-1]
    times: defaultdict[tuple[str | None, QueueCause], float] = defaultdict(float)

    def add(holder: RequestEvent, cause: QueueCause, ms: float) -> None:
        times[holder.user, cause] += ms

    left = [after for before, after in pairwise(request_events) if before.phase in _QUEUING]
    end = left[-1].seq if left and last.phase not in _QUEUING else math.inf
    span = Range(boot_id, first.seq, int(min(end, events.last_held(boot_id, first.seq))))
    before = events.time_span(Range(boot_id, 1, first.seq - 1))
    blame = QueueBlame(add, only=first.request_id, since=before[1] if before else -math.inf)
    blame.use_policy(events.policy_at(boot_id, first.seq))
    for event in events.open_requests(Range(boot_id, 1, first.seq), first.seq - 1):
        blame.on_event(event, earlier=True)
    found = events.scan(span, kinds=[StepEvent, RequestEvent], thinned_ok=True)
    own = (event for event in found if isinstance(event, StepEvent | RequestEvent))
    blame.feed(own, partial(events.policy_at, boot_id))
    if whole := events.time_span(span):
        blame.settle(whole[1])
    ranked = sorted(times.items(), key=lambda each: -each[1])
    return [QueuedFor(user, cause, ms) for (user, cause), ms in ranked if ms >= _SHORTEST_MS]


def ahead_of(history: History, boot_id: str, arrival: RequestEvent) -> list[Ahead]:
    """Each user's requests on the replica at this arrival, the user with the most first."""
    lives, found = RequestLives(), dict[str | None, Ahead]()
    for event in history.events.open_requests(Range(boot_id, 1, arrival.seq), arrival.seq - 1):
        lives.on_event(event)
    for life in lives.live.values():
        if life.replica == arrival.replica:
            own = found.setdefault(life.user, Ahead(life.user))
            own.running += life.state in ("prefill", "decode")
            own.waiting += life.state in ("queued", "retracted")
    return sorted(found.values(), key=lambda each: -each.running - each.waiting)


def life_and_waits(
    history: History, boot_id: str, request_events: Sequence[RequestEvent]
) -> tuple[RequestLife, list[PhaseAccount]]:
    """A request's life and phases, from all its events.

    An unfinished request is followed to the next event gap.
    """
    lives, steps = RequestLives(), []
    switched_at, later = None, set()
    for event in _events(history, boot_id, request_events):
        if isinstance(event, RequestEvent) and event.request_id != request_events[0].request_id:
            later.add(event.request_id)
        elif isinstance(event, RequestEvent):
            life = lives.on_event(event)
        elif isinstance(event, PolicyEvent):
            switched_at = event.time if event.seq < request_events[0].seq else switched_at
        else:
            lives.on_step(event)
            steps.append(event)
    account = _WaitBreakdown(history, boot_id, request_events[0], switched_at, later)
    now = max([request_events[-1].time, *(step.time for step in steps[-1:])])
    if steps and (following := history.events.step_after(boot_id, life.replica, steps[-1].seq)):
        steps.append(following)  # whose launch may lie in this life
    work = list(_end_to_end(steps))
    return life, [account.wait(phase, period, work) for phase, period in life.periods(now)]


def _end_to_end(steps: Sequence[StepEvent]) -> Iterator[StepEvent]:
    """Each step `as_worked`, and moved back into its pause where the next one's launch began."""
    for step, following in pairwise([*map(as_worked, steps), None]):
        assert step
        if following and (early_s := step.time - following.started_at) > 0:
            step = replace(step, started_at=step.started_at - early_s, time=step.time - early_s)
        yield step


def _events(
    history: History, boot_id: str, request_events: Sequence[RequestEvent]
) -> Iterator[StepEvent | RequestEvent | PolicyEvent]:
    """The request's events, with its replica's steps and any switch or arrival during its life."""
    first, last = request_events[0], request_events[-1]
    before = Range(boot_id, max(first.seq - _SEARCH_EVENTS, 1), first.seq)
    after = min(history.events.seek_time(before, first.time), first.seq - 1)
    end = last.seq if last.phase == "end" else history.events.last_held(boot_id, last.seq)
    for event in history.events.scan(Range(boot_id, after + 1, end), thinned_ok=True):
        match event:
            case RequestEvent(request_id=first.request_id) | PolicyEvent():
                yield event
            case RequestEvent(phase="arrival") if event.seq > first.seq:
                yield event
            case StepEvent(replica=last.replica):
                yield event


class _WaitBreakdown:
    """Attributes each phase of one request to the steps that ran during it."""

    def __init__(
        self,
        history: History,
        boot_id: str,
        first: RequestEvent,
        switched_at: float | None,
        later: set[str],
    ) -> None:
        self._events = history.events
        self._boot_id = boot_id
        self._first = first
        self._switched_at = switched_at
        self._later = later  # the requests that arrived after it
        self._slots: dict[int, int | None] = {}  # by policy version

    def wait(self, phase: Phase, period: TimeSpan, steps: Sequence[StepEvent]) -> PhaseAccount:
        prompt_ms: Any = Counter()
        held_ms: Any = Counter()
        tokens: Counter[str] = Counter()
        decode_ms = 0.0
        for step in steps:
            ms = 1000 * (min(step.time, period.end) - max(step.started_at, period.start))
            if ms < _SHORTEST_MS:
                continue
            if not step.prefills:
                decode_ms += ms
            for span in step.prefills:
                prompt_ms[span.request_id] += ms * span.tokens / (step.prefill_tokens or 1)
                tokens[span.request_id] += span.tokens
            ran = any(span.request_id == self._first.request_id for span in step.prefills)
            if phase != "decode" and not ran:
                held_ms[self._reason(phase, step)] += ms
        whole_ms = 1000 * (period.end - period.start)
        work = [
            *(self._prompt(name, ms, tokens[name]) for name, ms in prompt_ms.items()),
            TimeSpent(kind="decode", ms=decode_ms),
            TimeSpent(kind="between_steps", ms=whole_ms - decode_ms - sum(prompt_ms.values())),
        ]
        return PhaseAccount(
            phase=phase,
            after_ms=1000 * (period.start - self._first.time),
            ms=whole_ms,
            spent_on=sorted((w for w in work if w.ms >= _SHORTEST_MS), key=lambda w: -w.ms),
            held_by=[
                Hold(reason, _OTHER_REASONS.get(reason) or meaning(reason), ms)
                for reason, ms in held_ms.most_common()
            ],
        )

    def _prompt(self, request_id: str, ms: float, tokens: int) -> TimeSpent:
        name, user = self._events.known_as(self._boot_id, request_id)
        own = request_id == self._first.request_id
        return TimeSpent(
            kind="own_prompt" if own else "prompt", ms=ms, name=name, user=user, tokens=tokens
        )

    def _reason(self, phase: Phase, step: StepEvent) -> str:
        if step.step < self._first.step or step.started_at < self._first.time:
            drained = self._switched_at is not None and step.started_at >= self._first.time
            return "switch" if drained else "step_under_way"
        if step.passed_id and any(span.request_id in self._later for span in step.prefills):
            return "passed"
        if step.policy_version not in self._slots:
            policy = self._events.policy_at(self._boot_id, step.seq) or {}
            self._slots[step.policy_version] = policy.get("max_num_seqs")
        slots = self._slots[step.policy_version]
        if phase != "prefill" and slots and step.decode_reqs + step.prefill_reqs >= slots:
            return Reason.NO_SEAT.value
        return "prompts_ahead" if step.prefills else step.reason
