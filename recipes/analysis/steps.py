"""Metrics from step records."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine_bridge.protocol.events import StepEvent
from recipes.analysis.quantiles import Samples, distributions, percentiles, ratio
from recipes.results.metrics import METRICS, STEP_METRICS
from recipes.results.runs import ClassTime, Distribution, Metrics, StallShape, StepProfile, Trial

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class StepTable:
    """Steps by column. What was not measured is NaN."""

    started_at: Samples
    duration_ms: Samples
    schedule_ms: Samples
    replica: Samples
    decode_reqs: Samples
    prefill_reqs: Samples
    prefill_tokens: Samples
    cached_tokens: Samples
    running: Samples
    retracted: Samples
    contended: Samples
    memory_bytes: Samples

    @classmethod
    def columns(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def of(cls, steps: Sequence[StepEvent]) -> Self:
        return cls(*(np.array(list(map(attrgetter(name), steps)), float) for name in cls.columns()))

    @classmethod
    def of_rows(cls, rows: Sequence[Sequence[float | None]]) -> Self:
        return cls(*np.array(rows, float).reshape(-1, len(fields(cls))).T)

    @property
    def prefills(self) -> Mask:
        return self.prefill_tokens > 0

    @property
    def decodes(self) -> Mask:
        return self.decode_reqs > 0

    @property
    def stalls(self) -> Mask:
        return self.prefills & self.decodes

    def distributions(self) -> dict[str, Distribution]:
        times = self.duration_ms
        return distributions({"stall": times[self.stalls], "decode_step": times[~self.prefills]})

    def metrics(self) -> Metrics:
        if not len(self.duration_ms):
            return dict.fromkeys(STEP_METRICS)
        times, found, contended = self.duration_ms, self.distributions(), self.contended > 0
        seconds = times / 1000 / len(np.unique(self.replica))  # replicas run side by side
        return {
            "steps": len(times),
            "decode_only_steps": int((~self.prefills).sum()),
            "prefill_steps": int(self.prefills.sum()),
            "copacked_steps": _whole(np.clip(self.prefill_reqs - 1, 0, 1).sum()),
            "contended_steps": _whole(self.contended.sum()),
            "stall_steps": int(self.stalls.sum()),
            "stall_total_ms": float(times[self.stalls].sum()),
            **percentiles("stall", found, ("p50", "p99", "max")),
            **percentiles("decode_step", found, ("p50", "p99")),
            "schedule_p99_ms": _measured(np.quantile(self.schedule_ms, 0.99)),
            "prefill_tokens_per_s": ratio(
                self.prefill_tokens.sum(), seconds[self.prefills | contended].sum()
            ),
            "decode_tokens_per_s": ratio(self.decode_reqs.sum(), seconds[self.decodes].sum()),
            "prefill_share": ratio(times[contended & self.prefills].sum(), times[contended].sum()),
            "retractions": _whole(self.retracted.sum()),
            "cached_tokens": _whole(self.cached_tokens.sum()),
            "peak_running": _whole(self.running.max()),
            "peak_memory_bytes": _whole(np.fmax.reduce(self.memory_bytes)),
        }

    def profile(self) -> StepProfile | None:
        if not len(self.duration_ms):
            return None
        starts = self.started_at * 1000
        ends = starts + self.duration_ms
        replicas = [self.replica == replica for replica in np.unique(self.replica)]
        decode, prefill, stall = (
            ClassTime(int(mask.sum()), float(self.duration_ms[mask].sum()))
            for mask in (~self.prefills, self.prefills & ~self.decodes, self.stalls)
        )
        return StepProfile(
            wall_ms=float(sum(ends[own].max() - starts[own].min() for own in replicas)),
            decode=decode,
            prefill=prefill,
            stall=stall,
            stalls=self._shapes(),
        )

    def _shapes(self) -> list[StallShape]:
        stalls = self.stalls
        sizes = 2 ** np.ceil(np.log2(self.prefill_tokens[stalls]))
        prompts, times = self.prefill_reqs[stalls], self.duration_ms[stalls]
        shapes = []
        for size in np.unique(sizes):
            for count in np.unique(prompts[sizes == size]):
                alike = times[(sizes == size) & (prompts == count)]
                shapes.append(
                    StallShape(
                        prompt_tokens=int(size),
                        prompts=int(count),
                        steps=len(alike),
                        total_ms=float(alike.sum()),
                        max_ms=float(alike.max()),
                    )
                )
        return shapes


def steps_trial(table: StepTable, *, cell: str, arm: str) -> Trial:
    """Bare steps, such as a recording's, in the form that reports and comparisons take."""
    return Trial(
        cell=cell,
        arm=arm,
        repeat=0,
        metrics=dict.fromkeys(METRICS) | table.metrics(),
        distributions=table.distributions(),
        profile=table.profile(),
    )


def _measured(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _whole(value: float) -> int | None:
    return None if np.isnan(value) else int(value)
