"""A summary of a stretch of time. Summaries merge, and merging keeps the spikes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_bridge.protocol.events import COMPLETED, StepEvent
from engine_bridge.telemetry.histogram import Histogram
from engine_bridge.telemetry.lives import RequestLife
from engine_bridge.telemetry.steps import StepSums, mask_bound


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
class TimeBucket:
    """All that happened in a stretch of time. A step that crosses buckets is shared by them."""

    sums: StepSums = field(default_factory=StepSums)
    longest: StepEvent | None = None
    longest_stall: StepEvent | None = None
    longest_masked: StepEvent | None = None  # of those whose masks took longer than the model
    class_ms: dict[str, float] = field(default_factory=dict)
    reason_ms: dict[str, float] = field(default_factory=dict)  # contended time, by budget reason
    target_share: float | None = None
    outcomes: dict[str, float] = field(default_factory=dict)
    occupancy: Occupancy = field(default_factory=Occupancy)  # each figure's peak
    ttft: Histogram = field(default_factory=Histogram)
    itl: Histogram = field(default_factory=Histogram)
    tpot: Histogram = field(default_factory=Histogram)  # this and e2e, of requests that completed
    e2e: Histogram = field(default_factory=Histogram)
    behind_long_ms: float = 0.0  # that short prompts, admitted in this time, waited for long ones

    @classmethod
    def of(cls, parts: Iterable["TimeBucket | None"]) -> "TimeBucket":
        whole = cls()
        for part in parts:
            if part is not None:
                whole.merge(part)
        return whole

    def add_step(self, step: StepEvent, part: float) -> None:
        self.add_time(step, part)
        self.longest = _longer(self.longest, step)
        if mask_bound(step):
            self.longest_masked = _longer(self.longest_masked, step)
        elif step.prefill_tokens and step.decode_reqs:
            self.longest_stall = _longer(self.longest_stall, step)

    def add_time(self, step: StepEvent, part: float) -> None:
        """A negative part takes back what was added."""
        kind, ms = step.step_class, step.duration_ms * part
        self.class_ms[kind] = self.class_ms.get(kind, 0.0) + ms
        self.sums.measure(step, part)
        if step.contended:
            self.reason_ms[step.reason] = self.reason_ms.get(step.reason, 0.0) + ms
            self.target_share = step.target_share

    def swap_longest(self, step: StepEvent, other: StepEvent) -> None:
        for name in ("longest", "longest_stall", "longest_masked"):
            if getattr(self, name) is step:
                setattr(self, name, other)

    def add_ending(self, request: RequestLife) -> None:
        outcome = request.state
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1
        for latencies, ms in ((self.tpot, request.tpot_ms(0)), (self.e2e, request.total_ms(0))):
            if ms is not None and outcome in COMPLETED:
                latencies.add(ms)

    def merge(self, other: "TimeBucket") -> None:
        self.sums += other.sums
        self.longest = _longer(self.longest, other.longest)
        self.longest_stall = _longer(self.longest_stall, other.longest_stall)
        self.longest_masked = _longer(self.longest_masked, other.longest_masked)
        _add_counts(self.class_ms, other.class_ms)
        _add_counts(self.outcomes, other.outcomes)
        if other.reason_ms:
            _add_counts(self.reason_ms, other.reason_ms)
            self.target_share = other.target_share
        self.occupancy = self.occupancy.peak_with(other.occupancy)
        self.ttft.merge(other.ttft)
        self.itl.merge(other.itl)
        if other.outcomes:
            self.tpot.merge(other.tpot)
            self.e2e.merge(other.e2e)
        self.behind_long_ms += other.behind_long_ms


def _longer(a: StepEvent | None, b: StepEvent | None) -> StepEvent | None:
    return a if b is None or (a is not None and a.duration_ms >= b.duration_ms) else b


def _add_counts(into: dict[str, float], more: dict[str, float]) -> None:
    for key, value in more.items():
        into[key] = into.get(key, 0.0) + value
