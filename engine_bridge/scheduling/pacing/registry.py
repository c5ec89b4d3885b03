"""From a policy to its pacing rule, plug-ins included."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.pacing.cadence import Cadence
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.priority import FinishWindow, Paced
from engine_bridge.scheduling.pacing.rule import PacingRule
from engine_bridge.scheduling.pacing.share import AutoShare, ComputeShare
from engine_bridge.scheduling.pacing.step_time import AutoStepTime, StepTime

ENTRY_POINT_GROUP = "stepdeck.decode_priority"

_BUILT_IN: dict[str, type[PacingRule]] = {"auto": FinishWindow, "paced": Paced}


@cache
def _plug_ins() -> dict[str, EntryPoint]:
    """The entry points, not yet loaded: a broken plug-in harms nobody until it is chosen."""
    return {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}


def decode_priorities() -> tuple[str, ...]:
    return tuple(dict.fromkeys(["off", *_BUILT_IN, *sorted(_plug_ins())]))


def pacing_rule(policy: Policy, costs: MeasuredCosts) -> PacingRule | None:
    """The policy's rule, or None when no pacing key is on."""
    if policy.prefill_schedule_interval > 1:
        return Cadence(policy, costs)
    if (share := policy.prefill_compute_share) is not None:
        return AutoShare(policy, costs) if share == "auto" else ComputeShare(policy, costs)
    if policy.step_ms is not None:
        return (AutoStepTime if policy.step_ms == "auto" else StepTime)(policy, costs)
    if (name := policy.decode_priority) == "off":
        return None
    if name in _BUILT_IN:
        return _BUILT_IN[name](policy, costs)
    if name not in _plug_ins():
        raise BadInput(unknown("decode_priority", name, decode_priorities()))
    point = _plug_ins()[name]
    try:
        rule = point.load()(policy, costs)
    except Exception as error:
        raise BadInput(f"decode_priority {name} ({point.value}) cannot start: {error!r}") from error
    if not isinstance(rule, PacingRule):
        raise BadInput(f"decode_priority {name} ({point.value}) is not a PacingRule")
    return rule
