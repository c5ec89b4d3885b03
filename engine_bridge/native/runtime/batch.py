"""A plan as flat host arrays, sized by the step's own token count."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.plan import Checkpoint, Lane, Plan, Sampling
from engine_bridge.support.arithmetic import ceil_div

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Draw:
    """One token to sample."""

    seat: int
    sampling: Sampling
    position: int  # that the new token will have
    may_stop: bool  # min_tokens is met
    # Only under a repetition penalty: the lane's own list, which only ever grows. It may still
    # lack the token that is fed at the sampled row.
    seen: list[int] | None


@dataclass(frozen=True, slots=True)
class Batch:
    """Sequences are the decodes, of one row each, and then the prefills. Arrays are contiguous."""

    decodes: int
    tokens: Ints  # [rows]; the executor fills in the first `decodes` from their seats
    positions: Ints  # [rows]
    starts: Ints  # [sequences + 1]; sequence s has rows starts[s] to starts[s + 1]
    contexts: Ints  # [sequences]; its length once this step's rows are in
    # [groups, sequences, pages]. NULL_BLOCK stands behind a window and past the context. A
    # recurrent group's state is in entry 0, and counts as zero where the first position is 0.
    tables: Ints
    sample_rows: Ints  # [draws], ascending
    draws: list[Draw]
    checkpoints: dict[int, Checkpoint]  # by sequence
    copies: list[tuple[int, int]]

    @classmethod
    def of(cls, plan: Plan, layout: CacheLayout) -> "Batch":
        """Shares nothing that the scheduler changes later."""
        decodes = len(plan.decodes)
        lanes = plan.decodes + [prefill.lane for prefill in plan.prefills]
        contexts = [position + 1 for position in plan.positions]
        draws = [_draw(lane, length) for lane, length in zip(plan.decodes, contexts, strict=True)]
        rows = decodes + sum(prefill.count for prefill in plan.prefills)
        tokens, positions = np.zeros((2, rows), np.int32)
        positions[:decodes] = plan.positions
        starts, sample_rows = list(range(decodes + 1)), list(range(decodes))
        checkpoints = {}
        for sequence, prefill in enumerate(plan.prefills, decodes):
            row, end = starts[-1], prefill.start + prefill.count
            tokens[row : row + prefill.count] = prefill.lane.tokens[prefill.start : end]
            positions[row : row + prefill.count] = np.arange(prefill.start, end)
            starts.append(row + prefill.count)
            contexts.append(end)
            if prefill.samples:
                sample_rows.append(starts[-1] - 1)
                draws.append(_draw(prefill.lane, end))
            if prefill.checkpoint:
                checkpoints[sequence] = prefill.checkpoint
        return cls(
            decodes=decodes,
            tokens=tokens,
            positions=positions,
            starts=np.array(starts, np.int32),
            contexts=np.array(contexts, np.int32),
            tables=_tables(lanes, contexts, layout),
            sample_rows=np.array(sample_rows, np.int32),
            draws=draws,
            checkpoints=checkpoints,
            copies=list(plan.copies),
        )


def _draw(lane: Lane, position: int) -> Draw:
    sampling = lane.sampling
    seen = lane.tokens if sampling.repetition_penalty != 1 else None
    may_stop = position - lane.prompt_tokens >= sampling.min_tokens
    return Draw(lane.seat, sampling, position, may_stop, seen)


def _tables(lanes: list[Lane], contexts: list[int], layout: CacheLayout) -> Ints:
    pages = [ceil_div(context, layout.page_tokens) for context in contexts]
    tables = np.zeros((len(layout.groups), len(lanes), max(pages, default=1)), np.int32)
    for sequence, (lane, count) in enumerate(zip(lanes, pages, strict=True)):
        for group, table in enumerate(lane.tables):
            used = table[:count]
            tables[group, sequence, : len(used)] = used
    return tables
