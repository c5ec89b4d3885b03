"""The scheduler's plan for a step, as flat and unpadded host arrays for the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from engine_bridge.step.guide import Mask, Masks
from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.plan import Checkpoint, Plan, Span, kept_count
from engine_bridge.step.request import Logprobs, Request, Sampling, Token
from engine_bridge.support.arithmetic import ceil_div

Ints = NDArray[np.int32]

_GREEDY = Sampling()


class Draw(Struct, frozen=True, gc=False):
    """One row of logits to sample, with its sampling parameters.

    Under speculative decoding a decode has a draw for each row, which assumes that the drafts up to
    that row were accepted. So penalties and masks see the same tokens as they would without drafts.
    """

    slot: int
    sampling: Sampling
    position: int  # of the new token
    may_stop: bool  # min_tokens is met, or is left to a grammar's masks
    # Only under a penalty: the request's own token list, which only grows. Under
    # async scheduling it may still lack the token that is fed at the decode's first row.
    seen: list[int] | None
    depth: int = 0  # how many draft tokens it assumes were accepted
    prompt_tokens: int = 0  # how much of `seen` is the prompt
    logprobs: int | None = None  # how many of the likeliest tokens to report
    known: int | None = None  # for a prompt logprob: the prompt's token, so nothing is sampled


@dataclass(frozen=True, slots=True)
class Batch:
    """A step's model inputs, with the decodes before the prefills. Arrays are contiguous.

    A decode has one row, and one for each draft. Those `decode_rows` rows are also the first draws.
    """

    decodes: int
    decode_rows: int
    tokens: Ints  # [rows]; the executor feeds each decode its batch slot's last token
    positions: Ints  # [rows]
    starts: Ints  # [sequences + 1]; sequence s has rows starts[s] to starts[s + 1]
    contexts: Ints  # [sequences]; each one's length once this step's rows are in
    # [groups, sequences, pages]. NULL_BLOCK stands behind a window and past the context. A
    # recurrent group's state is in entry 0, and counts as zero where the first position is 0.
    tables: Ints
    sample_rows: Ints  # [draws], ascending
    draws: list[Draw]
    slots: list[int]  # by sequence
    drafts: dict[int, Sequence[int]]  # by sequence
    checkpoints: dict[int, Checkpoint]  # by sequence
    copies: list[tuple[int, int]]

    @classmethod
    def of(cls, plan: Plan, layout: CacheLayout) -> "Batch":
        """A plan as a batch. It copies the tables and positions, which the scheduler changes."""
        spans, decodes = plan.spans, plan.decodes
        contexts = [span.start + span.count for span in spans]
        starts = [0, *accumulate(span.count for span in spans)]
        decode_rows = starts[decodes]
        draws = [
            _draw(span.request, span.start + 1 + depth, depth)
            for span in spans[:decodes]
            for depth in range(span.count)
        ]
        sample_rows = list(range(decode_rows))
        tokens, positions = np.zeros((2, starts[-1]), np.int32)
        positions[:decode_rows] = [draw.position - 1 for draw in draws]
        drafts = {sequence: span.drafts for sequence, span in enumerate(spans) if span.drafts}
        for sequence, own in drafts.items():
            tokens[starts[sequence] + 1 : starts[sequence + 1]] = own
        checkpoints = {}
        for sequence, span in enumerate(plan.prefills, decodes):
            rows, end = slice(starts[sequence], starts[sequence + 1]), contexts[sequence]
            tokens[rows] = span.request.tokens[span.start : end]
            positions[rows] = np.arange(span.start, end)
            for position in span.scored:
                draws.append(_prompt_logprob_draw(span.request, position + 1))
                sample_rows.append(rows.start + position - span.start)
            if span.samples:
                draws.append(_draw(span.request, end, 0))
                sample_rows.append(rows.stop - 1)
            if span.checkpoint:
                checkpoints[sequence] = span.checkpoint
        return cls(
            decodes=decodes,
            decode_rows=decode_rows,
            tokens=tokens,
            positions=positions,
            starts=np.array(starts, np.int32),
            contexts=np.array(contexts, np.int32),
            tables=_tables(spans, contexts, layout),
            sample_rows=np.array(sample_rows, np.int32),
            draws=draws,
            slots=[span.request.slot for span in spans],
            drafts=drafts,
            checkpoints=checkpoints,
            copies=list(plan.copies),
        )

    def feed(self, tokens: Sequence[int]) -> None:
        """Fill in each decode's first token."""
        self.tokens[self.starts[: self.decodes]] = tokens

    def by_draw(self, masks: Masks | None) -> dict[int, Mask]:
        """Re-key the grammar masks from span index to draw index."""
        by_draw: dict[int, Mask] = {}
        for sequence, own in (masks or {}).items():
            first = int(self.starts[sequence])
            if sequence >= self.decodes:
                first = int(self.sample_rows.searchsorted(self.starts[sequence + 1] - 1))
            by_draw.update(enumerate(own, first))
        return by_draw

    def by_sequence(
        self, drawn: Sequence[int], logprobs: Mapping[int, Logprobs] | None = None
    ) -> list[Sequence[Token]]:
        """The tokens that each sequence yielded, given the token of each draw."""
        tokens = list(map(Token, drawn))
        at_row = dict(zip(self.sample_rows.tolist(), tokens, strict=True))
        for index, own in (logprobs or {}).items():
            if self.draws[index].known is None:
                tokens[index] = at_row[self.sample_rows[index]] = Token(drawn[index], own)
            else:
                del at_row[self.sample_rows[index]]
        last_rows = (self.starts[1:] - 1).tolist()
        yielded: list[Sequence[Token]]
        yielded = [(at_row[row],) if row in at_row else () for row in last_rows]
        for sequence, drafts in self.drafts.items():
            rows = slice(self.starts[sequence], self.starts[sequence + 1])
            yielded[sequence] = tokens[rows][: kept_count(drawn[rows], drafts)]
        return yielded

    def scores(self, logprobs: Mapping[int, Logprobs]) -> dict[int, list[Logprobs]]:
        """Prompt logprobs by sequence index, given the logprobs by draw index, in order."""
        scores: dict[int, list[Logprobs]] = {}
        for index, own in logprobs.items():
            if self.draws[index].known is not None:
                sequence = int(self.starts.searchsorted(self.sample_rows[index], "right")) - 1
                scores.setdefault(sequence, []).append(own)
        return scores


def _draw(request: Request, position: int, depth: int) -> Draw:
    sampling, prompt = request.given.sampling, request.prompt_tokens
    penalised = (
        sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    )
    seen = request.tokens if penalised else None
    may_stop = position - prompt >= sampling.min_tokens or request.guide is not None
    return Draw(request.slot, sampling, position, may_stop, seen, depth, prompt, sampling.logprobs)


def _prompt_logprob_draw(request: Request, position: int) -> Draw:
    """A draw that samples nothing, and reports the logprob of the prompt token at `position`."""
    count, token = request.given.sampling.prompt_logprobs, request.tokens[position]
    return Draw(request.slot, _GREEDY, position, True, None, logprobs=count, known=token)


def _tables(spans: list[Span], contexts: list[int], layout: CacheLayout) -> Ints:
    pages = [ceil_div(context, layout.page_tokens) for context in contexts]
    tables = np.zeros((len(layout.groups), len(spans), max(pages, default=1)), np.int32)
    for sequence, (span, count) in enumerate(zip(spans, pages, strict=True)):
        for group, table in enumerate(span.request.tables):
            used = table[:count]
            tables[group, sequence, : len(used)] = used
    return tables
