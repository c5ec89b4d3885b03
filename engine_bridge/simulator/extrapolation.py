"""How much of a simulation rests on steps unlike any that its costs were fitted to."""

from collections.abc import Sequence

from engine_bridge.protocol.events import StepEvent
from engine_bridge.simulator.cost import Seen
from engine_bridge.step.work import StepWork
from engine_bridge.support.display import whole_percent

# How many times the most that was seen still counts as seen. A step's time bends and jumps with its
# tokens, but grows straight with its contexts.
_TOKENS_REACH, _CONTEXT_REACH = 1.25, 2
_WORTH_TELLING = 0.05  # of the steps' time

_AMOUNTS = {
    "prefill_tokens": (_TOKENS_REACH, "{most:,.0f} prompt tokens (fitted up to {seen:,})"),
    "decodes": (_TOKENS_REACH, "{most:,.0f} decodes (fitted up to {seen:,})"),
    "decode_context": (
        _CONTEXT_REACH,
        "{most:,.0f} tokens of the decodes' context (fitted up to {seen:,})",
    ),
    "prefill_context": (_CONTEXT_REACH, "{times:,.0f} times the fitted attention over prompts"),
}


def extrapolation(seen: Seen | None, steps: Sequence[StepEvent]) -> str | None:
    """A warning about steps beyond the fitted range, or None if they take little of the time."""
    if seen is None:
        return None
    reach = {name: most * _AMOUNTS[name][0] for name, most in seen}
    decodes, context = reach["decodes"], reach["decode_context"]
    most, beyond_ms = dict.fromkeys(reach, 0.0), 0.0
    for step in steps:
        if (
            step.prefill_tokens
            or step.decode_reqs > decodes
            or step.decode_context_tokens > context
        ):
            work = StepWork.of_event(step)
            if exceeded := [name for name in reach if getattr(work, name) > reach[name]]:
                beyond_ms += step.duration_ms
                most |= {name: max(most[name], getattr(work, name)) for name in exceeded}
    if not beyond_ms:
        return None
    if (share := beyond_ms / sum(step.duration_ms for step in steps)) < _WORTH_TELLING:
        return None
    amounts = [
        _AMOUNTS[name][1].format(most=most[name], seen=fitted, times=most[name] / max(1, fitted))
        for name, fitted in seen
        if most[name]
    ]
    return (
        f"{whole_percent(share)} of the simulated time is in steps beyond those that the costs "
        f"were fitted to, with up to {' or '.join(amounts)}; calibrate on a run with such steps"
    )
