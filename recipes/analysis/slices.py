"""Latencies as the engine saw them, for slices of time on its clock."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.lives import RequestLives
from engine_bridge.telemetry.steps import Metrics
from recipes.analysis.quantiles import Samples, distributions, percentiles
from recipes.results.metrics import METRICS, PERCENTILES
from recipes.results.runs import Trial

# TPOT and end-to-end latency are not among these, since one request may span several slices.
MEASURED = ("ttft", "itl", "stall", "decode_step")
_LOSSES = ("rejected", "failed", "oom")

# Gets a slice's arm, the name of a latency, its value in ms, and how many requests had it.
OnLatency = Callable[[str, str, float, int], None]


def is_measured(metric: str) -> bool:
    return metric.startswith(MEASURED) or metric in ("retractions", *_LOSSES)


@dataclass(eq=False)
class Slice:
    """An arm is in force from `start`, and measured from `since` to `end`."""

    arm: str
    repeat: int
    start: float
    since: float
    end: float
    policy: dict[str, Any] | None = None
    problems: list[str] = field(default_factory=list)
    valid: bool = True
    whole: bool = True
    seqs: tuple[int, int] | None = None  # of its first and last measured steps
    counts: Counter[str] = field(default_factory=Counter)
    latencies: dict[str, list[tuple[float, int]]] = field(default_factory=lambda: defaultdict(list))

    def measures(self, moment: float) -> bool:
        return self.since <= moment < self.end

    def trial(self, cell: str, seed: int = 0) -> Trial:
        kept = distributions({name: _in_order(self.latencies[name]) for name in MEASURED})
        found: Metrics = {}
        for name in MEASURED:
            found |= percentiles(name, kept, PERCENTILES)
        if self.whole and (self.seqs or self.counts):  # or its totals would compare with no other's
            stalls = [ms for ms, _ in self.latencies["stall"]]
            found |= {name: self.counts[name] for name in ("requests", "retractions", *_LOSSES)}
            found |= {"stall_steps": len(stalls), "stall_total_ms": sum(stalls)}
        return Trial(
            cell=cell,
            arm=self.arm,
            repeat=self.repeat,
            valid=self.valid,
            problems=self.problems,
            metrics={name: found.get(name) for name in METRICS},
            seed=seed,
            policy=self.policy,
            distributions=kept,
        )


def _in_order(latencies: list[tuple[float, int]]) -> Samples:
    values, times = np.array(sorted(latencies), float).reshape(-1, 2).T
    repeated: Samples = np.repeat(values, times.astype(int))
    return repeated


def _kind(step: StepEvent) -> str:
    return "stall" if step.prefill_tokens else "decode_step"


class Slicer:
    """Feed it a boot's events in order. A step belongs to the slice in which it ends, and a
    request's time to first token to the slice in which it arrived."""

    def __init__(self, on_latency: OnLatency | None = None, ended_kept: int = 0) -> None:
        self.lives = RequestLives(ended_kept)
        self.slices: list[Slice] = []  # those still open, by their start
        self._on_latency = on_latency

    def feed(self, events: Iterable[AnyEvent]) -> None:
        for event in events:
            if type(event) is StepEvent:
                self._on_step(event)
            elif type(event) is RequestEvent:
                self._on_request(event)

    def waiting(self) -> list[tuple[Slice, float]]:
        """The slice and arrival of each request that has no token yet."""
        return [
            (home, life.arrived)
            for life in self.lives.live.values()
            if life.first_token is None and life.arrived is not None
            if (home := self._at(life.arrived))
        ]

    def _at(self, moment: float) -> Slice | None:
        for each in reversed(self.slices):
            if each.start <= moment:
                return each
        return None

    def _on_step(self, step: StepEvent) -> None:
        waits = self.lives.on_step(step)
        if waits.shortened:
            self._shorten(waits.shortened)
        if not (home := self._at(step.time)):
            return
        if home.measures(step.time):
            home.seqs = (home.seqs[0] if home.seqs else step.seq), step.seq
            home.counts["retractions"] += step.retracted
        if waits.decodes_ms is not None:
            self._add(home, step.time, "itl", waits.decodes_ms, step.decode_reqs)
            self._add(home, step.time, _kind(step), step.work_ms)
        for _, gap_ms in waits.resumed:
            self._add(home, step.time, "itl", gap_ms)

    def _shorten(self, step: StepEvent) -> None:
        """Take the next step's launch out of the time that was noted for this one."""
        if step.decode_reqs and (home := self._at(step.time)) and home.measures(step.time):
            times, noted = home.latencies[_kind(step)], (replace(step, lent_ms=None).work_ms, 1)
            for place in reversed(range(len(times))):
                if times[place] == noted:
                    times[place] = step.work_ms, 1
                    break

    def _on_request(self, event: RequestEvent) -> None:
        life = self.lives.on_event(event)
        if event.phase == "first_token" and life.arrived is not None:
            self._add(self._at(life.arrived), life.arrived, "ttft", life.ttft_ms)
        if not (home := self._at(now := event.time)):
            return
        if event.phase == "arrival" and home.measures(now):
            home.counts["requests"] += 1
        elif event.outcome in _LOSSES and home.measures(now):
            home.counts[str(event.outcome)] += 1
        elif event.outcome in ("stop", "length"):
            self._add(home, now, "tpot", life.tpot_ms(now))
            self._add(home, now, "e2e", life.total_ms(now))

    def _add(
        self, home: Slice | None, moment: float, name: str, ms: float | None, times: int = 1
    ) -> None:
        if home is None or ms is None:
            return
        if self._on_latency:
            self._on_latency(home.arm, name, ms, times)
        if home.measures(moment):
            home.latencies[name].append((ms, times))
