"""What steps add up to.

storage/db/blocks.py makes the same totals in SQL, and a test holds the two together.
"""

from operator import add

from msgspec import Struct
from msgspec.structs import astuple

from engine_bridge.protocol.events import StepEvent
from engine_bridge.support.arithmetic import ratio

# Each peak, with the step field that it is the largest of.
PEAKS = {
    "peak_running": "running",
    "peak_waiting": "waiting",
    "peak_kv_used_blocks": "kv_used_blocks",
    "peak_memory_bytes": "memory_bytes",
}


def token_gap_ms(previous: StepEvent | None, step: StepEvent) -> float | None:
    """How long the step's decodes waited for their token, given the replica's step before."""
    if not step.decode_reqs:
        return None
    if step.decode_wait_ms is not None:
        return step.decode_wait_ms
    if previous is None or previous.step + 1 != step.step:
        return step.duration_ms
    pause_s = step.started_at - previous.time
    return step.duration_ms + pause_s * 1000 if pause_s > 0 else step.duration_ms


def mask_bound(step: StepEvent) -> bool:
    """Whether the masks of structured output took longer than the model."""
    return step.mask_ms is not None and step.mask_ms > (step.execute_ms or 0)


class StepSums(Struct, gc=False):
    """Sums over steps. Stored histories hold these field names."""

    steps: int = 0
    decode_only_steps: int = 0
    prefill_steps: int = 0  # with prompt tokens, stalls included
    copacked_steps: int = 0
    contended_steps: int = 0
    stall_steps: int = 0
    retractions: int = 0
    stall_total_ms: float = 0.0
    prefill_ms: float = 0.0  # while a prompt ran, or could have
    decode_ms: float = 0.0  # of steps with decodes
    contended_ms: float = 0.0
    contended_prefill_ms: float = 0.0
    prefill_tokens: float = 0
    decode_tokens: float = 0
    output_tokens: float = 0
    cached_tokens: float = 0
    draft_tokens: float = 0
    accepted_tokens: float = 0

    def __add__(self, other: "StepSums") -> "StepSums":
        return StepSums(*map(add, astuple(self), astuple(other)))

    def count(self, step: StepEvent) -> None:
        self.steps += 1
        if step.retracted:
            self.retractions += step.retracted
        if step.contended:
            self.contended_steps += 1
        if step.prefill_tokens:
            self.prefill_steps += 1
            self.copacked_steps += step.prefill_reqs > 1
            self.stall_steps += step.decode_reqs > 0
        else:
            self.decode_only_steps += 1

    def measure(self, step: StepEvent, part: float = 1) -> None:
        """Add the step's time and tokens, or where it is spread over windows, a part of them."""
        ms = step.duration_ms * part
        self.output_tokens += step.output_tokens * part
        if step.decode_reqs:
            self.decode_ms += ms
            self.decode_tokens += step.decode_tokens * part
            if step.draft_tokens:
                self.draft_tokens += step.draft_tokens * part
                self.accepted_tokens += step.accepted_tokens * part
        if step.prefill_tokens or step.contended:
            self.prefill_ms += ms
            self.prefill_tokens += step.prefill_tokens * part
            self.cached_tokens += step.cached_tokens * part
            self.stall_total_ms += ms if step.step_class == "stall" else 0.0
            if step.contended:
                self.contended_ms += ms
                self.contended_prefill_ms += ms if step.prefill_tokens else 0.0

    @property
    def prefill_share(self) -> float | None:
        return ratio(self.contended_prefill_ms, self.contended_ms)

    @property
    def acceptance_rate(self) -> float | None:
        return ratio(self.accepted_tokens, self.draft_tokens)

    @property
    def tokens_per_decode(self) -> float | None:
        """None without drafts."""
        decodes = self.decode_tokens - self.accepted_tokens
        return ratio(self.decode_tokens, decodes) if self.draft_tokens else None

    @property
    def cache_hit_rate(self) -> float | None:
        return ratio(self.cached_tokens, self.cached_tokens + self.prefill_tokens)
