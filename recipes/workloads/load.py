"""From a cell to the requests that every one of its trials sends."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.arithmetic import ceil_div
from recipes.datasets.rows import PromptFile, PromptRow, Trace, TraceRow
from recipes.schema.cells import Cell, ClosedCell, InjectCell, PromptsCell, RateCell, TraceCell
from recipes.schema.values import MAX_REQUESTS
from recipes.workloads.calls import Workload
from recipes.workloads.draws import Stream, arrival_times, lengths
from recipes.workloads.machines import Arrivals, Conversation, Injection
from recipes.workloads.prompts import BYTES_PER_TOKEN, Filler, Piece, RequestSpec

DEFAULT_MAX_TOKENS = 256  # for real text, where neither the cell nor the file gives one

_WARMUP_PROMPT_TOKENS, _WARMUP_OUTPUT_TOKENS = 16, 4
_WARMUP_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Load:
    """A cell's requests. `clients` limits the open conversations; None is no limit."""

    cell: Cell
    seed: int
    conversations: list[Conversation]
    clients: int | None = None
    background: list[RequestSpec] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def workload(self) -> Workload:
        """A fresh state machine that sends these requests, for one trial."""
        if not isinstance(self.cell, InjectCell):
            return Arrivals(self.conversations, self.clients)
        return Injection(
            self.conversations,
            self.background,
            after_tokens=self.cell.after_tokens,
            qps=self.cell.qps,
            background_finish=self.cell.background_finish,
        )

    def warmup(self) -> "Load":
        """A load of short requests, as many at once as this load opens with."""
        count = len(self.background) or min(self.clients or 1, len(self.conversations))
        size = _WARMUP_OUTPUT_TOKENS
        conversations = [
            Conversation(
                (RequestSpec((Filler((Stream.WARMUP, n), _WARMUP_PROMPT_TOKENS),), size, size),)
            )
            for n in range(count)
        ]
        cell = ClosedCell(
            name="warm-up",
            prompt_tokens=_WARMUP_PROMPT_TOKENS,
            output_tokens=size,
            count=count,
            timeout_s=min(self.cell.timeout_s or _WARMUP_TIMEOUT_S, _WARMUP_TIMEOUT_S),
        )
        return Load(cell, self.seed, conversations)


def synthetic_load(cell: ClosedCell | RateCell | InjectCell, seed: int) -> Load:
    total = cell.count * cell.turns
    prompts = lengths(cell.prompt_tokens, total, seed, Stream.PROMPT_LENGTH)
    outputs = lengths(cell.output_tokens, total, seed, Stream.OUTPUT_LENGTH)
    specs = []
    for place, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        pieces = [Filler((seed, Stream.PROMPT, place), prompt)]
        limit = cell.max_tokens or output
        shared = 0 if place % cell.turns else cell.shared_prefix_tokens
        specs.append(RequestSpec(_with_prefix(pieces, shared, seed), limit, min(output, limit)))
    conversations = [
        Conversation(tuple(specs[start : start + cell.turns]))
        for start in range(0, total, cell.turns)
    ]
    if isinstance(cell, InjectCell):
        return Load(cell, seed, conversations, background=_background(cell, seed))
    if isinstance(cell, RateCell):
        conversations = _at_rate(conversations, cell, seed)
    return Load(cell, seed, conversations, cell.concurrency)


