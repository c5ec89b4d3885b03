"""A plan as flat host arrays, sized by the step's own token count."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.plan import Checkpoint, Plan, Span
from engine_bridge.step.request import Request, Sampling, Token
from engine_bridge.support.arithmetic import ceil_div

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Draw:
    """One token to sample."""

    seat: int
    sampling: Sampling
    position: int  # of the new token
    may_stop: bool  # min_tokens is met
    # Only under a repetition penalty: the request's own token list, which only grows. Under
    # overlap it may still lack the token that is fed at the sampled row.
    seen: list[int] | None


@dataclass(frozen=True, slots=True)
class Batch:
    """Sequences are the decodes, of one row each, and then the prefills. Arrays are contiguous."""

    decodes: int
    tokens: Ints  # [rows]; the executor fills in the first `decodes` from their seats
    positions: Ints  # [rows]
    starts: Ints  # [sequences + 1]; sequence s has rows starts[s] to starts[s + 1]
    contexts: Ints  # [sequences]; each one's length once this step's rows are in
    # [groups, sequences, pages]. NULL_BLOCK stands behind a window and past the context. A
    # recurrent group's state is in entry 0, and counts as zero where the first position is 0.
    tables: Ints
    sample_rows: Ints  # [draws], ascending
    draws: list[Draw]
    checkpoints: dict[int, Checkpoint]  # by sequence
    copies: list[tuple[int, int]]

    @classmethod
    def of(cls, plan: Plan, layout: CacheLayout) -> "Batch":
        """The batch shares no table or position that the scheduler changes later."""
        spans, decodes = plan.spans, plan.decodes
        contexts = [span.start + span.count for span in spans]
        starts = [0, *accumulate(span.count for span in spans)]
        sampled = [sequence for sequence, span in enumerate(spans) if span.samples]
        tokens, positions = np.zeros((2, starts[-1]), np.int32)
        positions[:decodes] = [span.start for span in spans[:decodes]]
        checkpoints = {}
        for sequence, span in enumerate(plan.prefills, decodes):
            rows, end = slice(starts[sequence], starts[sequence + 1]), contexts[sequence]
            tokens[rows] = span.request.tokens[span.start : end]
            positions[rows] = np.arange(span.start, end)
            if span.checkpoint:
                checkpoints[sequence] = span.checkpoint
        return cls(
            decodes=decodes,
            tokens=tokens,
            positions=positions,
            starts=np.array(starts, np.int32),
            contexts=np.array(contexts, np.int32),
            tables=_tables(spans, contexts, layout),
            sample_rows=np.array([starts[sequence + 1] - 1 for sequence in sampled], np.int32),
            draws=[_draw(spans[sequence].request, contexts[sequence]) for sequence in sampled],
            checkpoints=checkpoints,
            copies=list(plan.copies),
        )

    def by_sequence(self, drawn: Sequence[int]) -> list[Sequence[Token]]:
        """The tokens that each sequence yielded, given the token of each draw."""
        at_row = dict(zip(self.sample_rows.tolist(), drawn, strict=True))
        last_rows = (self.starts[1:] - 1).tolist()
        return [(Token(at_row[row]),) if row in at_row else () for row in last_rows]


def _draw(request: Request, position: int) -> Draw:
    sampling = request.given.sampling
    seen = request.tokens if sampling.repetition_penalty != 1 else None
    may_stop = position - request.prompt_tokens >= sampling.min_tokens
    return Draw(request.seat, sampling, position, may_stop, seen)


def _tables(spans: list[Span], contexts: list[int], layout: CacheLayout) -> Ints:
    pages = [ceil_div(context, layout.page_tokens) for context in contexts]
    tables = np.zeros((len(layout.groups), len(spans), max(pages, default=1)), np.int32)
    for sequence, (span, count) in enumerate(zip(spans, pages, strict=True)):
        for group, table in enumerate(span.request.tables):
            used = table[:count]
            tables[group, sequence, : len(used)] = used
    return tables
