"""A policy on vLLM's scheduler, through two of its limits and the order of `running`.

vLLM serves `running` in order and then its queue, from one budget of tokens. With the decodes
first, a budget of their need plus an allowance gives the prompts just that allowance.
"""

from functools import partial
from itertools import dropwhile

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.pacer import Decodes, LazyPrompts, Pacer
from engine_bridge.scheduling.pacing.rule import Allowance, Prompt
from engine_bridge.vllm_plugin.interface import Request, Scheduler, SchedulerOutput
from engine_bridge.vllm_plugin.obedience import BATCH_SLOTS, BUDGET, ORDER, ComplianceMonitor
from engine_bridge.vllm_plugin.observer import StepObserver
from engine_bridge.vllm_plugin.ordering import Ordering
from engine_bridge.vllm_plugin.requests import TrackedRequest, TrackedRequests
from engine_bridge.vllm_plugin.units import SmallestUnits

_NEAR_END = 2  # tokens: a request with no more left may have its last one in flight


class Steering:
    """Steers by one policy. It changes nothing until `start`, and `stop` undoes all."""

    def __init__(
        self,
        scheduler: Scheduler,
        observer: StepObserver,
        policy: Policy,
        stock: Policy,
        pacer: Pacer,
        *,
        may_reorder: bool,
    ) -> None:
        self.pacer = pacer
        self._scheduler = scheduler
        self._requests, self._obstacles = observer.requests, observer.obstacles
        self._policy = policy
        self._stock = stock
        self._ordering = Ordering(scheduler, observer, may_reorder=may_reorder)
        self._units = SmallestUnits(scheduler, observer.requests)
        self._compliance = ComplianceMonitor()
        self._budget: int | None = None  # of prompt tokens, in the step that is being planned
        self._is_done = getattr(scheduler, "_needs_no_more_steps", _last_token_in_flight)
        config = scheduler.vllm_config
        pipelined = config.parallel_config.pipeline_parallel_size > 1
        self._one_token_each = not (pipelined or config.speculative_config)

    def start(self) -> None:
        self._scheduler.max_num_active_reqs = self._policy.max_num_seqs
        self._ordering.start(self._policy)

    def stop(self) -> None:
        self._scheduler.max_num_active_reqs = self._stock.max_num_seqs
        self._scheduler.max_num_scheduled_tokens = self._stock.chunk
        self._ordering.stop()

    def set_budget(self, now: float, step_counter: int, free_slots: int) -> tuple[bool, Allowance]:
        """Steer a step in which a prompt could run. Also says whether the step is contended."""
        requests = self._requests
        need, decodes = self._decodes()
        order = self._ordering.order(free_slots)
        # vLLM skips a blocked waiter, so the budget is sized for the first prompt that can run.
        if not order[0].prefill_end:
            order = list(dropwhile(lambda each: self._obstacles.of(each.request), order)) or order
        if decodes.requests:
            prompts = LazyPrompts(order, partial(_as_prompt, requests))
            queued = len(requests.prefilling) + len(requests.waiting)
            allowance = self.pacer.allowance(now, step_counter, decodes, prompts, queued)
        else:
            allowance = Allowance(self._policy.chunk, Reason.NO_DECODE)
            self._units.forgive_debt()
        room = self._stock.chunk - need
        allowance = self._units.grant(order[0], allowance, need, room)
        self._budget = self._ordering.arrange(order, max(0, min(allowance.tokens, room)))
        self._scheduler.max_num_scheduled_tokens = min(self._stock.chunk, need + self._budget)
        return decodes.requests > 0, allowance

    def front_may_be_blocked(self) -> bool:
        """Whether the first prompt has yet to be admitted, or got no token of its last budget."""
        front = self._units.front
        return front is None or not front.prefill_end or self._units.misses > 0

    def planned(self, output: SchedulerOutput, step: StepEvent | None) -> None:
        """Check the step that vLLM planned, if any. Raises PolicyViolation if vLLM keeps on
        breaking the policy."""
        self._scheduler.max_num_scheduled_tokens = self._stock.chunk
        budget, self._budget = self._budget, None
        if sat_out := self._ordering.release():
            ran = not output.num_scheduled_tokens.keys().isdisjoint(sat_out)
            self._compliance.judge(ORDER, broken=ran, reached=True)
        if budget is None:
            self._units.forgive_debt()
        else:
            self._account_for_budget(budget, output, step)
        if step is None:
            return
        slots = self._policy.max_num_seqs
        if step.running >= slots:
            admitted = bool(output.scheduled_new_reqs)
            broken, reached = admitted and step.running > slots, step.waiting > 0
            self._compliance.judge(BATCH_SLOTS, broken=broken, reached=reached)
        if self.pacer.rule:
            self.pacer.planned(contended=step.contended, has_prefill=step.prefill_tokens > 0)
            if step.prefill_budget or not step.contended:
                spent = 0 < step.prefill_budget <= step.prefill_tokens
                self.pacer.left_unstarted = spent and step.running < slots and step.waiting > 0

    def _account_for_budget(
        self, budget: int, output: SchedulerOutput, step: StepEvent | None
    ) -> None:
        spent, front = step.prefill_tokens if step else 0, self._units.front
        assert front is not None
        # Where vLLM keeps its own order, the budget may rightly have gone to another prompt.
        ran = front.request.request_id in output.num_scheduled_tokens or (
            spent > 0 and not self._ordering.may_reorder
        )
        missed = budget > 0 and not ran and not self._was_blocked(front, output)
        self._units.planned(spent, front_missed=missed)
        if not output.preempted_req_ids:  # a preempted decode leaves its tokens to the prompts
            self._compliance.judge(BUDGET, broken=spent > budget, reached=spent == budget)

    def _was_blocked(self, prompt: TrackedRequest, output: SchedulerOutput) -> bool:
        held = bool(self._requests.decoding) and self._obstacles.prefill_is_held()
        return bool(held or output.preempted_req_ids or self._obstacles.of(prompt.request))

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
            if to_go <= ahead and (not ahead or self._is_done(request)):
                continue
            context += done
            lefts.append(to_go)
            if request.next_decode_eligible_step <= step:
                tokens = min(request.num_tokens_with_spec + ahead, last_position) - done
                need, drafts = need + tokens, drafts + max(0, tokens - 1)
        return need, Decodes(len(lefts), context, max(0, min(lefts, default=0)), drafts)


def _last_token_in_flight(request: Request) -> bool:
    ahead, limit = request.num_output_placeholders, request.num_prompt_tokens + request.max_tokens
    return ahead > 0 and request.num_computed_tokens + 2 - ahead >= limit


def _as_prompt(requests: TrackedRequests, tracked: TrackedRequest) -> Prompt:
    left = requests.left_to_compute(tracked)
    uncached = tracked.uncached if tracked.prefill_end else left
    return Prompt(tracked.name, tracked.arrived_at, tracked.request.num_tokens, uncached, left)
