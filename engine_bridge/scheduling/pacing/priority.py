"""The built-in values of `decode_priority`."""

from bisect import bisect_left
from dataclasses import dataclass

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


@dataclass
class _Pace:
    prompt: tuple[str, int]  # a retracted request comes back longer, as a new prompt
    steps_left: int
    last_tokens: int = 0  # of the latest step at this pace


class Paced(PacingRule):
    """`paced`: spread a long prompt over shorter steps, while nobody else pays for it.

    The steps are equal in time rather than in tokens: where tokens grow dearer with context, later
    chunks are smaller. Where they do not, the two are the same.
    """

    NEARLY = 0.75  # of a chunk: a timed step this large tells what whole chunks take
    TOLERANCE = 0.05  # beyond `stretch`, before the pace gives way

    _pace: _Pace | None = None

    def allowance(self, load: StepLoad) -> Allowance:
        chunk, front = self.policy.chunk, load.front
        if front.uncached <= chunk:
            return Allowance(chunk, Reason.SHORT_PROMPT)
        if load.others_waiting:
            self._pace = None
            return Allowance(chunk, Reason.OTHERS_WAITING)
        cost = self.costs.prompt_cost(load.decodes, load.decode_context_tokens, load.draft_tokens)
        if not cost.knows(self.NEARLY * chunk):  # the deadline is a multiple of that time
            return Allowance(chunk, Reason.TRYING_SIZE)
        pace = self._pace = self._keep_or_choose(load, cost)
        steps = pace.steps_left
        size = self._size(front, steps, cost)
        pace.steps_left, pace.last_tokens = max(1, steps - 1), min(size, front.left)
        if size >= chunk:
            has_slack = steps > ceil_div(front.left, chunk)
            return Allowance(chunk, Reason.NO_GAIN if has_slack else Reason.NO_SLACK)
        if load.fewest_tokens_left / self.costs.tokens_per_decode < steps:
            self._pace = None
            return Allowance(chunk, Reason.DECODE_ENDS_FIRST)
        return Allowance(size, Reason.PACED)

    def _keep_or_choose(self, load: StepLoad, cost: PromptCost) -> _Pace:
        """One pace for each prompt, since a new one at each step would pile every error into the
        last chunk. It gives way only where the clock shows that it would break the promise."""
        front, pace = load.front, self._pace
        normal_ms = self._whole_chunks_ms(front, cost)
        left_ms = self.policy.stretch * normal_ms - (load.now - front.arrived_at) * 1000
        most_steps = front.left
        if pace and pace.prompt == (front.request_id, front.length):
            left_ms += self.TOLERANCE * normal_ms
            if load.in_flight_prefill:  # whole chunks too would have waited for a step of decodes
                left_ms -= cost.ms_at_depth(front.start, pace.last_tokens) - cost.decodes_ms
            most_steps = min(pace.steps_left, front.left)
            if _spread_ms(front, most_steps, cost) <= left_ms:
                return _Pace(pace.prompt, most_steps)
        steps = bisect_left(
            range(1, most_steps + 1),
            True,
            key=lambda steps: _spread_ms(front, steps, cost) > left_ms + _ROUNDING_MS,
        )
        return _Pace((front.request_id, front.length), max(1, steps))

    def _whole_chunks_ms(self, front: Prompt, cost: PromptCost) -> float:
        chunk, first = self.policy.chunk, front.length - front.uncached
        whole, rest = divmod(front.uncached, chunk)
        whole_ms = whole * cost.ms_at_depth(first + whole * chunk / 2, chunk)
        return whole_ms + (cost.step_ms(front.length - rest, rest) if rest else 0)

    def _size(self, front: Prompt, steps: int, cost: PromptCost) -> int:
        """The tokens of the next of `steps` steps of equal time."""
        chunk, start = self.policy.chunk, front.start
        if steps == 1:
            return front.left
        step_ms = _spread_ms(front, steps, cost) / steps
        size = cost.most_in(step_ms - _ROUNDING_MS, start, chunk) + 1
        # Where time is flat, it says nothing of the tokens, and no later step can take more.
        size = max(size, ceil_div(front.left, steps))
        return cost.far_end(start, size, chunk)


def _spread_ms(front: Prompt, steps: int, cost: PromptCost) -> float:
    """The time of what is left of the prompt, in that many steps."""
    depth = front.start + front.left / 2
    size, larger = divmod(front.left, steps)
    larger_ms = larger * cost.ms_at_depth(depth, size + 1)
    return larger_ms + (steps - larger) * cost.ms_at_depth(depth, size)
