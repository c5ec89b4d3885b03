"""The traffic that is sized: all of it, and the heavy stretches on which searches are quick."""

from dataclasses import dataclass
from typing import Self

from engine_bridge.protocol.errors import BadInput
from recipes.kinds.tuning.prediction import Predictor
from recipes.kinds.tuning.stretches import heaviest
from recipes.kinds.tuning.traffic import MOST_REQUESTS
from recipes.load.datasets.rows import Trace
from recipes.load.schema import Cell, TraceCell

MOST_CHECKED = 100_000  # requests of a trace. A simulation of these holds about a gigabyte
SEARCHED = 300  # requests on which policies are compared


@dataclass(frozen=True)
class SizedTraffic:
    whole: Cell  # at the offered rate, if there is one
    stretch: Cell  # the heaviest MOST_REQUESTS of it, on which rates and counts are searched
    sample: Cell  # a shorter one, on which policies are searched
    requests: int
    offered_qps: float | None
    # How many times its own allowance of slow requests the stretch may have, since a percentile is
    # taken over the whole.
    leniency: float
    is_history: bool  # a trace at its own times, or a multiple of them
    trace_qps: float | None  # the offered rate, if the arrivals are a trace's own

    @classmethod
    def of(cls, cell: Cell, predictor: Predictor, qps: float | None, speed: float | None) -> Self:
        load = predictor.loads.of(cell, predictor.seed)
        requests = load.requests
        rows = len(load.source) if isinstance(load.source, Trace) else 0
        own = predictor.offered_qps(cell)
        if speed and not own:
            raise BadInput(f"cell {cell.name!r} has no rate for --speed to multiply; give --qps")
        offered = qps or (own and own * (speed or 1))
        whole = predictor.at_rate(cell)(offered) if offered else cell
        timed = isinstance(cell, TraceCell) and bool(own) and not cell.qps
        stretch, sample, leniency = whole, whole, 1.0
        if timed and isinstance(whole, TraceCell) and rows > SEARCHED:
            trace = predictor.loads.trace(whole)
            sample = heaviest(whole, trace, SEARCHED).cell
            if rows > MOST_REQUESTS:
                stretch, waiting_share = heaviest(whole, trace, MOST_REQUESTS)
                leniency = max(1.0, waiting_share * rows / MOST_REQUESTS)
        elif min(rows or requests, whole.count or requests) > SEARCHED:
            sample = whole.model_copy(update={"count": SEARCHED})
            stretch = whole.model_copy(update={"count": MOST_REQUESTS})
            stretch = stretch if rows > MOST_REQUESTS else whole
        is_history, trace_qps = timed and not qps, offered if timed else None
        return cls(whole, stretch, sample, requests, offered, leniency, is_history, trace_qps)

    def longer_than(self, context: int, predictor: Predictor) -> int:
        """How many of a trace's requests a context of that many tokens would cut."""
        if not isinstance(cell := self.whole, TraceCell):
            return 0
        rows = predictor.loads.trace(cell).window(cell.since, cell.until, cell.count)
        return int(((rows.prompt_tokens + rows.max_tokens) * cell.scale > context).sum())

    @property
    def is_long(self) -> bool:
        return self.stretch != self.whole
