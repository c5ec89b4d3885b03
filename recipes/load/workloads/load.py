"""Builds a cell's load: the requests that each of its trials sends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from recipes.load.datasets.rows import PromptFile, Trace
from recipes.load.schema.cells import (
    FLOOD,
    Cell,
    ClosedCell,
    InjectCell,
    PromptsCell,
    RateCell,
    TraceCell,
)
from recipes.load.workloads.calls import Workload
from recipes.load.workloads.draws import Stream, arrival_times, chosen, lengths
from recipes.load.workloads.limits import check_output_tokens
from recipes.load.workloads.machines import Arrivals, Conversation, Injection
from recipes.load.workloads.prompts import Filler, RequestSpec, SyntheticPiece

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
    reading: str = ""  # a sentence on how the cell's file was parsed
    source: Trace | PromptFile | None = None  # the part of the file that is used
    warm: list[RequestSpec] = field(default_factory=list)  # cached before a simulation begins

    def __post_init__(self) -> None:
        check_output_tokens(self.cell.name, sum(spec.output_tokens or 0 for spec in self._specs()))

    @property
    def requests(self) -> int:
        return len(self.background) + sum(len(each.turns) for each in self.conversations)

    @cached_property
    def longest_output(self) -> int:
        """The longest fixed output length; 0 if every request stops naturally."""
        return max(spec.output_tokens or 0 for spec in (*self.background, *self._specs()))

    @cached_property
    def chats(self) -> bool:
        return all(each.turns[0].messages for each in self.conversations)

    @property
    def opens_with(self) -> int:
        """How many requests are sent at once at the start."""
        return len(self.background) or min(self.clients or 1, len(self.conversations))

    @property
    def warmup_timeout_s(self) -> float:
        return min(self.cell.timeout_s or _WARMUP_TIMEOUT_S, _WARMUP_TIMEOUT_S)

    def _specs(self) -> Iterator[RequestSpec]:
        """Every request but the background streams, which are mostly cancelled early."""
        return (spec for conversation in self.conversations for spec in conversation.turns)

    def workload(self) -> Workload:
        """A fresh state machine that sends these requests, for one trial."""
        if not isinstance(self.cell, InjectCell):
            return Arrivals(self.conversations, self.clients, self.warm)
        return Injection(
            self.conversations,
            self.background,
            after_tokens=self.cell.after_tokens,
            qps=self.cell.qps,
            background_finish=self.cell.background_finish,
        )

    def warmup(self) -> "Load":
        """A load of short requests, as many at once as this load opens with."""
        count, size = self.opens_with, _WARMUP_OUTPUT_TOKENS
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
            timeout_s=self.warmup_timeout_s,
        )
        return Load(cell, self.seed, conversations)


def synthetic_requests(cell: ClosedCell | RateCell | InjectCell, seed: int) -> int:
    """The cell's request count, checked against the limits without building its load."""
    outputs = lengths(
        cell.output_tokens, _conversations(cell) * cell.turns, seed, Stream.OUTPUT_LENGTH
    )
    check_output_tokens(cell.name, sum(outputs))
    return len(outputs) + (cell.background if isinstance(cell, InjectCell) else 0)


def synthetic_load(cell: ClosedCell | RateCell | InjectCell, seed: int) -> Load:
    total = _conversations(cell) * cell.turns
    prompts = lengths(cell.prompt_tokens, total, seed, Stream.PROMPT_LENGTH)
    outputs = lengths(cell.output_tokens, total, seed, Stream.OUTPUT_LENGTH)
    specs = []
    for place, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        pieces = [Filler((seed, Stream.PROMPT, place), prompt)]
        limit = cell.max_tokens or output
        shared = 0 if place % cell.turns else cell.shared_prefix_tokens
        own = with_prefix(pieces, shared, seed)
        if cell.system_tokens and not place % cell.turns:
            own = (Filler((seed, Stream.SYSTEM_PROMPT), cell.system_tokens), *own)
        specs.append(RequestSpec(own, limit, min(output, limit)))
    conversations = [
        Conversation(tuple(specs[start : start + cell.turns]))
        for start in range(0, total, cell.turns)
    ]
    if isinstance(cell, InjectCell):
        return Load(cell, seed, conversations, background=_background(cell, seed))
    if isinstance(cell, RateCell):
        flood = [
            Conversation(tuple(replace(spec, user=FLOOD) for spec in each.turns), at_s=0.0)
            for each in conversations[cell.count :]
        ]
        conversations = flood + at_rate(conversations[: cell.count], cell, seed)
    return Load(cell, seed, conversations, cell.concurrency)


def _conversations(cell: ClosedCell | RateCell | InjectCell) -> int:
    return cell.count + ((cell.flood or 0) if isinstance(cell, RateCell) else 0)


def at_rate(
    conversations: list[Conversation], cell: RateCell | TraceCell | PromptsCell, seed: int
) -> list[Conversation]:
    if not cell.qps:
        return conversations
    times = arrival_times(cell.qps, len(conversations), cell.arrivals, seed)
    return [replace(each, at_s=at_s) for each, at_s in zip(conversations, times, strict=True)]


def with_clients(load: Load) -> Load:
    """The load with its cell's priority, tenants and pauses on its conversations."""
    cell, conversations = load.cell, load.conversations
    if not (cell.priority or cell.tenants or cell.think_s):
        return load
    marked = chosen(cell.priority_share, len(conversations), load.seed, Stream.PRIORITY)

    def changed(spec: RequestSpec, place: int) -> RequestSpec:
        floods = isinstance(cell, RateCell) and spec.user == FLOOD
        return replace(
            spec,
            priority=cell.priority if cell.priority and marked[place] else spec.priority,
            user=f"tenant-{place % cell.tenants + 1}" if cell.tenants and not floods else spec.user,
            pause_s=cell.think_s or spec.pause_s,
        )

    conversations = [
        replace(each, turns=tuple(changed(spec, place) for spec in each.turns))
        for place, each in enumerate(conversations)
    ]
    return replace(load, conversations=conversations)


def _background(cell: InjectCell, seed: int) -> list[RequestSpec]:
    count = cell.background
    prompts = lengths(cell.background_prompt_tokens, count, seed, Stream.BACKGROUND_PROMPT_LENGTH)
    outputs = lengths(cell.background_output_tokens, count, seed, Stream.BACKGROUND_OUTPUT_LENGTH)
    return [
        RequestSpec((Filler((seed, Stream.BACKGROUND, place), prompt),), output, output)
        for place, (prompt, output) in enumerate(zip(prompts, outputs, strict=True))
    ]


def with_prefix(
    pieces: Sequence[SyntheticPiece], shared: int, seed: int
) -> tuple[SyntheticPiece, ...]:
    """The prompt with its first `shared` tokens replaced by the cell's common prefix."""
    left = shared = min(shared, sum(piece.length for piece in pieces))
    kept: list[SyntheticPiece] = [Filler((seed, Stream.SHARED_PREFIX), shared)] if shared else []
    for piece in pieces:
        if piece.length > left:
            kept.append(piece.without_first(left) if left else piece)
        left = max(0, left - piece.length)
    return tuple(kept)
