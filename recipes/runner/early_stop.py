"""Stops a trial once it is certain to break a limit, however its other requests go."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import USER_LATENCIES
from recipes.judge import client
from recipes.load.workloads.calls import Action, Call, Workload
from recipes.load.workloads.load import Load

_ROUNDING = 1e-6  # of a trial's percentiles, in ms
_OF_A_CALL: dict[str, Callable[[Call], float | None]] = {
    "ttft": client.ttft_ms,
    "tpot": client.tpot_ms,
    "e2e": client.e2e_ms,
}


class LimitOutOfReach(Exception):
    """The trial has lost a request, or can no longer meet a limit."""


@dataclass
class _Allowance:
    misses: Callable[[Call], int]  # how many of a completed request's samples break the limit
    left: int


@dataclass(frozen=True)
class WatchedLoad(Load):
    """A load whose trial raises LimitOutOfReach."""

    limits: Sequence[Limit] = ()
    leniency: float = 1.0  # multiplies the samples, for a load that is part of a longer one

    @classmethod
    def of(cls, load: Load, limits: Sequence[Limit], leniency: float = 1.0) -> "WatchedLoad":
        parts = load.cell, load.seed, load.conversations, load.clients, load.background
        return cls(*parts, warm=load.warm, limits=limits, leniency=leniency)

    def workload(self) -> Workload:
        return _Watched(super().workload(), list(self._allowances()))

    def _allowances(self) -> Iterator[_Allowance]:
        if self.background:  # whose latencies count only within a window
            return
        tokens = sum(spec.output_tokens or spec.max_tokens for spec in self._specs())
        for limit in self.limits:
            if (latency := limit.definition.family) in USER_LATENCIES:
                # There may turn out to be fewer samples, of which fewer still may miss.
                samples = tokens if latency == "itl" else self.requests
                left = limit.allowed_misses(round(samples * self.leniency))
                yield _Allowance(miss_counter(latency, limit.value + _ROUNDING), left)
            elif limit.metric == "goodput_share":
                left = int((1 - limit.value) * self.requests + _ROUNDING)
                yield _Allowance(self._misses_slo, left)

    def _misses_slo(self, call: Call) -> int:
        return bool(self.cell.slo and not client.meets_slo(call, self.cell.slo))


def miss_counter(latency: str, limit_ms: float) -> Callable[[Call], int]:
    """Counts a completed request's samples of that latency that are beyond the limit."""
    if latency == "itl":
        return lambda call: int(np.count_nonzero(client.gaps_ms(call) > limit_ms))
    return lambda call: (_OF_A_CALL[latency](call) or 0) > limit_ms


class _Watched:
    def __init__(self, workload: Workload, allowances: list[_Allowance]) -> None:
        self._workload = workload
        self._allowances = allowances
        self.warm = workload.warm

    @property
    def calls(self) -> list[Call]:
        return self._workload.calls

    def start(self) -> list[Action]:
        return self._workload.start()

    def reached(self, call: Call, now: float) -> list[Action]:
        return self._workload.reached(call, now)

    def ended(self, call: Call, now: float) -> list[Action]:
        if not call.served:
            raise LimitOutOfReach
        for allowance in self._allowances:
            allowance.left -= allowance.misses(call)
            if allowance.left < 0:
                raise LimitOutOfReach
        return self._workload.ended(call, now)

    def progress(self) -> float:
        return self._workload.progress()
