"""How near a replay's baseline comes to what was recorded."""

from typing import NamedTuple

from engine_bridge.support.display import listing, milliseconds, percent
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import Metrics
from recipes.kinds.tuning.recorded import Recorded

_MATCHED = ("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms", "stall_max_ms")
_POOR_MATCH = 0.25
_POOR_MAXIMUM = 2  # times. One step sets a maximum, and the host may have paused in it
_POOR_HIT_RATE = 0.05


class Fidelity(NamedTuple):
    figures: str
    miss: str  # why that is too far for advice, if it is


def fidelity(simulated: Metrics, hit_rate: float | None, recorded: Recorded) -> Fidelity:
    parts, poor = [], []
    for metric in map(METRICS.__getitem__, _MATCHED):
        if not (real := recorded.metrics[metric.name]):
            continue
        ours = simulated[metric.name] or 0.0
        times = f"{milliseconds(ours)} against {milliseconds(real)}"
        parts.append(f"{metric.label} {times} ({percent(ours / real - 1, signed=True)})")
        # Where in a step a request arrives is chance, and moves its TTFT by up to that step.
        chance_ms = recorded.metrics["itl_p50_ms"] or 0 if metric.family == "ttft" else 0
        is_poor = abs(ours - real) > max(_POOR_MATCH * real, chance_ms)
        if metric.quantile == 1:
            is_poor = max(ours, real) > _POOR_MAXIMUM * min(ours, real)
        if is_poor:
            poor.append(f"{metric.label} {milliseconds(ours)} for a recorded {milliseconds(real)}")
    ours, real = hit_rate or 0.0, recorded.hit_rate or 0.0
    if ours or real:
        parts.append(f"hit rate {percent(ours)} against {percent(real)}")
    if abs(ours - real) > _POOR_HIT_RATE:
        poor.append(f"a hit rate of {percent(ours)} for a recorded {percent(real)}")
    miss = (
        f"the simulation does not reproduce the recording. It gives {listing(poor)}. Test the "
        "change with --live, or replay another range"
    )
    return Fidelity(", ".join(parts) or "no latency was recorded", miss if poor else "")
