"""The policy changes that might shorten a stall. Each is a guess, to be tested."""

from collections.abc import Mapping
from math import ceil
from typing import Any

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import PACING_OFF

LONG_GAP_RATIO = 4.0  # a long wait for a token, against the usual one
SMALLEST_CHUNK = 64
USUAL_GAPS_A_STEP = 3

Change = dict[str, Any]


def stall_remedy(
    step: StepEvent, usual_ms: float, prompt_tokens: int, policy: Mapping[str, Any]
) -> Change:
    """`prompt_tokens` is the whole length of the step's first prompt, or 0 if that is unknown."""
    step_ms = ceil(max(USUAL_GAPS_A_STEP * usual_ms, step.duration_ms / LONG_GAP_RATIO))
    pacing = pacing_off(policy)
    # paced helps only a prompt of several chunks, and only while nothing waits behind it.
    whole_chunk = step.prefill_reqs == 1 and step.prefill_tokens == policy.get("chunk")
    if whole_chunk and prompt_tokens > step.prefill_tokens and not (step.waiting or pacing):
        return {"decode_priority": "paced"}
    if "step_ms" in policy and pacing.keys() <= {"decode_priority"} and step_ms < step.duration_ms:
        return {"step_ms": step_ms}  # unlike a smaller chunk, it slows no prompt that runs alone
    return smaller_chunk(policy, step.prefill_tokens)


def pacing_off(policy: Mapping[str, Any]) -> Change:
    """The change that would turn pacing off; empty if it is off."""
    return {key: off for key, off in PACING_OFF.items() if policy.get(key, off) != off}


def smaller_chunk(policy: Mapping[str, Any], tokens: int | None) -> Change:
    chunk = policy.get("chunk")
    if not (chunk and tokens):
        return {}
    smaller = max(2 ** (tokens.bit_length() - 1) // 4, SMALLEST_CHUNK)
    return {"chunk": smaller} if smaller < min(chunk, tokens) else {}
