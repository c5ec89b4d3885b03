"""The policy changes that might shorten a stall. Each is a guess, to be tested."""

from collections.abc import Mapping
from math import ceil, inf
from typing import Any

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import PACING_OFF
from engine_bridge.protocol.reasons import Reason

LONG_GAP_RATIO = 4.0  # a long wait for a token, against the usual one
SMALLEST_CHUNK = 64
USUAL_GAPS_A_STEP = 3
# `step_ms` chose to run such a step over its time, so a lower setting would change nothing.
_SIZED_FOR_THE_PROMPT = (Reason.NO_TIME_LEFT, Reason.TRYING_SIZE)

Change = dict[str, Any]


def stall_remedy(
    step: StepEvent, usual_ms: float, prompt_tokens: int, policy: Mapping[str, Any]
) -> Change:
    """The policy change that might shorten this stall step; empty if none is known.

    `usual_ms` is the usual token gap. `prompt_tokens` is the whole length of the step's largest
    prompt, or 0 if unknown.

    Where steps have a high fixed cost, a smaller chunk slows prefill badly and may shorten no
    stall. So `paced` and `step_ms` come first: they measure that cost and bound the slowdown.
    """
    if step.reason in _SIZED_FOR_THE_PROMPT:
        return {}
    # paced helps only a prompt of several chunks, and only while nothing waits behind it.
    if _fills_a_chunk(step, prompt_tokens, policy) and not (step.waiting or pacing_off(policy)):
        return {"decode_priority": "paced"}
    if "step_ms" not in policy:
        return smaller_chunk(policy, step.prefill_tokens)
    step_ms = ceil(max(USUAL_GAPS_A_STEP * usual_ms, step.duration_ms / LONG_GAP_RATIO))
    in_force = policy["step_ms"] if isinstance(policy["step_ms"], int | float) else inf
    return {"step_ms": step_ms} if step_ms < min(step.duration_ms, in_force) else {}


def pacing_off(policy: Mapping[str, Any]) -> Change:
    """The change that would turn pacing off; empty if it is off."""
    return {key: off for key, off in PACING_OFF.items() if policy.get(key, off) != off}


def smaller_chunk(policy: Mapping[str, Any], tokens: int | None) -> Change:
    """A quarter of the chunk, if that would cut a step of `tokens`. Whatever steps cost, it makes
    a prompt at most four times slower."""
    chunk = policy.get("chunk")
    if not (chunk and tokens):
        return {}
    smaller = max(ceil(chunk / 4), SMALLEST_CHUNK)
    return {"chunk": smaller} if smaller < min(chunk, tokens) else {}


def _fills_a_chunk(step: StepEvent, prompt_tokens: int, policy: Mapping[str, Any]) -> bool:
    """Whether the step prefills one full chunk of a longer prompt.

    Over half a chunk counts, since vLLM charges decodes to the token budget and may cut a prompt at
    a KV block boundary.
    """
    chunk = policy.get("chunk", inf)
    return step.prefill_reqs == 1 and prompt_tokens > chunk and step.prefill_tokens > chunk / 2
