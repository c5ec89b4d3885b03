"""Fair shares between tenants, after the virtual token counter of Sheng et al. (OSDI 2024)."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

OUTPUT_COST = 2  # an output token counts as this many prompt tokens
MOST_IDLE_TENANTS = 10_000
# Counters are whole numbers, so that it makes no difference how often service is added up.
_UNIT = 2**40
_FEWEST_IN_TURN = 32


class Shared(Protocol):
    """What fair shares read of a request."""

    user: str | None
    uncached: int

    @property
    def generated(self) -> int:
        """Its output tokens so far."""


S = TypeVar("S", bound=Shared)
# A waiter's rank, then the waiter: 0 if it stands at the front, priority, score and arrival.
Entry = tuple[int, int, float, int, S]


class _Tenant:
    __slots__ = ("counter", "name", "per_token", "running", "served", "waiters")

    def __init__(self, name: str | None, per_token: int) -> None:
        self.name, self.per_token = name, per_token
        self.counter = 0  # of service, divided by its weight
        self.served = False  # since it was lifted. If not, it goes before the tenant it equals
        self.running = 0
        self.waiters: list[Entry[Any]] = []  # best first

    def turn(self, place: int, counter: int) -> tuple[Any, ...]:
        """The sort key of one of its waiters, were its counter that. Any client may send a
        priority, so one below 0 passes only its own tenant's waiters."""
        behind, priority, score, number, _ = self.waiters[place]
        if not behind:
            return behind, 0, 0, False, priority, score, number
        return behind, max(priority, 0), counter, self.served, priority, score, number


class _TenantHeap:
    """Tenants by a key. A key that has risen is noticed when it reaches the top, so service costs
    the heap nothing. One that has fallen needs a `put`."""

    def __init__(self, key: Callable[[_Tenant], Any]) -> None:
        self._key = key
        self._heap: list[tuple[Any, int, _Tenant]] = []
        self._stamps: dict[_Tenant, int] = {}  # of each tenant's one valid item
        self._sequence = count()

    def __len__(self) -> int:
        return len(self._stamps)

    def put(self, tenant: _Tenant) -> None:
        stamp = self._stamps[tenant] = next(self._sequence)
        heappush(self._heap, (self._key(tenant), stamp, tenant))
        if len(self._heap) > 2 * len(self._stamps) + 16:
            self._heap = [item for item in self._heap if self._stamps.get(item[2]) == item[1]]
            heapify(self._heap)

    def discard(self, tenant: _Tenant) -> None:
        del self._stamps[tenant]

    def lowest(self) -> tuple[Any, int, _Tenant] | None:
        heap = self._heap
        while heap:
            key, stamp, tenant = heap[0]
            if self._stamps.get(tenant) != stamp:
                heappop(heap)
            elif (now := self._key(tenant)) != key:
                heapreplace(heap, (now, stamp, tenant))
            else:
                return heap[0]
        return None

    def take(self) -> tuple[Any, int, _Tenant]:
        """Remove what `lowest` has just returned, until it is put back."""
        return heappop(self._heap)

    def put_back(self, taken: Iterable[tuple[Any, int, _Tenant]]) -> None:
        for item in taken:
            heappush(self._heap, item)


