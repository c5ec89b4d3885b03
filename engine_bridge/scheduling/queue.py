"""The requests that wait for a batch slot."""

from engine_bridge.scheduling.order import RankedQueue
from engine_bridge.step.request import Request


class WaitingQueue(RankedQueue[Request]):
    """With totals of the work that waits, so that no status scans the requests."""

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
