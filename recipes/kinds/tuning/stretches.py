"""Finds the stretch of a trace that is heaviest in work, and that in which a limit breaks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import USER_LATENCIES
from engine_bridge.telemetry.window import Metrics
from recipes.judge.observation import Observation
from recipes.load.datasets.rows import Trace
from recipes.load.schema import TraceCell
from recipes.results.capacity import Misses
from recipes.runner.early_stop import miss_counter

Floats = NDArray[np.float64]

# Work is counted in prompt tokens. These are rough ratios of an 8B model on a GPU, and they only
# choose where to look first.
_ATTENTION_DOUBLES_AT = 28_000  # tokens of prompt
_CONTEXT_PER_TOKEN = 400  # a decode reads this many tokens of context in one prompt token's time
_USUAL_WAIT_S = 2.0
_HALVINGS = 30


class Stretch(NamedTuple):
    cell: TraceCell
    waiting_share: float  # of the time that all of the cell's requests would spend in a queue


def heaviest(cell: TraceCell, trace: Trace, count: int) -> Stretch:
    """The `count` requests in a row that would queue longest, out of the cell's part of `trace`."""
    numbered = replace(trace, lines=np.arange(len(trace)))
    part = numbered.window(cell.since, cell.until, cell.count)
    if count >= len(part):
        return Stretch(cell.model_copy(update={"count": len(part)}), 1.0)
    assert trace.at_us is not None and part.at_us is not None
    waited = np.concatenate([[0], np.cumsum(_waits(part.at_us / 1e6 / cell.speed, _work(part)))])
    sums = waited[count:] - waited[:-count]
    # Of stretches that hold the same burst, the middle one has the traffic on both sides of it.
    best = np.flatnonzero(sums >= sums.max() * 0.999)
    start = best[len(best) // 2]
    since = f"{trace.at_us[part.lines[start]] / 1e6:.6f}"
    share = float(sums[start] / waited[-1]) if waited[-1] else 0.0
    return Stretch(cell.model_copy(update={"since": since, "count": count}), share)


def _work(trace: Trace) -> Floats:
    prompts = trace.prompt_tokens.astype(np.float64)
    new = np.maximum(prompts - _reused(trace), 1)
    reading = trace.output_tokens * (1 + prompts / _CONTEXT_PER_TOKEN)
    return np.asarray(new * (1 + prompts / _ATTENTION_DOUBLES_AT) + reading, np.float64)


def _reused(trace: Trace) -> Floats:
    """Each prompt's tokens that an earlier prompt had."""
    reused = np.zeros(len(trace))
    seen: set[int] = set()
    for row, blocks in enumerate(trace.block_ids):
        reused[row] = len(seen.intersection(blocks)) * trace.block_tokens
        seen.update(blocks)
    return reused if trace.cached_tokens is None else np.maximum(reused, trace.cached_tokens)


def _waits(at_s: Floats, work: Floats) -> Floats:
    """Each request's wait at a server that is just fast enough to keep the p99 at the usual limit.

    At that speed a short burst shows beside a long busy hour, as it does in a sized deployment.
    """
    before = np.cumsum(work) - work

    def waits(work_per_s: float) -> Floats:  # Lindley's recursion
        behind = before / work_per_s - at_s
        return behind - np.minimum.accumulate(behind)

    slow, fast = work.sum() / max(at_s[-1], _USUAL_WAIT_S), work.sum() / _USUAL_WAIT_S
    for _ in range(_HALVINGS):
        middle = float(np.sqrt(slow * fast))
        keeps_limit = np.quantile(waits(middle), 0.99) <= _USUAL_WAIT_S
        slow, fast = (slow, middle) if keeps_limit else (middle, fast)
    return waits(slow)


def thickest_misses(
    observed: Observation, metrics: Metrics, limits: Sequence[Limit]
) -> Misses | None:
    """Where a trace's trial missed the latency limit that it broke most, if it broke any."""
    cell = observed.cell
    broken = [e for e in limits if e.definition.family in USER_LATENCIES and not e.is_met(metrics)]
    if not broken or not isinstance(cell, TraceCell):
        return None
    limit = max(broken, key=lambda each: each.usage(metrics))
    count = miss_counter(limit.definition.family or "", limit.value)
    calls = sorted(observed.calls, key=lambda call: call.due)
    misses = np.array([count(call) if call.ending == "completed" else 1 for call in calls], float)
    if not misses.any():
        return None
    # The run of requests whose misses exceed the mean by most, as in Kadane's algorithm.
    excess = np.concatenate([[0], np.cumsum(misses - misses.mean() * (1 - 1e-9))])
    stop = int(np.argmax(excess - np.minimum.accumulate(excess)))
    start = int(np.argmin(excess[:stop]))
    return Misses(
        metric=limit.metric,
        since_s=calls[start].due * cell.speed,
        until_s=calls[stop - 1].due * cell.speed,
        requests=stop - start,
        share=float(misses[start:stop].sum() / misses.sum()),
    )