class FairShares(Generic[S]):
    """Each tenant's counter of service, and its waiters.

    Prompt tokens are charged as they are planned. Output is read from the running requests only
    when a counter is needed, so a step in which no prompt can run costs nothing.
    """

    def __init__(self, running: Iterable[S]) -> None:
        self._weights: Mapping[str, float] = {}
        self._tenants: dict[str | None, _Tenant] = {}
        self._idle: OrderedDict[str | None, _Tenant] = OrderedDict()  # the oldest first
        self._by_turn = _TenantHeap(lambda tenant: tenant.turn(0, tenant.counter))
        self._by_counter = _TenantHeap(lambda tenant: tenant.counter)
        self._last_to_leave: _Tenant | None = None
        self._lifted_to = 0  # by the latest lift; no later one is lower
        self._running: dict[S, _Tenant] = {}
        self._charged: dict[S, int] = {}  # the output of each that its tenant's counter holds
        for request in running:
            self.started(request)

    def weigh(self, weights: Mapping[str, float]) -> None:
        """Use these weights for service from now on."""
        if weights != self._weights:
            self.charge_output()
            self._weights = weights
            for tenant in self._tenants.values():
                tenant.per_token = self._per_token(tenant.name)

    def standing(self, request: S) -> tuple[int, bool]:
        """The sort key of the request's tenant."""
        tenant = self._tenants[request.user]
        return tenant.counter, tenant.served

    def queued(self, entry: Entry[S]) -> None:
        tenant = self._tenant(entry[-1].user)
        if not tenant.waiters:
            self._lift(tenant)
            self._by_counter.put(tenant)
        insort(tenant.waiters, entry)
        if tenant.waiters[0] is entry:
            self._by_turn.put(tenant)

    def dequeued(self, entry: Entry[S]) -> None:
        tenant = self._tenants[entry[-1].user]
        del tenant.waiters[bisect_left(tenant.waiters, entry[:-1])]
        if not tenant.waiters:
            self._by_turn.discard(tenant)
            self._by_counter.discard(tenant)
            self._last_to_leave = tenant

    def reranked(self, entries: Iterable[Entry[S]]) -> None:
        """Take all the waiters afresh. `entries` are best first."""
        waiters: dict[_Tenant, list[Entry[S]]] = {}
        for entry in entries:
            waiters.setdefault(self._tenant(entry[-1].user), []).append(entry)
        for tenant, own in waiters.items():
            tenant.waiters = own
            self._by_counter.put(tenant)
            self._by_turn.put(tenant)

    def started(self, request: S) -> None:
        tenant = self._running[request] = self._tenant(request.user)
        tenant.running, tenant.served = tenant.running + 1, True
        self._charged[request] = request.generated

    def stopped(self, request: S) -> None:
        """A request has ended, running or not, or is preempted."""
        if running := self._running.pop(request, None):
            output = request.generated - self._charged.pop(request)
            running.counter += max(0, output) * OUTPUT_COST * running.per_token
            running.running -= 1
        tenant = self._tenants.get(request.user)
        if tenant and not (tenant.running or tenant.waiters):
            self._idle[tenant.name] = tenant
            self._forget()

    def charge_prompt(self, request: S, tokens: int) -> None:
        tenant = self._running[request]
        tenant.counter += tokens * tenant.per_token

    def charge_output(self) -> None:
        charged = self._charged
        for request, tenant in self._running.items():
            if (output := request.generated - charged[request]) > 0:
                tenant.counter += output * OUTPUT_COST * tenant.per_token
                charged[request] += output

    def turns(self, most: int, enough_tokens: int) -> list[S]:
        """Up to `most` waiters in the order of their turns, as if each were served before the
        next is chosen. It stops early once they are more than one step could start."""
        chosen: list[S] = []
        taken, tokens = [], 0
        again: list[tuple[Any, _Tenant, int, int]] = []  # the next waiters of the tenants taken
        while len(chosen) < most and (tokens < enough_tokens or len(chosen) < _FEWEST_IN_TURN):
            lowest = self._by_turn.lowest()
            if lowest and not (again and again[0][0] < lowest[0]):
                taken.append(self._by_turn.take())
                tenant, place, counter = lowest[2], 0, lowest[2].counter
            elif again:
                _, tenant, place, counter = heappop(again)
            else:
                break
            chosen.append(request := tenant.waiters[place][-1])
            tokens += request.uncached
            if place + 1 < len(tenant.waiters):
                counter += request.uncached * tenant.per_token
                heappush(again, (tenant.turn(place + 1, counter), tenant, place + 1, counter))
        self._by_turn.put_back(taken)
        return chosen

    @property
    def tenants_remembered(self) -> int:
        return len(self._tenants)

    @property
    def tenants_waiting(self) -> int:
        return len(self._by_turn)

    def _per_token(self, name: str | None) -> int:
        return round(_UNIT / self._weights.get(name or "", 1))

    def _tenant(self, name: str | None) -> _Tenant:
        if not (tenant := self._tenants.get(name)):
            tenant = self._tenants[name] = _Tenant(name, self._per_token(name))
        self._idle.pop(name, None)
        return tenant

    def _lift(self, tenant: _Tenant) -> None:
        """Raise a returning tenant's counter to the others', so that idleness earns no credit."""
        self.charge_output()
        lowest = self._by_counter.lowest()
        if level := lowest[2] if lowest else self._last_to_leave:
            self._lifted_to = level.counter
            if tenant.counter < level.counter:
                tenant.counter, tenant.served = level.counter, False

    def _forget(self) -> None:
        while oldest := next(iter(self._idle.values()), None):
            if oldest.counter > self._lifted_to and len(self._idle) <= MOST_IDLE_TENANTS:
                return
            del self._idle[oldest.name], self._tenants[oldest.name]
