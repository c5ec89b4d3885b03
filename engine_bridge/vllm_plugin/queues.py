"""The queues that stand in for vLLM's, so that any request can be moved to the front."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from engine_bridge.vllm_plugin.interface import Request, RequestQueue, Scheduler


class _IndexedQueue:
    """First come, first served, as vLLM's deque is, but a removal searches nothing."""

    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def add_request(self, request: Request) -> None:
        self._requests[request] = None

    def peek_request(self) -> Request:
        if not self._requests:
            raise IndexError("the queue is empty")
        return next(iter(self._requests))

    def pop_request(self) -> Request:
        del self._requests[first := self.peek_request()]
        return first

    def prepend_request(self, request: Request) -> None:
        self._requests[request] = None
        self._requests.move_to_end(request, last=False)

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.prepend_request(request)

    def remove_request(self, request: Request) -> None:
        if request not in self._requests:
            raise ValueError("the request is not in the queue")
        del self._requests[request]

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in list(requests):
            self._requests.pop(request, None)


def plain_queue(scheduler: Scheduler, *, indexed: bool) -> RequestQueue:
    """An empty queue in the order of arrival. Fair shares need it `indexed`, since they take
    their requests from anywhere in it."""
    from vllm.v1.core.sched import request_queue as queues

    tally = getattr(scheduler, "queued_workload_tally", None)
    queue: RequestQueue
    if indexed:
        queue = _IndexedQueue()
    else:
        queue = queues.create_request_queue(queues.SchedulingPolicy.FCFS)
    if tally is not None:
        queue = queues.TalliedRequestQueue(queue, tally)
    return queue
