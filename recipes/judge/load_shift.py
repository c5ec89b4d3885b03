"""Load that moved between a switchback's arms. A least-loaded balancer sends less to a server that
the change slows, and the change then looks better than it would on every server."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from engine_bridge.telemetry.metrics import METRICS
from recipes.judge.comparisons import Pairing
from recipes.judge.deciders import COUNTS_FROM
from recipes.judge.intervals import Estimate, level
from recipes.results.runs import Trial
from recipes.results.switchback import Switchback

_SURE_TAIL = 0.005  # chance alone should seldom withhold advice
# A latency is taken to grow at most as this power of the load, as a queue's wait does on a server
# that is busy two thirds of the time.
_ELASTICITY = 3
_LEAST_SHARE = 0.01  # of the baseline's load, for an arm that got none


def load_shift(pairing: Pairing) -> Estimate | None:
    """The change in arrivals from the baseline to the arm, as a fraction. None without any."""
    extra: dict[int | None, int] = defaultdict(int)
    total = 0
    for old, new in pairing.pairs:
        if old.arrivals is not None and new.arrivals is not None:
            extra[old.period] += new.arrivals - old.arrivals
            total += old.arrivals
    return level([each * len(extra) / total for each in extra.values()]) if total else None


def sure_shift(pairing: Pairing) -> float | None:
    """The change in arrivals, if it is more than chance and large enough to matter."""
    if not (shift := load_shift(pairing)):
        return None
    low, high = dataclasses.replace(shift, tail=_SURE_TAIL).interval or (-math.inf, math.inf)
    return shift.value if (low > 0 or high < 0) and abs(shift.value) >= COUNTS_FROM else None


def unshifted(trials: Sequence[Trial], plan: Switchback, shift: float) -> list[Trial]:
    """The slices, with all that the shift may have done to the change's latencies taken back."""
    factor = max(1 + shift, _LEAST_SHARE) ** -_ELASTICITY

    def evened(trial: Trial) -> Trial:
        latencies = {
            name: value * factor
            for name, value in trial.metrics.items()
            if value is not None and METRICS[name].unit == "ms"
        }
        return replace(trial, metrics=trial.metrics | latencies)

    return [evened(trial) if trial.arm == plan.arms[1] else trial for trial in trials]
