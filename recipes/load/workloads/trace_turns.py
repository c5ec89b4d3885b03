"""Turns a trace's rows into conversations whose prompts share what the trace says they shared."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from recipes.load.datasets.rows import BYTES_PER_TOKEN, Message, Trace, TraceRow, estimated_tokens
from recipes.load.schema.cells import TraceCell
from recipes.load.workloads.draws import Stream
from recipes.load.workloads.load import with_prefix
from recipes.load.workloads.machines import Conversation
from recipes.load.workloads.prompts import Blocks, Filler, Piece, RequestSpec, SyntheticPiece
from recipes.load.workloads.recorded_prompts import Placed, RecordedPrompts

_RECENT_PROMPTS = 64
_MOST_PIECES = 256  # of a prompt that others may repeat, which bounds the time to draw one


def trace_conversations(
    rows: Sequence[TraceRow], trace: Trace, cell: TraceCell, seed: int
) -> list[Conversation]:
    """A conversation for each session, and for each row that is in none."""
    # Seeded by place and not by line, so that a title or a blank row changes no prompt.
    sessions: dict[int, list[int]] = {}
    for place, row in enumerate(rows):
        sessions.setdefault(-1 - place if row.session is None else row.session, []).append(place)
    turns, origin = _Turns(trace, cell, seed), rows[0].at_s or 0.0
    conversations = []
    for start, *later in sessions.values():
        first = rows[start]
        specs = [turns.opening(first, start)]
        for before, place in zip([start, *later], later, strict=False):
            specs.append(turns.later(rows[place], place, rows[before], first))
        for turn in range(1, cell.turns):
            more = Filler((seed, Stream.PROMPT, start, turn), first.prompt_tokens)
            specs.append(_spec(first, (more,)))
        at_s = None if first.at_s is None else (first.at_s - origin) / cell.speed
        conversations.append(Conversation(tuple(specs), at_s))
    return conversations


def warm_prompts(
    rows: Sequence[TraceRow], trace: Trace, cell: TraceCell, seed: int
) -> list[RequestSpec]:
    """The prefixes that a recording's rows found cached, from before the first of them."""
    if trace.prefixes is None:
        return []
    sent = (Placed(row.node) for row in rows if row.node is not None)
    return RecordedPrompts(trace.prefixes, seed, cell.scale).warm(sent)


def text_prefix(shared: int, seed: int) -> tuple[Piece, ...]:
    return (Filler((seed, Stream.SHARED_PREFIX), shared), "\n") if shared else ()


class _Prompt(NamedTuple):
    length: int
    user: str | None
    pieces: Sequence[SyntheticPiece]


class _Turns:
    def __init__(self, trace: Trace, cell: TraceCell, seed: int) -> None:
        self._cell, self._seed = cell, seed
        self._block = max(1, round(trace.block_tokens * cell.scale))
        self._keeps_times = not (trace.paced_by_replies or cell.qps)
        self._recent: deque[_Prompt] = deque(maxlen=_RECENT_PROMPTS)
        self._recorded = trace.prefixes and RecordedPrompts(trace.prefixes, seed, cell.scale)

    def opening(self, row: TraceRow, place: int) -> RequestSpec:
        shared = self._cell.shared_prefix_tokens
        if row.text is not None:
            return _text_spec(row, text_prefix(shared, self._seed))
        if self._recorded and row.node is not None:
            recorded = self._recorded.prompt(row.node, row.prompt_tokens)
            return _spec(row, with_prefix(recorded, shared, self._seed))
        repeated = [] if row.block_ids else self._repeated(row)
        new = row.prompt_tokens - sum(piece.length for piece in repeated)
        pieces = with_prefix([*repeated, *self._new(row, place, new)], shared, self._seed)
        if len(pieces) < _MOST_PIECES:
            self._recent.appendleft(_Prompt(row.prompt_tokens, row.user, pieces))
        return _spec(row, pieces)

    def later(self, row: TraceRow, place: int, before: TraceRow, first: TraceRow) -> RequestSpec:
        context = before.prompt_tokens + before.output_tokens
        kept = min(row.cached_tokens, context, row.prompt_tokens - 1)
        if not kept:
            spec = replace(self.opening(row, place), kept_tokens=0)
        elif row.text is not None:
            spec = _text_spec(row, ("\n",))
        else:
            spec = _spec(row, tuple(self._new(row, place, row.prompt_tokens - kept)))
            spec = replace(spec, kept_tokens=kept if kept < context else None)
        offset_s = (row.at_s or 0.0) - (first.at_s or 0.0) if self._keeps_times else 0.0
        speed = self._cell.speed
        return replace(spec, pause_s=row.pause_s / speed, not_before_s=offset_s / speed)

    def _new(self, row: TraceRow, place: int, length: int) -> list[SyntheticPiece]:
        pieces: list[SyntheticPiece] = []
        if in_blocks := min(length, len(row.block_ids) * self._block):
            pieces.append(Blocks(self._seed, row.block_ids, self._block, in_blocks))
        if in_blocks < length:
            pieces.append(Filler((self._seed, Stream.PROMPT, place), length - in_blocks))
        return pieces

    def _repeated(self, row: TraceRow) -> list[SyntheticPiece]:
        """The row's cached tokens, out of the recent prompt that fits them best. The trace does
        not say which one had them."""
        left = min(row.cached_tokens, row.prompt_tokens - 1)
        if not (left and self._recent):
            return []
        source = min(
            self._recent, key=lambda p: (max(0, left - p.length), p.user != row.user, p.length)
        )
        pieces = []
        for piece in source.pieces:
            if left > 0:
                pieces.append(piece if piece.length <= left else replace(piece, length=left))
            left -= piece.length
        return pieces


def _spec(
    row: TraceRow, pieces: tuple[Piece, ...], messages: tuple[Message, ...] = ()
) -> RequestSpec:
    return RequestSpec(
        pieces, row.max_tokens, row.output_tokens, messages, priority=row.priority, user=row.user
    )


def _text_spec(row: TraceRow, lead: tuple[Piece, ...]) -> RequestSpec:
    """A request with the row's own text, which is cut only where the row was clipped."""
    text = row.text or ""
    if estimated_tokens(text) > row.prompt_tokens:
        whole = text if isinstance(text, str) else "\n".join(each.content for each in text)
        text = whole.encode()[: row.prompt_tokens * BYTES_PER_TOKEN].decode(errors="ignore")
    return _spec(row, (*lead, text)) if isinstance(text, str) else _spec(row, lead, text)
