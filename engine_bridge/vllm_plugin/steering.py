"""A policy on vLLM's scheduler, through two of its limits and the order of `running`.

vLLM serves `running` in order and then its queue, from one budget of tokens. With the decodes
first, a budget of their need plus an allowance gives the prompts just that allowance.
"""

from functools import partial
from typing import Any

from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.pacer import Decodes, LazyPrompts, Pacer
from engine_bridge.scheduling.pacing.rule import Allowance, Prompt
from engine_bridge.vllm_plugin.ordering import Ordering
from engine_bridge.vllm_plugin.requests import Tracked, TrackedRequests

_NEAR_END = 2  # tokens: a request with no more left may have its last one in flight


class Steering:
    """Made for one policy. It changes nothing until `start`, and `stop` undoes all."""

    def __init__(
        self, scheduler: Any, requests: TrackedRequests, policy: Policy, stock: Policy, pacer: Pacer
    ) -> None:
        self.pacer = pacer
        self.ordering = Ordering(scheduler, requests)
        self._scheduler = scheduler
        self._requests = requests
        self._policy = policy
        self._stock = stock
        self._is_done = getattr(scheduler, "_needs_no_more_steps", _last_token_in_flight)
        config = scheduler.vllm_config
        pipelined = config.parallel_config.pipeline_parallel_size > 1
        self._one_token_each = not (pipelined or config.speculative_config)

    def start(self) -> None:
        self._scheduler.max_num_active_reqs = self._policy.max_num_seqs
        self.ordering.start(self._policy.short_first)

    def stop(self) -> None:
        self._scheduler.max_num_active_reqs = self._stock.max_num_seqs
        self.lift_budget()
        self.ordering.stop()

    def lift_budget(self) -> None:
        self._scheduler.max_num_scheduled_tokens = self._stock.chunk

    def set_budget(self, now: float, step_counter: int, seats_left: int) -> tuple[bool, Allowance]:
        """For a step in which a prompt could run. Says whether the step is contended."""
        scheduler, requests = self._scheduler, self._requests
        need, decodes = self._decodes()
        order = self.ordering.order(seats_left)
        allowance = Allowance(self._policy.chunk, Reason.NO_DECODE)
        if decodes.requests:
            prompts = LazyPrompts(order, partial(_as_prompt, requests))
            queued = len(requests.prefilling) + len(requests.waiting)
            allowance = self.pacer.allowance(now, step_counter, decodes, prompts, queued)
        tokens = self.ordering.arrange(order, min(allowance.tokens, self._stock.chunk - need))
        scheduler.max_num_scheduled_tokens = min(self._stock.chunk, need + tokens)
        return decodes.requests > 0, allowance

    def _decodes(self) -> tuple[int, Decodes]:
        """The tokens that vLLM will give the decodes in this step, by its own rules.

        In a pipeline some sit the step out. They need no tokens, but are held up all the same.
        """
        scheduler, requests = self._scheduler, self._requests
        left = requests.decodes_left()
        fewest_left = min(left, default=0)
        if self._one_token_each and fewest_left > _NEAR_END:  # most steps, and far quicker
            return len(left), Decodes(
                len(left), sum(requests.last_positions.values()) - sum(left), fewest_left
            )
        step, last_position = scheduler.current_step + 1, scheduler.max_model_len - 1
        need, drafts, context, lefts = 0, 0, 0, []
        for request, to_go in zip(requests.decoding.values(), left, strict=True):
            ahead, done = request.num_output_placeholders, request.num_computed_tokens
            if to_go <= ahead and self._is_done(request):
                continue
            context += done
            lefts.append(to_go)
            if request.next_decode_eligible_step <= step:
                tokens = min(request.num_tokens_with_spec + ahead, last_position) - done
                need, drafts = need + tokens, drafts + max(0, tokens - 1)
        return need, Decodes(len(lefts), context, max(0, min(lefts, default=0)), drafts)


def _last_token_in_flight(request: Any) -> bool:
    ahead, limit = request.num_output_placeholders, request.num_prompt_tokens + request.max_tokens
    return bool(ahead and request.num_computed_tokens + 2 - ahead >= limit)


def _as_prompt(requests: TrackedRequests, tracked: Tracked) -> Prompt:
    request, left = tracked.request, requests.left_to_compute(tracked)
    uncached = tracked.uncached if tracked.prefill_end else left
    return Prompt(request.request_id, tracked.arrived_at, request.num_tokens, uncached, left)
