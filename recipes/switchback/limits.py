"""Holds each arm of a switchback to the stated limits, over all of its time so far."""

from collections import Counter
from collections.abc import Iterable, Sequence

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.display import milliseconds, percent
from recipes.results.metrics import METRICS, PERCENTILES
from recipes.results.runs import Check, Verdict
from recipes.results.switchback import CELL
from recipes.results.tuning import Limit

_FEWEST = 20  # fewer samples count as this many, so that two slow ones cannot break a median


class LimitWatch:
    """A limit on p99 is broken once over 1% of the samples lie beyond it, and more than one."""

    def __init__(self, limits: Iterable[Limit], arms: Sequence[str]) -> None:
        self._arms = arms
        self._limits: dict[str, list[tuple[Limit, float]]] = {}  # each with its share to spare
        self._samples: Counter[tuple[str, str]] = Counter()
        self._beyond: Counter[tuple[str, str]] = Counter()
        for limit in limits:
            name, _, level = limit.metric.removesuffix("_ms").rpartition("_")
            if level not in PERCENTILES or name.startswith("injected"):
                raise BadInput(
                    f"a switchback cannot watch {METRICS[limit.metric].label}; limit latencies, "
                    'as in "ITL p99 under 100 ms"'
                )
            self._limits.setdefault(name, []).append((limit, round(1 - PERCENTILES[level], 6)))

    def count(self, arm: str, name: str, ms: float, times: int) -> None:
        for limit, _ in self._limits.get(name, ()):
            self._samples[arm, limit.metric] += times
            self._beyond[arm, limit.metric] += times * (ms > limit.value)

    def checks(self, waits_ms: Sequence[tuple[str, float]]) -> list[Check]:
        """`waits_ms` has the arm and the wait so far of each request that has no token yet."""
        return [
            self._check(arm, limit, spare, waits_ms if name in ("ttft", "e2e") else ())
            for arm in self._arms
            for name, limits in self._limits.items()
            for limit, spare in limits
        ]

    def _check(
        self, arm: str, limit: Limit, spare: float, waits_ms: Sequence[tuple[str, float]]
    ) -> Check:
        overdue = sum(of == arm and ms > limit.value for of, ms in waits_ms)
        samples = self._samples[arm, limit.metric] + overdue
        beyond = self._beyond[arm, limit.metric] + overdue
        verdict: Verdict = "pass" if samples and beyond <= spare * samples else "inconclusive"
        if beyond > max(spare * max(samples, _FEWEST), bool(spare)):
            verdict = "fail"
        expect = f"at most {milliseconds(limit.value)}"
        found = "it was not measured"
        if samples:
            found = f"{beyond:,} of {samples:,} ({percent(beyond / samples)}) were longer"
        return Check(
            cell=CELL,
            arm=arm,
            metric=limit.metric,
            expect=expect,
            verdict=verdict,
            reason=f"{METRICS[limit.metric].label}, expected {expect}: {found}",
        )
