"""The requests that wait for a seat."""

from collections import OrderedDict
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count

from engine_bridge.step.request import Request


class WaitingQueue:
    """Requests in order of service, which need not be that of arrival. No call scans them."""

    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()
        self._by_arrival: list[tuple[float, int, Request]] = []  # a heap, with stale entries
        self._ties = count()
        self.prompt_tokens = 0
        self.tokens_left = 0

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    @property
    def oldest_arrival(self) -> float | None:
        return self._by_arrival[0][0] if self._by_arrival else None

    def add(self, request: Request, *, front: bool = False) -> None:
        self._requests[request] = None
        self._requests.move_to_end(request, last=not front)
        heappush(self._by_arrival, (request.arrived_at, next(self._ties), request))
        self.prompt_tokens += len(request.tokens)
        self.tokens_left += request.tokens_left

    def remove(self, request: Request) -> None:
        del self._requests[request]
        self.prompt_tokens -= len(request.tokens)
        self.tokens_left -= request.tokens_left
        heap = self._by_arrival
        while heap and heap[0][2] not in self._requests:
            heappop(heap)
        if len(heap) > 2 * len(self._requests):  # a starved request on top keeps stale entries in
            heap[:] = [(each.arrived_at, next(self._ties), each) for each in self._requests]
            heapify(heap)
