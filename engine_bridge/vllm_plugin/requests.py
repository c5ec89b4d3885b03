"""vLLM's requests from arrival to end, as the scheduler shows them."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter, sub
from typing import Any

from engine_bridge.protocol.events import Outcome, RequestEvent, RequestPhase
from engine_bridge.scheduling.order import RankedQueue
from engine_bridge.step.hashes import token_hash

computed = attrgetter("num_computed_tokens")

_OUTCOMES: dict[str, Outcome] = {
    "FINISHED_STOPPED": "stop",
    "FINISHED_REPETITION": "stop",
    "FINISHED_LENGTH_CAPPED": "length",
    "FINISHED_ABORTED": "cancelled",
    "FINISHED_IGNORED": "rejected",
}


@dataclass(slots=True, eq=False)
class Tracked:
    """What vLLM does not keep about one of its requests."""

    request: Any
    arrived_at: float  # at the scheduler; the API server gives the event its own, earlier time
    priority: int
    ticket: int = 0
    number: int = 0
    retractions: int = 0
    prefill_end: int = 0  # the prompt, with any output from before a preemption; 0 while waiting
    uncached: int = 0  # how much of that the prefix cache lacked
    reported: int = 0  # prompt tokens that step events have counted as cached or computed
    cached_tokens: int = 0
    has_first_token: bool = False
    last_token_at: float | None = None  # kept only under pipeline parallelism

    @property
    def tokens_left(self) -> int:
        return int(self.request.max_tokens - self.request.num_output_tokens)

    @property
    def prompt_left(self) -> int:
        return int(self.prefill_end - self.request.num_computed_tokens)

    def report_up_to(self, position: int) -> int:
        """How many prompt tokens before `position` no step event has counted yet."""
        fresh: int = max(0, min(position, self.request.num_prompt_tokens) - self.reported)
        self.reported += fresh
        return fresh


class TrackedRequests:
    """Each open request is in `waiting`, `prefilling` or `decoding`, by vLLM's id for it."""

    def __init__(self, scheduler: Any) -> None:
        self._cached_tokens = getattr(scheduler.kv_cache_manager, "get_num_cached_tokens", None)
        self.replica = 0
        self.queue = RankedQueue[Tracked]()  # those in `waiting`
        self.open: dict[str, Tracked] = {}  # in order of arrival
        self.waiting: dict[str, tuple[int, int]] = {}  # its prompt tokens, and its tokens left
        self.prefilling: dict[str, Tracked] = {}
        self.decoding: dict[str, Any] = {}  # vLLM's own, which every step reads
        self.last_positions: dict[str, int] = {}  # of the same requests, by their max_tokens
        self.waiting_prompt_tokens = self.waiting_tokens_left = 0

    def left_to_compute(self, tracked: Tracked) -> int:
        """Of its prompt. A waiter's is by the prefix hit that it would get now."""
        if tracked.prefill_end:
            return tracked.prompt_left
        cached = self._cached_tokens(tracked.request) if self._cached_tokens else 0
        return max(1, int(tracked.request.num_tokens - cached))

    def decodes_left(self) -> list[int]:
        """The tokens that each decode has still to be scheduled for."""
        return list(map(sub, self.last_positions.values(), map(computed, self.decoding.values())))

    def arrive(self, request: Any, now: float, step: int, look_up: bool) -> RequestEvent:
        """With `look_up`, the request is ranked by what the prefix cache lacks of it."""
        tracked = self.open[request.request_id] = Tracked(request, now, request.priority)
        tracked.uncached = self.left_to_compute(tracked) if look_up else request.num_tokens
        self._queue(tracked)
        return self.event("arrival", tracked, tracked.arrived_at, step)

    def admit(self, tracked: Tracked, cached: int) -> int:
        """Returns the cached prompt tokens that no step has counted yet."""
        self._leave(name := tracked.request.request_id)
        self.prefilling[name] = tracked
        tracked.prefill_end = tracked.request.num_tokens
        tracked.uncached = tracked.prefill_end - cached
        tracked.cached_tokens += (saved := tracked.report_up_to(cached))
        return saved

    def start_decoding(self, tracked: Tracked) -> None:
        del self.prefilling[name := tracked.request.request_id]
        self.decoding[name] = request = tracked.request
        self.last_positions[name] = request.num_prompt_tokens + request.max_tokens - 1

    def preempt(self, tracked: Tracked) -> None:
        self._leave(tracked.request.request_id)
        tracked.prefill_end, tracked.last_token_at = 0, None
        tracked.retractions += 1
        self._queue(tracked)

    def end(self, finished: Iterable[str], now: float, step: int) -> list[RequestEvent]:
        """`finished` may name requests that were ended here before."""
        events = []
        for name in finished:
            if (tracked := self.open.get(name)) and (request := tracked.request).is_finished():
                self._leave(name)
                del self.open[name]
                events.append(event := self.event("end", tracked, now, step))
                event.outcome = _OUTCOMES.get(request.status.name, "failed")
                event.output_hash = token_hash(list(request.output_token_ids))
                if request.prompt_token_ids:
                    event.prompt_hash = token_hash(request.prompt_token_ids)
        return events

    def event(self, phase: RequestPhase, tracked: Tracked, now: float, step: int) -> RequestEvent:
        request = tracked.request
        return RequestEvent(
            time=now,
            phase=phase,
            request_id=request.request_id,
            replica=self.replica,
            step=step,
            prompt_tokens=request.num_prompt_tokens,
            output_tokens=request.num_output_tokens,
            cached_tokens=tracked.cached_tokens,
            max_tokens=request.max_tokens,
            priority=tracked.priority,
        )

    def _queue(self, tracked: Tracked) -> None:
        sizes = tracked.request.num_tokens, tracked.tokens_left
        self.waiting[tracked.request.request_id] = sizes
        self.queue.add(tracked, front=tracked.retractions > 0)
        self.waiting_prompt_tokens += sizes[0]
        self.waiting_tokens_left += sizes[1]

    def _leave(self, name: str) -> None:
        if sizes := self.waiting.pop(name, None):
            self.queue.remove(self.open[name])
            self.waiting_prompt_tokens -= sizes[0]
            self.waiting_tokens_left -= sizes[1]
        self.prefilling.pop(name, None)
        self.decoding.pop(name, None)
        self.last_positions.pop(name, None)
