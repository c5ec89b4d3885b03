"""What the policy form says of each key, from the policy's own definition and the ceilings."""

from typing import Literal, get_args, get_origin

from engine_bridge.protocol.policy import Ceilings, Policy

_NUMBER_OR_WORD = {
    "prefill_compute_share": "0 < x < 1, auto, off",
    "step_ms": "ms, auto, off",
    "short_first": "0 or more",
}


def choices(key: str, ceilings: Ceilings | None) -> list[str]:
    """The values that a key can take; empty for a number."""
    annotation = Policy.model_fields[key].annotation
    if key == "decode_priority":
        return list(ceilings.decode_priorities) if ceilings else []
    if annotation is bool:
        return ["off", "on"]
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def allowed(key: str, ceilings: Ceilings | None) -> str:
    if values := choices(key, ceilings):
        return ", ".join(values)
    bounds = [rule.ge for rule in Policy.model_fields[key].metadata if hasattr(rule, "ge")]
    if not bounds:
        return _NUMBER_OR_WORD.get(key, "")
    tops = {"chunk": ceilings.max_chunk, "max_num_seqs": ceilings.max_seats} if ceilings else {}
    return f"{bounds[0]} to {tops[key]:,}" if key in tops else f"{bounds[0]} or more"


def meaning(key: str) -> str:
    return Policy.model_fields[key].description or ""
