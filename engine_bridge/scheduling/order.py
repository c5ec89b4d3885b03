"""The waiting queue and the order of prompts, for our scheduler and vLLM's."""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterable, Iterator
from heapq import heapify, heappop, heappush, merge
from itertools import count
from operator import attrgetter, itemgetter
from typing import Generic, Protocol, TypeVar

from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.shares import Entry, FairShares, Shared
from engine_bridge.step.request import Request


class Ranked(Shared, Protocol):
    """What the order reads of a request. It sets `ticket` and `number` itself."""

    priority: int
    arrived_at: float
    preemptions: int
    uncached: int  # of a waiter's prompt, as far as was known at its arrival
    ticket: int
    number: int

    @property
    def prompt_left(self) -> int:
        """The tokens that a started prompt has still to compute."""


R = TypeVar("R", bound=Ranked)

_FRONT, _SORTED = 0, 1
_request, _number = itemgetter(-1), attrgetter("number")


class RankedQueue(Generic[R]):
    """The waiting requests, best first. Only a change of `short_first` scans them.

    A rank is `(priority, ticket + short_first * uncached tokens left)`, where the ticket is the
    count of prompt tokens that had been scheduled when the request arrived. Under `fair_share`,
    `first` and `order` put its tenant's counter between the two.
    """

    def __init__(self) -> None:
        self.shares: FairShares[R] | None = None  # the scheduler tells it what runs
        self._chunk = 0
        self._short_first: float = 0
        self._scheduled_tokens = 0
        self._entries: dict[R, Entry[R]] = {}
        self._sorted: list[Entry[R]] = []
        self._by_arrival: list[tuple[float, int, R]] = []  # a heap, with stale entries
        self._sequence = count()
        self._passed: R | None = None

    def __len__(self) -> int:
        return len(self._sorted)

    def __iter__(self) -> Iterator[R]:
        return map(_request, self._sorted)

    def add(self, request: R, *, front: bool = False) -> None:
        sequence = next(self._sequence)
        if not (front and request.preemptions):
            request.ticket, request.number = self._scheduled_tokens, sequence
        entry = (_FRONT, 0, 0, -sequence, request) if front else self._entry(request)
        insort(self._sorted, entry)
        self._entries[request] = entry
        heappush(self._by_arrival, (request.arrived_at, sequence, request))
        if self.shares:
            self.shares.queued(entry)

    def remove(self, request: R) -> None:
        entry = self._entries.pop(request)
        del self._sorted[bisect_left(self._sorted, entry[:-1])]
        if self.shares:
            self.shares.dequeued(entry)
        heap = self._by_arrival
        while heap and heap[0][2] not in self._entries:
            heappop(heap)
        if len(heap) > 2 * len(self._entries):  # a starved request on top keeps stale entries in
            heap[:] = [(each.arrived_at, next(self._sequence), each) for each in self._entries]
            heapify(heap)

    def rank_by(self, short_first: float) -> None:
        if short_first != self._short_first:
            self._short_first = short_first
            for request, entry in self._entries.items():
                if entry[0] == _SORTED:
                    self._entries[request] = self._entry(request)
            self._sorted = sorted(self._entries.values())
            if self.shares:
                self.shares.reranked(self._sorted)

    def share_by(self, policy: Policy, running: Collection[R]) -> None:
        """Turn fair shares on or off. While they stay on in a busy engine, so do the counters."""
        self._chunk = policy.chunk
        if not policy.fair_share:
            self.shares = None
            return
        if not (self.shares and (running or self._sorted)):
            self.shares = FairShares(running)
            self.shares.reranked(self._sorted)
        self.shares.weigh(policy.tenant_weights)

    def first(self, count: int) -> list[R]:
        """That many waiters, in the order in which they would start."""
        ranked = list(map(_request, self._sorted[:count]))
        if not (self.shares and self.shares.tenants_waiting > 1):
            return ranked
        turns = self.shares.turns(count, 2 * self._chunk)
        # The rest are beyond this step's budget, and only their number matters.
        return turns if len(turns) == len(ranked) else [*dict.fromkeys(turns + ranked)][:count]

    def order(self, started: Collection[R], slots: int, can_start: Callable[[R], bool]) -> list[R]:
        """The started prompts and the waiters for which a batch slot is free, as they would run.

        If the best waiter cannot start, no other passes it, and the started prompts go first.
        """
        if shares := self.shares:
            shares.charge_output()
        waiters = self.first(slots)
        if not started:
            return waiters

        def rank(request: R) -> tuple[float, ...]:
            key = self._sort_key(request, request in started)
            if not shares:
                return key
            return max(key[0], 0), *shares.standing(request), *key

        ranked = sorted(started, key=rank) if len(started) > 1 else list(started)
        if waiters and rank(waiters[0]) < rank(ranked[-1]) and can_start(waiters[0]):
            return list(merge(ranked, waiters, key=rank))
        return ranked + waiters

    def scheduled(self, tokens: int, served: Iterable[R], started: Iterable[R]) -> R | None:
        """Count a step's prompt tokens. Returns the oldest prompt that the step left unfinished,
        if it gave tokens to a later arrival."""
        self._scheduled_tokens += tokens
        unfinished = [*started, *map(_request, self._by_arrival[:1])]
        self._passed = None
        if unfinished and (oldest := min(unfinished, key=_number)).number < max(
            map(_number, served)
        ):
            self._passed = oldest
        return self._passed

    def longest_waiting(self, started: Collection[R]) -> R | None:
        """The oldest waiter, or a started prompt that is older and was passed."""
        if self._passed is not None and self._passed in started:
            return self._passed
        return self._by_arrival[0][2] if self._by_arrival else None

    def _entry(self, waiter: R) -> Entry[R]:
        priority, score, _ = self._sort_key(waiter, started=False)
        return _SORTED, priority, score, waiter.number, waiter

    def _sort_key(self, request: R, started: bool) -> tuple[int, float, int]:
        """A request's sort key. The lowest goes first."""
        if not self._short_first:  # within a priority, prompts keep the order in which they start
            return request.priority, 0, 0
        if request.preemptions:
            return request.priority, -1, request.number
        left = request.prompt_left if started else request.uncached
        return request.priority, request.ticket + self._short_first * left, request.number


class WaitingQueue(RankedQueue[Request]):
    """The waiting queue, with running totals of its work so that /status need not scan it."""

    prompt_tokens = 0
    tokens_left = 0

    def add(self, request: Request, *, front: bool = False) -> None:
        super().add(request, front=front)
        self.prompt_tokens += len(request.tokens)
        self.tokens_left += request.tokens_left

    def remove(self, request: Request) -> None:
        super().remove(request)
        self.prompt_tokens -= len(request.tokens)
        self.tokens_left -= request.tokens_left
