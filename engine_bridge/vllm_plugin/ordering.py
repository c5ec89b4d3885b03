"""Our order of prompts on vLLM's scheduler, which serves started prompts before any waiter.

So that a waiter can pass, a started prompt sits the step out, as a pipelined decode does, or is cut
short by `long_prefill_token_threshold`. Both last for one call of `schedule`.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from engine_bridge.protocol.policy import Policy
from engine_bridge.vllm_plugin.interface import Request, RequestQueue, Scheduler, tokens_per_decode
from engine_bridge.vllm_plugin.observer import StepObserver
from engine_bridge.vllm_plugin.queues import plain_queue
from engine_bridge.vllm_plugin.requests import TrackedRequest

_RETRY_STEPS = 8  # vLLM may yet refuse a waiter that is let pass, and that step's tokens are lost


class Ordering:
    """Reorders vLLM's requests for a step. Without `may_reorder`, it only puts decodes first."""

    def __init__(self, scheduler: Scheduler, observer: StepObserver, *, may_reorder: bool) -> None:
        self.may_reorder = may_reorder
        self._scheduler = scheduler
        self._requests, self._pool = observer.requests, observer.pool
        self._options = options = scheduler.scheduler_config
        self._may_cut = not (
            options.long_prefill_token_threshold
            or getattr(options, "long_prefill_token_threshold_adaptive", False)
        )
        self._decode_tokens = tokens_per_decode(scheduler.vllm_config)
        self._stock_queue: RequestQueue | None = None  # while ours stands in its place
        self._sitting_out: list[tuple[Request, int]] = []
        self._passer: TrackedRequest | None = None  # the latest waiter that was let pass
        self._retry_at = 0

    def start(self, policy: Policy) -> None:
        """Give vLLM a plain queue: in its priority heap no request can be moved to the front."""
        self._requests.queue.rank_by(policy.short_first)
        if not self.may_reorder:
            return
        plain = plain_queue(self._scheduler, indexed=policy.fair_share)
        self._stock_queue = self._scheduler.waiting
        self._move_to(plain)

    def stop(self) -> None:
        self.release()
        if self._stock_queue is not None:
            self._move_to(self._stock_queue)

    def order(self, free_slots: int) -> list[TrackedRequest]:
        started = self._requests.prefilling.values()
        return self._requests.queue.order(started, max(0, free_slots), self._may_try)

    def arrange(self, order: list[TrackedRequest], budget: int) -> int:
        """Have vLLM divide `budget` in that order. Returns the prompt tokens to allow it."""
        started = [each for each in order if each.prefill_end]
        waiters = [each.request for each in order if not each.prefill_end]
        self._put_last(started)
        if not self.may_reorder:
            return budget
        passing = order[: len(started)] != started
        if not passing and waiters == list(islice(self._scheduler.waiting, len(waiters))):
            return budget
        shares, rest = {}, budget
        for each in order:
            if rest > 0:
                # vLLM pads a waiter's last token with drafts.
                least = 1 if each.prefill_end else self._decode_tokens
                shares[each] = min(rest, max(least, self._requests.left_to_compute(each)))
                rest -= shares[each]
        starting = [each for each in shares if not each.prefill_end]
        self._put_first(starting)
        if not (passing and starting):
            return budget
        self._passer, self._retry_at = starting[0], self._scheduler.current_step + _RETRY_STEPS
        last, share = next(reversed(shares.items()))
        if last.prefill_end and share < last.prompt_left:
            # The threshold holds for every request of the step.
            if self._may_cut and share >= max(*shares.values(), self._decode_tokens):
                self._options.long_prefill_token_threshold = share
            else:
                budget -= shares.pop(last)
        for request in (each.request for each in started if each not in shares):
            self._sitting_out.append((request, request.next_decode_eligible_step))
            request.next_decode_eligible_step = self._scheduler.current_step + 2
        return budget

    def release(self) -> list[str]:
        """Undo `arrange`, once vLLM has planned. Returns the requests that were to sit out."""
        if self._may_cut:
            self._options.long_prefill_token_threshold = 0
        sat_out, self._sitting_out = self._sitting_out, []
        for request, eligible_step in sat_out:
            request.next_decode_eligible_step = eligible_step
        return [request.request_id for request, _ in sat_out]

    def _may_try(self, waiter: TrackedRequest) -> bool:
        """Whether a waiter may pass started prompts. vLLM sets no blocks aside for the rest of
        those, so they are counted here."""
        scheduler, requests = self._scheduler, self._requests
        if not self.may_reorder:
            return False
        if waiter is self._passer and scheduler.current_step < self._retry_at:
            return False
        needed = sum(map(requests.left_to_compute, (waiter, *requests.prefilling.values())))
        return needed <= self._pool.free_blocks() * scheduler.block_size

    def _put_last(self, started: Sequence[TrackedRequest]) -> None:
        """With the decodes first in `running`, what they leave of the budget goes to prompts."""
        running, requests = self._scheduler.running, [each.request for each in started]
        if running[len(running) - len(requests) :] != requests:
            places = {request: place for place, request in enumerate(requests)}
            running.sort(key=lambda request: places.get(request, -1))

    def _put_first(self, waiters: Sequence[TrackedRequest]) -> None:
        queue = self._scheduler.waiting
        for request in (each.request for each in reversed(waiters)):
            with suppress(ValueError):  # vLLM has further queues, for those that wait for remote KV
                queue.remove_request(request)
                queue.prepend_request(request)

    def _move_to(self, queue: RequestQueue) -> None:
        requests = list(self._scheduler.waiting)
        self._scheduler.waiting.remove_requests(requests)
        for request in sorted(requests, key=lambda r: (not r.num_preemptions, r.arrival_time)):
            queue.add_request(request)
        self._scheduler.waiting = queue
