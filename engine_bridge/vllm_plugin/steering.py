"""A policy on vLLM's scheduler, through two of its limits and the order of `running`.

vLLM serves `running` in order and then its queue, from one budget of tokens. With the decodes
first, a budget of their need plus an allowance gives the prompts just that allowance.
"""

from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.pacer import Decodes, LazyPrompts, Pacer
from engine_bridge.scheduling.pacing.rule import Allowance, Prompt
from engine_bridge.vllm_plugin.requests import TrackedRequests

_NEAR_END = 2  # tokens: a request with no more left may have its last one in flight
_name = attrgetter("request_id")


class Steering:
    """Made for one policy. It changes nothing until `start`, and `stop` undoes all."""

    def __init__(
        self, scheduler: Any, requests: TrackedRequests, policy: Policy, stock: Policy, pacer: Pacer
    ) -> None:
        self.pacer = pacer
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

    def stop(self) -> None:
        self._scheduler.max_num_active_reqs = self._stock.max_num_seqs
        self.lift_budget()

    def lift_budget(self) -> None:
        self._scheduler.max_num_scheduled_tokens = self._stock.chunk

    def set_budget(self, now: float, step_counter: int, seats_left: int) -> tuple[bool, Allowance]:
        """For a step in which a prompt could run. Says whether the step is contended."""
        scheduler, requests = self._scheduler, self._requests
        need, decodes = self._decodes()
        allowance = Allowance(self._policy.chunk, Reason.NO_DECODE)
        if decodes.requests:
            names = [*requests.prefilling, *self._front_of_queue(seats_left)]
            prompts = LazyPrompts(names, partial(_as_prompt, scheduler, requests))
            queued = len(requests.prefilling) + len(requests.waiting)
            allowance = self.pacer.allowance(now, step_counter, decodes, prompts, queued)
        last = scheduler.running[len(requests.decoding) :]
        if not requests.prefilling.keys() <= set(map(_name, last)):
            scheduler.running.sort(key=lambda request: request.request_id in requests.prefilling)
        scheduler.max_num_scheduled_tokens = min(self._stock.chunk, need + allowance.tokens)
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

    def _front_of_queue(self, seats_left: int) -> list[str]:
        if seats_left <= 0:
            return []
        # vLLM has further queues, for requests that wait for KV from elsewhere.
        front = list(map(_name, islice(self._scheduler.waiting, seats_left)))
        return front or list(islice(self._requests.waiting, 1))


def _last_token_in_flight(request: Any) -> bool:
    ahead, limit = request.num_output_placeholders, request.num_prompt_tokens + request.max_tokens
    return bool(ahead and request.num_computed_tokens + 2 - ahead >= limit)


def _as_prompt(scheduler: Any, requests: TrackedRequests, name: str) -> Prompt:
    tracked = requests.open[name]
    request, length = tracked.request, tracked.request.num_tokens
    if tracked.prefill_end:
        uncached, done = tracked.uncached, request.num_computed_tokens
    else:
        probe = getattr(scheduler.kv_cache_manager, "get_num_cached_tokens", None)
        done = probe(request) if probe else 0
        uncached = length - done
    return Prompt(name, tracked.arrived_at, length, uncached, length - done)
