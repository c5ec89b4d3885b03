"""vLLM's requests from arrival to end, as the scheduler shows them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, gt, sub

from engine_bridge.protocol.events import Outcome, RequestEvent, RequestPhase
from engine_bridge.scheduling.order import RankedQueue
from engine_bridge.step.hashes import token_hash
from engine_bridge.telemetry.prefix_hashes import PrefixHasher
from engine_bridge.vllm_plugin import TENANT_FIELD
from engine_bridge.vllm_plugin.interface import Request, RequestOutput, Scheduler

computed = attrgetter("num_computed_tokens")

_OUTCOMES: dict[str, Outcome] = {
    "FINISHED_STOPPED": "stop",
    "FINISHED_REPETITION": "stop",
    "FINISHED_LENGTH_CAPPED": "length",
    "FINISHED_ABORTED": "cancelled",
    "FINISHED_IGNORED": "rejected",
}


@dataclass(slots=True, eq=False)
class TrackedRequest:
    """What vLLM does not keep about one of its requests, or one turn of a session."""

    request: Request
    name: str  # in events
    prompt_tokens: int
    max_tokens: int
    arrived_at: float  # at the scheduler; the API server gives the event its own, earlier time
    priority: int
    user: str | None = None
    ticket: int = 0
    number: int = 0
    preemptions: int = 0
    prefill_end: int = 0  # the prompt, with any output from before a preemption; 0 while waiting
    uncached: int = 0  # how much of that the prefix cache lacked
    reported: int = 0  # prompt tokens that step events have counted as cached or computed
    cached_tokens: int = 0
    has_first_token: bool = False
    turn: int = 1
    turn_output: list[int] | None = None  # of a session, whose request forgets it at the next turn
    last_token_at: float | None = None  # kept only under pipeline parallelism
    hasher: PrefixHasher | None = None  # from its first admission on

    @property
    def output(self) -> Sequence[int]:
        return self.request.output_token_ids if self.turn_output is None else self.turn_output

    @property
    def generated(self) -> int:
        return len(self.output)

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.output)

    @property
    def prompt_left(self) -> int:
        return self.prefill_end - self.request.num_computed_tokens

    def report_up_to(self, position: int) -> int:
        """How many prompt tokens before `position` no step event has counted yet."""
        fresh = max(0, min(position, self.prompt_tokens) - self.reported)
        self.reported += fresh
        return fresh


class TrackedRequests:
    """Each open request is in `waiting`, `prefilling` or `decoding`, by vLLM's id for it.

    Each turn of a streaming-input session is a request. Between turns a session is not open, though
    it keeps its batch slot and vLLM counts it as waiting.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cached_tokens = getattr(scheduler.kv_cache_manager, "get_num_cached_tokens", None)
        self.replica = 0
        self.queue = RankedQueue[TrackedRequest]()  # those in `waiting`
        self.open: dict[str, TrackedRequest] = {}  # in order of arrival
        self.waiting: dict[str, tuple[int, int]] = {}  # its prompt tokens, and its tokens left
        self.prefilling: dict[str, TrackedRequest] = {}
        self.decoding: dict[str, Request] = {}  # vLLM's own, which every step reads
        self.last_positions: dict[str, int] = {}  # of the same requests, by their max_tokens
        self.waiting_prompt_tokens = self.waiting_tokens_left = 0
        self.session_turns: dict[str, int] = {}  # how many each session has begun
        self._idle_sessions: set[str] = set()
        self._session_users: dict[str, str | None] = {}

    def counts(self) -> tuple[int, int]:
        """The running and the waiting requests."""
        running, waiting = self._scheduler.get_request_counts()
        return running, waiting - len(self._idle_sessions)

    def running(self) -> list[TrackedRequest]:
        return [self.open[name] for name in (*self.prefilling, *self.decoding)]

    def slots_taken(self) -> int:
        return len(self.open) - len(self.waiting) + len(self._idle_sessions)

    def any_decode(self) -> bool:
        """Whether a request has tokens to decode. A pooling request never has."""
        return any(map(gt, self.last_positions.values(), map(computed, self.decoding.values())))

    def left_to_compute(self, tracked: TrackedRequest) -> int:
        """The prompt tokens still to compute. For a waiter, after the prefix hit it would get
        now."""
        if tracked.prefill_end:
            return tracked.prompt_left
        cached = tracked.request.num_computed_tokens  # of remote KV, or a session's earlier turns
        if not cached and self._cached_tokens:
            cached = self._cached_tokens(tracked.request)
        return max(1, tracked.request.num_tokens - cached)

    def decodes_left(self) -> list[int]:
        """The tokens that each decode has still to be scheduled for."""
        return list(map(sub, self.last_positions.values(), map(computed, self.decoding.values())))

    def arrive(self, vllm_id: str, now: float, step: int, look_up: bool) -> RequestEvent | None:
        """The arrival of a new request or turn, if vLLM has one under that id. With `look_up`, it
        is ranked by what the prefix cache lacks of it."""
        request = self._scheduler.requests.get(vllm_id)
        if request is None or request.is_finished() or vllm_id in self.open:
            return None
        if request.status.name == "WAITING_FOR_STREAMING_REQ":
            self._idle_sessions.add(vllm_id)
            return None
        tracked = self.open[vllm_id] = TrackedRequest(
            request, vllm_id, request.num_prompt_tokens, request.max_tokens, now, request.priority
        )
        tracked.user = _take_tenant(request) or self._session_users.get(vllm_id)
        if request.resumable:
            self._session_users[vllm_id] = tracked.user
            self._idle_sessions.discard(vllm_id)
            turn = self.session_turns[vllm_id] = self.session_turns.get(vllm_id, 0) + 1
            tracked.turn, tracked.turn_output = turn, []
            if turn > 1:
                tracked.name = f"{vllm_id}-turn-{turn}"
        tracked.uncached = self.left_to_compute(tracked) if look_up else request.num_tokens
        self._queue(tracked)
        return self.event("arrival", tracked, tracked.arrived_at, step)

    def admit(self, tracked: TrackedRequest, cached: int) -> int:
        """Move a request to `prefilling`. Returns the cached tokens that no step has counted
        yet."""
        self._leave(name := tracked.request.request_id)
        self.prefilling[name] = tracked
        if self.queue.shares:
            self.queue.shares.started(tracked)
        tracked.prefill_end = tracked.request.num_tokens
        tracked.uncached = tracked.prefill_end - cached
        tracked.cached_tokens += (saved := tracked.report_up_to(cached))
        return saved

    def admission(self, tracked: TrackedRequest, now: float, step: int) -> RequestEvent:
        event, request = self.event("admission", tracked, now, step), tracked.request
        if tracked.hasher is None:
            tracked.hasher = PrefixHasher()
            tokens, extras = request._all_token_ids, _beside_tokens(request)
            event.prefix = tracked.hasher.prompt(tokens, tracked.prompt_tokens, extras)
        return event

    def start_decoding(self, tracked: TrackedRequest) -> None:
        del self.prefilling[name := tracked.request.request_id]
        self.decoding[name] = request = tracked.request
        self.last_positions[name] = request.num_prompt_tokens + request.max_tokens - 1

    def preempt(self, tracked: TrackedRequest) -> None:
        self._stop(tracked)
        tracked.prefill_end, tracked.last_token_at = 0, None
        tracked.preemptions += 1
        self._queue(tracked)

    def end(self, finished: Iterable[str], now: float, step: int) -> list[RequestEvent]:
        """The end events of `finished`, which may name requests that were ended here before."""
        events = []
        for name in finished:
            if (tracked := self.open.get(name)) and tracked.request.is_finished():
                outcome = _OUTCOMES.get(tracked.request.status.name, "failed")
                events.append(self.close(tracked, outcome, now, step))
            if name in self.session_turns and name not in self.open:
                del self.session_turns[name], self._session_users[name]
                self._idle_sessions.discard(name)
        return events

    def add_to_turns(
        self, outputs: Iterable[RequestOutput]
    ) -> list[tuple[TrackedRequest, Outcome]]:
        """Note a step's tokens for sessions. Returns the turns that ended while theirs go on."""
        ended: list[tuple[TrackedRequest, Outcome]] = []
        for each in outputs if self.session_turns else ():
            if (tracked := self.open.get(each.request_id)) and tracked.turn_output is not None:
                tracked.turn_output += each.new_token_ids
                if each.finish_reason is not None and not tracked.request.is_finished():
                    at_limit = each.finish_reason.name == "LENGTH"
                    ended.append((tracked, "length" if at_limit else "stop"))
        return ended

    def close(
        self, tracked: TrackedRequest, outcome: Outcome, now: float, step: int
    ) -> RequestEvent:
        request = tracked.request
        self._stop(tracked)
        del self.open[request.request_id]
        event = self.event("end", tracked, now, step)
        event.outcome, event.output_hash = outcome, token_hash(list(tracked.output))
        if request.prompt_token_ids:
            event.prompt_hash = token_hash(request.prompt_token_ids[: tracked.prompt_tokens])
        if tracked.hasher:
            sizes = event.prompt_tokens, event.output_tokens
            event.prefix = tracked.hasher.reply(request._all_token_ids, *sizes)
        return event

    def event(
        self, phase: RequestPhase, tracked: TrackedRequest, now: float, step: int
    ) -> RequestEvent:
        return RequestEvent(
            time=now,
            phase=phase,
            request_id=tracked.name,
            replica=self.replica,
            step=step,
            prompt_tokens=tracked.prompt_tokens,
            output_tokens=len(tracked.output),
            cached_tokens=tracked.cached_tokens,
            max_tokens=tracked.max_tokens,
            priority=tracked.priority,
        )

    def _queue(self, tracked: TrackedRequest) -> None:
        sizes = tracked.request.num_tokens, tracked.tokens_left
        self.waiting[tracked.request.request_id] = sizes
        self.queue.add(tracked, front=tracked.preemptions > 0)
        self.waiting_prompt_tokens += sizes[0]
        self.waiting_tokens_left += sizes[1]

    def _stop(self, tracked: TrackedRequest) -> None:
        self._leave(tracked.request.request_id)
        if self.queue.shares:
            self.queue.shares.stopped(tracked)

    def _leave(self, name: str) -> None:
        if sizes := self.waiting.pop(name, None):
            self.queue.remove(self.open[name])
            self.waiting_prompt_tokens -= sizes[0]
            self.waiting_tokens_left -= sizes[1]
        self.prefilling.pop(name, None)
        self.decoding.pop(name, None)
        self.last_positions.pop(name, None)


def _beside_tokens(request: Request) -> Iterator[tuple[int, str]]:
    """What else vLLM's prefix cache tells requests apart by, and from which position."""
    if request.cache_salt:
        yield 0, f"salt {request.cache_salt}"
    if request.lora_request:
        yield 0, f"lora {request.lora_request.lora_name}"
    if request.prompt_embeds is not None:  # too large to hash here, so taken to be new
        yield 0, f"embeddings {request.request_id}"
    for item in request.mm_features:
        yield item.mm_position.offset, f"media {item.identifier}"


def _take_tenant(request: Request) -> str | None:
    """Removes it from the trace headers, which vLLM would send back with every token."""
    if not request.trace_headers:
        return None
    others = dict(request.trace_headers)
    tenant = others.pop(TENANT_FIELD, None)
    request.trace_headers = others or None
    return tenant
