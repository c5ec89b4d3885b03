"""The requests that wait for a seat."""

from collections import OrderedDict
from collections.abc import Iterator

from engine_bridge.scheduling.state import Request


class WaitingQueue:
    """In order of service. Leaving it from anywhere, and its totals, take constant time."""

    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()
        self.prompt_tokens = 0
        self.tokens_left = 0

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def add(self, request: Request, *, front: bool = False) -> None:
        self._requests[request] = None
        self._requests.move_to_end(request, last=not front)
        self.prompt_tokens += len(request.tokens)
        self.tokens_left += request.tokens_left

    def remove(self, request: Request) -> None:
        del self._requests[request]
        self.prompt_tokens -= len(request.tokens)
        self.tokens_left -= request.tokens_left
