"""The built-in values of `decode_priority`."""

from bisect import bisect_left

from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.prompt_cost import PromptCost
from engine_bridge.scheduling.pacing.rule import Allowance, PacingRule, Prompt, StepLoad
from engine_bridge.support.arithmetic import ceil_div

_ROUNDING_MS = 1e-5  # keeps a fit's last digit from tipping a whole number over


class FinishWindow(PacingRule):
    """`auto`: let decodes that are about to end do so before a prompt slows them."""

    WINDOW = 4

    def allowance(self, load: StepLoad) -> Allowance:
        if load.fewest_tokens_left <= self.WINDOW:
            return Allowance(0, Reason.DECODE_FINISHING)
        return Allowance(min(self.policy.chunk, load.front.left), Reason.FRONT_PROMPT)


class _Pace:
    """One prompt's way to its deadline, in steps of equal time. Times are milliseconds.

    It keeps its first costs and its number of steps: choosing anew at each step would pile every
    error into the last chunk. It takes fewer steps only when the clock shows that it must.
    """

    def __init__(self, load: StepLoad, cost: PromptCost, policy: Policy) -> None:
        front = load.front
        self.prompt = front.request_id, front.length  # a preempted request comes back longer
        self._cost, self._chunk = cost, policy.chunk
        self._began = 1000 * load.now
        normal_ms = self._whole_chunks_ms(front)
        deadline = 1000 * front.arrived_at + policy.stretch * normal_ms
        self._deadline, self._normal_ms = deadline, normal_ms
        self._steps_done, self._expected_ms = 0, 0.0
        self._front = front
        self.steps_left = self._most_steps(front, front.left, deadline - self._began, 0.0)

    def advance(self, load: StepLoad, tolerance: float) -> None:
        """A step has been planned since the last call. `tolerance` is added to `stretch`."""
        front, cost, now = load.front, self._cost, 1000 * load.now
        step_ms = cost.step_ms(self._front.start, self._front.left - front.left)
        self._front = front
        self._steps_done += 1
        self._expected_ms += step_ms
        late_ms = max(0.0, now - self._began - self._expected_ms)
        left_ms = self._deadline + tolerance * self._normal_ms - now
        if load.in_flight_prefill:  # whole chunks too would have waited for a step of decodes
            left_ms -= step_ms - cost.decodes_ms
        most = max(1, min(self.steps_left - 1, front.left))
        self.steps_left = self._most_steps(front, most, left_ms, late_ms)

    def next_size(self) -> int:
        front, steps, cost = self._front, self.steps_left, self._cost
        if steps == 1:
            return front.left
        step_ms = self._spread_ms(front, steps) / steps
        size = cost.most_in(step_ms - _ROUNDING_MS, front.start, self._chunk) + 1
        # Where time is flat, it says nothing of the tokens, and no later step can take more.
        size = max(size, ceil_div(front.left, steps))
        return cost.widen_while_flat(front.start, size, self._chunk)

    def _most_steps(self, front: Prompt, most: int, left_ms: float, late_ms: float) -> int:
        """The most steps, up to `most`, that finish the prompt in time. The steps so far ran
        `late_ms` over their costs. Only as many again are assumed to, so that one slow step does
        not decide the rest."""

        def too_slow(steps: int) -> bool:
            later_ms = late_ms * steps / max(steps, self._steps_done)
            return self._spread_ms(front, steps) + later_ms > left_ms + _ROUNDING_MS

        if not too_slow(most):
            return most
        return max(1, bisect_left(range(1, most), True, key=too_slow))

    def _spread_ms(self, front: Prompt, steps: int) -> float:
        """The time of what is left of the prompt, in that many steps."""
        depth = front.start + front.left / 2
        size, larger = divmod(front.left, steps)
        larger_ms = larger * self._cost.ms_at_depth(depth, size + 1)
        return larger_ms + (steps - larger) * self._cost.ms_at_depth(depth, size)

    def _whole_chunks_ms(self, front: Prompt) -> float:
        chunk, first = self._chunk, front.length - front.uncached
        whole, rest = divmod(front.uncached, chunk)
        whole_ms = whole * self._cost.ms_at_depth(first + whole * chunk / 2, chunk)
        return whole_ms + (self._cost.step_ms(front.length - rest, rest) if rest else 0)


class Paced(PacingRule):
    """`paced`: spread a long prompt over shorter steps, while nobody else pays for it.

    The steps are equal in time rather than in tokens: where tokens grow dearer with context, later
    chunks are smaller. Where they do not, the two are the same.
    """

    NEARLY = 0.75  # of a chunk: a timed step this large tells what whole chunks take
    TOLERANCE = 0.05

    _pace: _Pace | None = None

    def allowance(self, load: StepLoad) -> Allowance:
        chunk, front = self.policy.chunk, load.front
        pace, self._pace = self._pace, None  # a step that is not paced ends the pace
        if front.uncached <= chunk:
            return Allowance(chunk, Reason.SHORT_PROMPT)
        if load.others_waiting:
            return Allowance(chunk, Reason.OTHERS_WAITING)
        if pace and pace.prompt == (front.request_id, front.length):
            # Where steps scatter, the deadline is known no better, and lateness proves less.
            pace.advance(load, max(self.TOLERANCE, self.costs.scatter))
        else:
            decodes = load.decodes, load.decode_context_tokens, load.draft_tokens
            cost = self.costs.prompt_cost(*decodes)
            if not cost.knows(self.NEARLY * chunk):  # the deadline is a multiple of that time
                return Allowance(chunk, Reason.TRYING_SIZE)
            pace = _Pace(load, cost, self.policy)
        if (size := pace.next_size()) >= chunk:
            has_slack = pace.steps_left > ceil_div(front.left, chunk)
            return Allowance(chunk, Reason.NO_GAIN if has_slack else Reason.NO_SLACK)
        if load.fewest_tokens_left / self.costs.tokens_per_decode < pace.steps_left:
            return Allowance(chunk, Reason.DECODE_ENDS_FIRST)
        self._pace = pace
        return Allowance(size, Reason.PACED)
