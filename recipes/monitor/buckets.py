"""A summary of a stretch of time. Summaries merge, and merging keeps the spikes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_bridge.protocol.events import StepEvent

_BINS_PER_E = 50  # so a percentile is right to within 1%
_SMALLEST_MS = 1e-3


class Occupancy(NamedTuple):
    """What an engine holds at one moment. None is what the server does not report."""

    running: int | None = None
    waiting: int | None = None
    kv_use: float | None = None  # 0 to 1

    def peak_with(self, other: "Occupancy") -> "Occupancy":
        return Occupancy(*map(_larger, self, other))  # type: ignore[arg-type]


def _larger(a: float | None, b: float | None) -> float | None:
    return a if b is None else b if a is None or b > a else a


@dataclass(slots=True)
class Latencies:
    """A histogram with the exact maximum."""

    count: int = 0
    longest: float | None = None
    bins: dict[int, int] = field(default_factory=dict)

    def add(self, ms: float, times: int = 1) -> None:
        index = round(math.log(max(ms, _SMALLEST_MS)) * _BINS_PER_E)
        self.bins[index] = self.bins.get(index, 0) + times
        self.count += times
        if self.longest is None or ms > self.longest:
            self.longest = ms

    def merge(self, other: "Latencies") -> None:
        if other.count:
            self.count += other.count
            self.longest = _larger(self.longest, other.longest)
            for index, times in other.bins.items():
                self.bins[index] = self.bins.get(index, 0) + times

    def percentile(self, fraction: float) -> float | None:
        if self.longest is None:
            return None
        rank = fraction * self.count
        for index in sorted(self.bins):
            rank -= self.bins[index]
            if rank <= 0:
                return min(math.exp(index / _BINS_PER_E), self.longest)
        return self.longest


@dataclass(slots=True)
class TimeBucket:
    """A step that crosses buckets gives each its part of the time and tokens."""

    steps: int = 0
    longest: StepEvent | None = None
    longest_stall: StepEvent | None = None
    class_ms: dict[str, float] = field(default_factory=dict)
    reason_ms: dict[str, float] = field(default_factory=dict)  # of contended steps
    contended_prefill_ms: float = 0.0
    target_share: float | None = None
    output_tokens: float = 0.0
    prefill_tokens: float = 0.0
    cached_tokens: float = 0.0
    retractions: int = 0
    outcomes: dict[str, float] = field(default_factory=dict)
    load: Occupancy = field(default_factory=Occupancy)  # the peak of each
    ttft: Latencies = field(default_factory=Latencies)
    itl: Latencies = field(default_factory=Latencies)

    @classmethod
    def of(cls, parts: Iterable["TimeBucket | None"]) -> "TimeBucket":
        whole = cls()
        for part in parts:
            if part is not None:
                whole.merge(part)
        return whole

    def add_step(self, step: StepEvent, part: float) -> None:
        kind, ms = step.step_class, step.duration_ms * part
        self.class_ms[kind] = self.class_ms.get(kind, 0.0) + ms
        self.output_tokens += step.output_tokens * part
        self.prefill_tokens += step.prefill_tokens * part
        self.cached_tokens += step.cached_tokens * part
        self.longest = _longer(self.longest, step)
        if kind == "stall":
            self.longest_stall = _longer(self.longest_stall, step)
        if step.contended:
            self.reason_ms[step.reason] = self.reason_ms.get(step.reason, 0.0) + ms
            self.contended_prefill_ms += ms if step.prefill_tokens else 0.0
            self.target_share = step.target_share

    def merge(self, other: "TimeBucket") -> None:
        self.steps += other.steps
        self.longest = _longer(self.longest, other.longest)
        self.longest_stall = _longer(self.longest_stall, other.longest_stall)
        _add_counts(self.class_ms, other.class_ms)
        _add_counts(self.outcomes, other.outcomes)
        if other.reason_ms:
            _add_counts(self.reason_ms, other.reason_ms)
            self.contended_prefill_ms += other.contended_prefill_ms
            self.target_share = other.target_share
        self.output_tokens += other.output_tokens
        self.prefill_tokens += other.prefill_tokens
        self.cached_tokens += other.cached_tokens
        self.retractions += other.retractions
        self.load = self.load.peak_with(other.load)
        self.ttft.merge(other.ttft)
        self.itl.merge(other.itl)

    @property
    def contended_ms(self) -> float:
        return sum(self.reason_ms.values())

    @property
    def prefill_share(self) -> float | None:
        contended = self.contended_ms
        return self.contended_prefill_ms / contended if contended else None

    @property
    def cache_hit_rate(self) -> float | None:
        prompt = self.cached_tokens + self.prefill_tokens
        return self.cached_tokens / prompt if prompt else None


def _longer(a: StepEvent | None, b: StepEvent | None) -> StepEvent | None:
    return a if b is None or (a is not None and a.duration_ms >= b.duration_ms) else b


def _add_counts(into: dict[str, float], more: dict[str, float]) -> None:
    for key, value in more.items():
        into[key] = into.get(key, 0.0) + value
