"""Blames the time that requests wait in the queue on those that held what they waited for.

Waiters beyond the free batch slots wait for a slot, and the running requests share that time
evenly. The others wait for prompt tokens, while prompts use up the steps' budgets, or else for
memory. Those are shared by the prompts' uncached tokens, and by the tokens held in the KV pool.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from engine_bridge.protocol.events import RequestEvent, StepEvent

QueueCause = Literal["slots", "prompts", "memory"]
_CAUSES: tuple[QueueCause, ...] = ("slots", "prompts", "memory")
_SLOTS, _PROMPTS, _MEMORY = range(3)

OnCaused = Callable[[RequestEvent, QueueCause, float], None]  # with an event of the holder, in ms
OnSuffered = Callable[[RequestEvent, float], None]


class _Replica:
    """Blame accrues for a unit of each thing held, and a holder reads that when it lets go. So an
    event costs the same however many requests wait or run."""

    def __init__(self) -> None:
        self.clock = -math.inf
        self.waiting: dict[str, tuple[RequestEvent, float]] = {}  # with when it was last booked
        # Each holder's admission, what it holds of each cause, and `per_unit` when last booked.
        self.holders: dict[str, tuple[RequestEvent, list[int], list[float]]] = {}
        self.held = [0, 0, 0]
        self.per_unit = [0.0, 0.0, 0.0]  # ms
        self.budget_spent = True  # by the latest step with prompt tokens


class QueueBlame:
    """Feed it one boot's request events and steps with prompt tokens, in order. Time is booked to
    the callbacks as requests change phase, and by `settle`.

    With `only`, just that request's wait is blamed. Nothing is booked for times before `since`.
    """

    def __init__(
        self,
        on_caused: OnCaused,
        on_suffered: OnSuffered = lambda event, ms: None,
        *,
        only: str | None = None,
        since: float = -math.inf,
    ) -> None:
        self._on_caused, self._on_suffered = on_caused, on_suffered
        self._only, self._since = only, since
        self._slots: float = math.inf
        self._reserves_output = False
        self._replicas: defaultdict[int, _Replica] = defaultdict(_Replica)

    def use_policy(self, policy: Mapping[str, Any] | None) -> None:
        if policy:
            self._slots = policy.get("max_num_seqs") or math.inf
            self._reserves_output = policy.get("admission") == "reserve"

    def feed(
        self,
        events: Iterable[StepEvent | RequestEvent],
        policy_at: Callable[[int], Mapping[str, Any] | None],
    ) -> None:
        """Take in stored events. `policy_at` gives the policy in force at a seq."""
        version = None
        for place, event in enumerate(events):
            if not place:
                self.use_policy(policy_at(event.seq))
            if isinstance(event, RequestEvent):
                self.on_event(event)
                continue
            if event.policy_version != version:
                version = event.policy_version
                self.use_policy(policy_at(event.seq))
            self.on_step(event)

    def on_step(self, step: StepEvent) -> None:
        if not step.prefill_tokens:
            return
        replica = self._replicas[step.replica]
        replica.budget_spent = step.prefill_tokens >= step.prefill_budget
        if replica.waiting and not step.waiting:  # these left among events that were lost
            for name in [n for n, (event, _) in replica.waiting.items() if event.step < step.step]:
                del replica.waiting[name]

    def on_event(self, event: RequestEvent, *, earlier: bool = False) -> None:
        """An `earlier` event only says how things stood at `since`."""
        replica, name, phase = self._replicas[event.replica], event.request_id, event.phase
        time = self._since if earlier else event.time
        self._advance(replica, time)
        if waiter := replica.waiting.pop(name, None):
            self._on_suffered(waiter[0], max(0.0, time - waiter[1]) * 1000)
        if holder := replica.holders.get(name):
            admission, amounts, booked = holder
            self._book(replica, admission, amounts, booked)
            for cause in (_PROMPTS,) if phase == "first_token" else (_SLOTS, _PROMPTS, _MEMORY):
                replica.held[cause] -= amounts[cause]
                amounts[cause] = 0
            if phase != "first_token":
                del replica.holders[name]
        if phase == "admission":
            self._hold(replica, event)
        elif phase in ("arrival", "retraction"):
            replica.waiting[name] = event, time
            # A request arrives at the API server, and its event follows the step then under way.
            if time < replica.clock and self._only in (None, name):
                has_slot = len(replica.waiting) <= self._slots - replica.held[_SLOTS]
                self._accrue(replica, (replica.clock - time) * 1000, float(has_slot))

    def settle(self, time: float) -> None:
        """Book all the time up to then."""
        for replica in self._replicas.values():
            self._advance(replica, time)
            for admission, amounts, booked in replica.holders.values():
                self._book(replica, admission, amounts, booked)
            for name, (event, since) in replica.waiting.items():
                if time > since:
                    self._on_suffered(event, (time - since) * 1000)
                    replica.waiting[name] = event, time

    def _hold(self, replica: _Replica, event: RequestEvent) -> None:
        # No event ends the second prefill of a preempted request, so that one is not counted.
        prompt = 0 if event.output_tokens else max(1, event.prompt_tokens - event.cached_tokens)
        output = event.max_tokens if self._reserves_output else event.output_tokens
        amounts = [1, prompt, event.prompt_tokens + output]
        replica.holders[event.request_id] = event, amounts, replica.per_unit.copy()
        for cause, amount in enumerate(amounts):
            replica.held[cause] += amount

    def _advance(self, replica: _Replica, time: float) -> None:
        if time <= replica.clock:
            return
        if (waiters := len(replica.waiting)) and (not self._only or self._only in replica.waiting):
            ms = (time - replica.clock) * 1000 * (1 if self._only else waiters)
            free = self._slots - replica.held[_SLOTS]
            self._accrue(replica, ms, 0 if free <= 0 else 1 if free >= waiters else free / waiters)
        replica.clock = time

    @staticmethod
    def _accrue(replica: _Replica, ms: float, share_with_slot: float) -> None:
        held = replica.held
        if held[_SLOTS]:  # otherwise nobody is to blame
            replica.per_unit[_SLOTS] += ms * (1 - share_with_slot) / held[_SLOTS]
            cause = _PROMPTS if held[_PROMPTS] and replica.budget_spent else _MEMORY
            replica.per_unit[cause] += ms * share_with_slot / (held[cause] or 1)

    def _book(
        self, replica: _Replica, event: RequestEvent, amounts: list[int], booked: list[float]
    ) -> None:
        if booked != (per_unit := replica.per_unit):
            for cause in (_SLOTS, _PROMPTS, _MEMORY):
                if amounts[cause] and (ms := per_unit[cause] - booked[cause]) > 0:
                    self._on_caused(event, _CAUSES[cause], amounts[cause] * ms)
            booked[:] = per_unit


class QueuedMs:
    """The queue time that each request caused and suffered, as a QueueBlame's callbacks."""

    def __init__(self) -> None:
        self.caused: defaultdict[str, float] = defaultdict(float)
        self.suffered: defaultdict[str, float] = defaultdict(float)

    def on_caused(self, holder: RequestEvent, cause: QueueCause, ms: float) -> None:
        self.caused[holder.request_id] += ms

    def on_suffered(self, waiter: RequestEvent, ms: float) -> None:
        self.suffered[waiter.request_id] += ms
