"""vLLM's smallest units: the pieces of a prompt that it schedules whole or not at all.

An allowance below the unit would starve the prompt. So it is raised to the unit, and the excess is
repaid by later steps without prompt tokens, which keeps the mean rate that the policy asked for.
"""

from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.rule import Allowance
from engine_bridge.vllm_plugin.interface import Request, Scheduler, tokens_per_decode
from engine_bridge.vllm_plugin.requests import TrackedRequest, TrackedRequests

_MOST_MISSES = 2  # steps in a row in which a prompt may get none of its allowance
_FIRST_GUESS = 64  # tokens, for a unit that is not known here


class SmallestUnits:
    def __init__(self, scheduler: Scheduler, requests: TrackedRequests) -> None:
        self._requests = requests
        config, options = scheduler.vllm_config, scheduler.scheduler_config
        self._decode_tokens = tokens_per_decode(config)
        self._whole_images = options.disable_chunked_mm_input
        self._alignment: int = getattr(scheduler, "prefill_chunk_alignment", 1)
        self._lookahead: int = getattr(scheduler, "num_prefill_lookahead", 0)
        hybrid = getattr(scheduler, "need_mamba_block_aligned_split", False)
        self._state_block = config.cache_config.block_size if hybrid else 0
        if 0 < options.long_prefill_token_threshold < self._state_block:
            self._state_block = 0  # vLLM then cuts within blocks
        self._cuts_anywhere = not (
            self._whole_images or self._state_block or max(self._alignment, self._lookahead) > 1
        )
        self._debt = 0  # prompt tokens that were spent beyond their allowances
        self.front: TrackedRequest | None = None  # the prompt that the latest allowance was for
        self._asked = self._granted = 0
        self.misses = 0
        self._guess = _FIRST_GUESS

    def grant(
        self, front: TrackedRequest, asked: Allowance, decode_tokens: int, most: int
    ) -> Allowance:
        """The allowance that `front` can spend, beside decodes that take `decode_tokens`.
        `most` is what vLLM's own budget leaves for prompts."""
        if front is not self.front:
            self.front, self.misses, self._guess = front, 0, _FIRST_GUESS
        self._asked, granted = max(0, min(asked.tokens, most)), asked
        if 0 < self._asked <= self._debt:
            granted = Allowance(0, Reason.UNIT_REPAID, asked.target_share)
        elif self._asked:
            unit = self._known_unit(front, decode_tokens + self._asked)
            if self.misses >= _MOST_MISSES:  # so vLLM has a unit that is not known here
                unit = self._guess = max(self._guess, 2 * self._asked, 2 * unit)
            if min(unit, most) > self._asked:
                granted = Allowance(min(unit, most), Reason.SMALLEST_UNIT, asked.target_share)
        self._granted = max(0, min(granted.tokens, most))
        return granted

    def planned(self, prompt_tokens: int, *, front_missed: bool) -> None:
        """vLLM has planned the step of the latest `grant`. With `front_missed`, it gave no token to
        a prompt that had a budget and no obstacle."""
        self._debt = max(0, self._debt + min(prompt_tokens, self._granted) - self._asked)
        if front_missed:
            if self.misses >= _MOST_MISSES and self._guess <= self._granted:
                self._guess *= 2
            self.misses += 1
        elif self._granted:
            self.misses = 0

    def forgive_debt(self) -> None:
        """No prompt competes with a decode now, so holding a later one back would help nobody."""
        self._debt = 0

    def _known_unit(self, prompt: TrackedRequest, step_tokens: int) -> int:
        # A waiter may turn out to be cached but for one token, which vLLM pads with drafts.
        least = 1 if prompt.prefill_end else self._decode_tokens
        if self._cuts_anywhere:
            return least
        request = prompt.request
        start = request.num_tokens - self._requests.left_to_compute(prompt)
        end = _round_up(max(start + 1, self._end_of_image_at(request, start)), self._alignment)
        # vLLM cuts within a hybrid model's block only if the whole step is smaller than one.
        if 0 < self._state_block <= max(step_tokens, step_tokens - self._asked + end - start):
            end = _round_up(end, self._state_block)
        shortest_tail = max(self._lookahead, 2 if self._alignment > 1 else 1)
        if request.num_tokens - end < shortest_tail:
            end = request.num_tokens
        return max(least, end - start)

    def _end_of_image_at(self, request: Request, start: int) -> int:
        """The end of the multimodal input that the next chunk cannot stop short of, or 0."""
        places = (each.mm_position for each in request.mm_features if self._whole_images)
        ends = (
            place.offset + place.length
            for place in places
            if place.offset - self._lookahead <= start < place.offset + place.length
        )
        return max(ends, default=0)


def _round_up(position: int, multiple: int) -> int:
    return -(-position // multiple) * multiple
