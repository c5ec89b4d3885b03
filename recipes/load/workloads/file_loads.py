"""The loads of cells that read a trace or a file of prompts."""

from dataclasses import replace
from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.arithmetic import ceil_div
from engine_bridge.support.display import counted, number
from recipes.load.datasets.rows import (
    BYTES_PER_TOKEN,
    DEFAULT_MAX_TOKENS,
    PromptFile,
    PromptRow,
    Trace,
    TraceRow,
)
from recipes.load.schema.cells import PromptsCell, TraceCell
from recipes.load.schema.values import MAX_REQUESTS, MAX_TOKENS
from recipes.load.workloads.load import Load, at_rate
from recipes.load.workloads.machines import Conversation
from recipes.load.workloads.prompts import Piece, RequestSpec
from recipes.load.workloads.trace_turns import text_prefix, trace_conversations, warm_prompts


def trace_load(cell: TraceCell, trace: Trace, seed: int, max_model_len: int | None) -> Load:
    """The load of a trace that is already cut to the cell's window."""
    _check_requests(len(trace) * cell.turns, trace.source, cell, "count, or since and until")
    if trace.texts and cell.scale != 1:
        raise BadInput(f"{trace.source} has real text, so scale cannot apply")
    if trace.sessions is not None and cell.turns > 1:
        raise BadInput(f"{trace.source} has sessions of its own, so turns cannot apply")
    if cell.tenants and any(trace.users):
        raise BadInput(f"{trace.source} names its own tenants, so tenants cannot apply")
    rows, notes = list(trace), []
    if not trace.has_outputs:
        length = cell.max_tokens or DEFAULT_MAX_TOKENS
        rows = [replace(row, output_tokens=length, max_tokens=length) for row in rows]
        notes.append(f"the trace has no output lengths, so each is {length}; max_tokens sets it")
    if trace.prefixes and trace.prefixes.is_guessed:
        notes.append(
            "only the requests' cached tokens are known, not whose they were; so the hit rate is "
            "the recorded one, which another pool size or routing may not keep"
        )
    rows = [_scaled(row, cell) for row in rows]
    room = min(max_model_len or MAX_TOKENS, MAX_TOKENS)
    rows = _within_context(rows, cell, trace.source, room // cell.turns, notes)
    origin = rows[0].at_s or 0.0
    conversations = trace_conversations(rows, trace, cell, seed)
    if not (trace.timed or cell.qps or cell.concurrency):
        notes.append("the trace has no times, so all are sent at once; set qps or concurrency")
    used = f"{len(rows):,} of {trace.rows + trace.skipped:,} rows used"
    if trace.sessions is not None:
        used += f", in {counted(len(conversations), 'session')}, which is what a rate counts"
    elif span_s := (rows[-1].at_s or 0.0) - origin:
        used += f", which came at {number((len(rows) - 1) / span_s)} a second"
    used += _left_out(trace.skipped, trace.passed_over)
    reading = trace.reading.sentence(_name(trace.source), used)
    conversations = at_rate(conversations, cell, seed)
    warm = warm_prompts(rows, trace, cell, seed)
    return Load(cell, seed, conversations, cell.concurrency, [], notes, reading, trace, warm)


def prompts_load(cell: PromptsCell, file: PromptFile, seed: int) -> Load:
    prompts, notes = file.prompts, []
    count = cell.count or len(prompts)
    turns = [min(len(prompt.turns) or cell.turns, cell.turns) for prompt in prompts]
    rounds, rest = divmod(count, len(prompts))
    _check_requests(rounds * sum(turns) + sum(turns[:rest]), file.source, cell, "count or turns")
    if count > len(prompts):
        notes.append(f"the file has {len(prompts)} prompts, so some are sent again")
    if (longest := max(len(prompt.turns) for prompt in prompts)) > cell.turns:
        notes.append(f"its conversations have up to {longest:,} turns, and turns is {cell.turns}")
    prefix = text_prefix(cell.shared_prefix_tokens, seed)
    distinct = [_text_conversation(prompt, cell, prefix) for prompt in prompts]
    conversations = [distinct[place % len(distinct)] for place in range(count)]
    clients = cell.concurrency or (None if cell.qps else 1)
    used = f"{'all' if file.whole else 'the first'} {len(prompts):,} prompts used"
    used += _left_out(len(file.skipped_at), file.passed_over)
    reading = file.reading.sentence(_name(file.source), used)
    conversations = at_rate(conversations, cell, seed)
    return Load(cell, seed, conversations, clients, [], notes, reading, file)


def _check_requests(count: int, source: str, cell: TraceCell | PromptsCell, keys: str) -> None:
    if count > MAX_REQUESTS:
        raise BadInput(
            f"{source} makes {count:,} requests or more, above a trial's limit of "
            f"{MAX_REQUESTS:,}; in cell {cell.name!r} set {keys}"
        )


def _name(source: str) -> str:
    return Path(source).name


def _left_out(skipped: int, passed_over: int) -> str:
    parts = [f"{skipped:,} with no prompt or no output"] if skipped else []
    parts += [f"{passed_over:,} of notes or totals"] if passed_over else []
    return f"; left out: {' and '.join(parts) or 'none'}"


def _scaled(row: TraceRow, cell: TraceCell) -> TraceRow:
    prompt, output, limit = (
        max(1, round(length * cell.scale))
        for length in (row.prompt_tokens, row.output_tokens, row.max_tokens)
    )
    limit = cell.max_tokens or limit
    cached = round(row.cached_tokens * cell.scale)
    return replace(
        row,
        prompt_tokens=prompt,
        output_tokens=min(output, limit),
        max_tokens=limit,
        cached_tokens=cached,
    )


def _within_context(
    rows: list[TraceRow], cell: TraceCell, source: str, room: int, notes: list[str]
) -> list[TraceRow]:
    def size(row: TraceRow) -> int:
        return row.prompt_tokens + row.max_tokens

    def clipped(row: TraceRow) -> TraceRow:
        limit = max(1, min(row.max_tokens, max(room - row.prompt_tokens, room // 2)))
        prompt, output = min(row.prompt_tokens, max(1, room - limit)), min(row.output_tokens, limit)
        # A clipped turn still has as many new tokens to compute.
        cached = 0 if row.text else max(0, row.cached_tokens - (row.prompt_tokens - prompt))
        return replace(
            row, prompt_tokens=prompt, output_tokens=output, max_tokens=limit, cached_tokens=cached
        )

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


def _text_conversation(
    prompt: PromptRow, cell: PromptsCell, prefix: tuple[Piece, ...]
) -> Conversation:
    def lengths(fixed: int | None) -> tuple[int, int | None]:
        limit = cell.max_tokens or prompt.max_tokens or fixed or DEFAULT_MAX_TOKENS
        return limit, min(fixed, limit) if fixed else None

    if not prompt.turns:
        first = RequestSpec((*prefix, prompt.text), *lengths(prompt.output_tokens))
        again = replace(first, pieces=("\n", prompt.text))
        return Conversation((first, *[again] * (cell.turns - 1)))
    specs = []
    for place, turn in enumerate(prompt.turns[: cell.turns], 1):
        reply = prompt.last_reply
        if place < len(prompt.turns):
            following = prompt.turns[place].messages[0]
            reply = following.content if following.role == "assistant" else ""
        likely = ceil_div(len(reply.encode()), BYTES_PER_TOKEN) or None
        pieces = prefix if place == 1 else ()
        specs.append(
            RequestSpec(
                pieces, *lengths(turn.output_tokens), turn.messages, likely, pause_s=turn.pause_s
            )
        )
    return Conversation(tuple(specs))
