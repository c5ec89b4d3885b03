"""The policy that an engine starts with where nothing else is set. `Policy()` is a CPU's."""

from collections.abc import Callable, Sequence
from typing import Any

from engine_bridge.protocol.policy import Policy

# Memory goes to these in this order. Without them, a card does half of what it can for 32 streams.
GPU_DEFAULTS: dict[str, Any] = {
    "admission": "estimate",
    "max_num_seqs": 256,
    "overlap": True,
    "chunk": 8192,
}


def nearest_defaults(base: Policy, wanted: Policy, fits: Callable[[Policy], bool]) -> Policy:
    """`base`, moved as far towards `wanted` as `fits` allows. Sizes shrink by halves."""
    if fits(wanted):
        return wanted
    for key in GPU_DEFAULTS:
        steps = _towards(getattr(wanted, key), getattr(base, key))
        base = next(filter(fits, [base.merged({key: value}) for value in steps]), base)
    return base


def _towards(wanted: Any, least: Any) -> list[Any]:
    if type(wanted) is not int:
        return [] if wanted == least else [wanted]
    return [wanted >> n for n in range(wanted.bit_length()) if wanted >> n > least]


def shared_defaults(each: Sequence[Policy]) -> Policy:
    """What replicas on unlike devices can all run: the most modest of their defaults."""
    admissions = {policy.admission for policy in each}
    return Policy(
        admission="reserve" if "reserve" in admissions else "estimate",
        max_num_seqs=min(policy.max_num_seqs for policy in each),
        overlap=all(policy.overlap for policy in each),
        chunk=min(policy.chunk for policy in each),
    )