def trace_load(cell: TraceCell, trace: Trace, seed: int, max_model_len: int | None) -> Load:
    """The load of a trace that is already cut to the cell's window."""
    if len(trace) * cell.turns > MAX_REQUESTS:
        raise BadInput(
            f"{trace.source} makes {len(trace) * cell.turns:,} requests, above a trial's limit of "
            f"{MAX_REQUESTS:,}; in cell {cell.name!r} set count, or since and until"
        )
    rows = [_scaled(row, cell) for row in trace]
    notes = [f"{trace.skipped} requests had no prompt or no output"] if trace.skipped else []
    if max_model_len:
        rows = _within_context(rows, cell, trace.source, max_model_len // cell.turns, notes)
    block = max(1, round(trace.block_tokens * cell.scale))
    origin = rows[0].at_s or 0.0
    conversations = []
    for row in rows:
        opening = _with_prefix(_trace_pieces(row, block, seed), cell.shared_prefix_tokens, seed)
        later = (
            (Filler((seed, Stream.PROMPT, row.line, turn), row.prompt_tokens),)
            for turn in range(1, cell.turns)
        )
        turns = tuple(RequestSpec(p, row.max_tokens, row.output_tokens) for p in (opening, *later))
        at_s = None if row.at_s is None else (row.at_s - origin) / cell.speed
        conversations.append(Conversation(turns, at_s))
    if not (trace.timed or cell.qps or cell.concurrency):
        notes.append("the trace has no times, so all are sent at once; set qps or concurrency")
    return Load(cell, seed, _at_rate(conversations, cell, seed), cell.concurrency, notes=notes)


def prompts_load(cell: PromptsCell, file: PromptFile, seed: int) -> Load:
    count = cell.count or len(file.prompts)
    notes = [f"{file.skipped} entries had no prompt to send"] if file.skipped else []
    if count > len(file.prompts):
        notes.append(f"the file has {len(file.prompts)} prompts, so some are sent again")
    prefix: tuple[Piece, ...] = ()
    if cell.shared_prefix_tokens:
        prefix = (Filler((seed, Stream.SHARED_PREFIX), cell.shared_prefix_tokens), "\n")
    distinct = [_text_conversation(prompt, cell, prefix) for prompt in file.prompts[:count]]
    conversations = [distinct[place % len(distinct)] for place in range(count)]
    clients = cell.concurrency or (None if cell.qps else 1)
    return Load(cell, seed, _at_rate(conversations, cell, seed), clients, notes=notes)


def _at_rate(
    conversations: list[Conversation], cell: RateCell | TraceCell | PromptsCell, seed: int
) -> list[Conversation]:
    if not cell.qps:
        return conversations
    times = arrival_times(cell.qps, len(conversations), cell.arrivals, seed)
    return [replace(each, at_s=at_s) for each, at_s in zip(conversations, times, strict=True)]


def _background(cell: InjectCell, seed: int) -> list[RequestSpec]:
    count = cell.background
    prompts = lengths(cell.background_prompt_tokens, count, seed, Stream.BACKGROUND_PROMPT_LENGTH)
    outputs = lengths(cell.background_output_tokens, count, seed, Stream.BACKGROUND_OUTPUT_LENGTH)
    return [
        RequestSpec((Filler((seed, Stream.BACKGROUND, place), prompt),), output, output)
        for place, (prompt, output) in enumerate(zip(prompts, outputs, strict=True))
    ]


def _with_prefix(pieces: Sequence[Filler], shared: int, seed: int) -> tuple[Filler, ...]:
    """The prompt with its first `shared` tokens replaced by the cell's common prefix."""
    left = shared = min(shared, sum(piece.length for piece in pieces))
    kept = [Filler((seed, Stream.SHARED_PREFIX), shared)] if shared else []
    for piece in pieces:
        if piece.length > left:
            kept.append(replace(piece, length=piece.length - left) if left else piece)
        left = max(0, left - piece.length)
    return tuple(kept)


def _scaled(row: TraceRow, cell: TraceCell) -> TraceRow:
    prompt, output, limit = (
        max(1, round(length * cell.scale))
        for length in (row.prompt_tokens, row.output_tokens, row.max_tokens)
    )
    limit = cell.max_tokens or limit
    return replace(row, prompt_tokens=prompt, output_tokens=min(output, limit), max_tokens=limit)


def _within_context(
    rows: list[TraceRow], cell: TraceCell, source: str, room: int, notes: list[str]
) -> list[TraceRow]:
    def size(row: TraceRow) -> int:
        return row.prompt_tokens + row.max_tokens

    def clipped(row: TraceRow) -> TraceRow:
        limit = max(1, min(row.max_tokens, max(room - row.prompt_tokens, room // 2)))
        prompt, output = min(row.prompt_tokens, max(1, room - limit)), min(row.output_tokens, limit)
        return replace(row, prompt_tokens=prompt, output_tokens=output, max_tokens=limit)

    long = [row for row in rows if size(row) > room]
    if not long:
        return rows
    finding = f"{len(long)} of {len(rows)} requests are longer than the model's {room} tokens"
    if cell.too_long == "error" or (cell.too_long == "skip" and len(long) == len(rows)):
        scale = cell.scale * (room - 1) / max(map(size, long))
        raise BadInput(
            f"{source}: {finding}, the first at line {long[0].line} with {size(long[0])}; in cell "
            f'{cell.name!r} set too_long = "skip" or "clip", or scale = {scale * 0.95:.2g}'
        )
    if cell.too_long == "skip":
        notes.append(f"{finding} and were skipped")
        return [row for row in rows if size(row) <= room]
    notes.append(f"{finding} and were clipped")
    return [clipped(row) if size(row) > room else row for row in rows]


def _trace_pieces(row: TraceRow, block: int, seed: int) -> list[Filler]:
    pieces, left = [], row.prompt_tokens
    for block_id in row.block_ids:
        if left:
            pieces.append(Filler((seed, Stream.TRACE_BLOCK, block_id % 2**64), min(block, left)))
            left -= pieces[-1].length
    return [*pieces, Filler((seed, Stream.PROMPT, row.line), left)] if left else pieces


def _text_conversation(
    prompt: PromptRow, cell: PromptsCell, prefix: tuple[Piece, ...]
) -> Conversation:
    limit = cell.max_tokens or prompt.max_tokens or DEFAULT_MAX_TOKENS
    if prompt.text is not None:
        first = RequestSpec((*prefix, prompt.text), limit, None)
        again = RequestSpec(("\n", prompt.text), limit, None)
        return Conversation((first, *[again] * (cell.turns - 1)))
    specs = []
    for messages in prompt.turns()[: cell.turns]:
        replies = prompt.messages[len(messages) :]
        likely = len(replies[0].content.encode(errors="replace")) if replies else 0
        specs.append(
            RequestSpec(prefix, limit, None, messages, ceil_div(likely, BYTES_PER_TOKEN) or None)
        )
    return Conversation(tuple(specs), cumulative=False)
