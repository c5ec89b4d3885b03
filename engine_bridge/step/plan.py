"""What the scheduler hands to an executor, and what comes back. Plain data."""

from dataclasses import dataclass, field

# Stands in a block table for a page that has left its window. No request ever owns it, so a
# backend may also aim the writes of padding rows at it.
NULL_BLOCK = 0


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a request's tokens are drawn. A draw depends on `seed` and the position alone."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    repetition_penalty: float = 1.0
    seed: int = 0  # 0 <= seed < 2**63
    stop_tokens: frozenset[int] = frozenset()  # empty under ignore_eos
    min_tokens: int = 0  # stop tokens cannot be drawn among the first min_tokens of output


@dataclass(slots=True, eq=False)
class Lane:
    """A request on a seat, from its admission to its end or retraction.

    `tables` has a block table for each cache group. In an attention group, entry i holds positions
    from i * page_tokens. In a recurrent group, the one entry holds the state, which the executor
    treats as zero when a prefill starts at position 0. Blocks arrive dirty.
    """

    seat: int  # below max_seats; the executor keeps each seat's last sampled token
    tokens: list[int]  # the prompt and the output so far; under overlap the newest is missing
    prompt_tokens: int
    sampling: Sampling
    tables: list[list[int]]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Also save the recurrent state as it is after `position` tokens, for the prefix cache."""

    position: int  # start < position <= start + count
    blocks: dict[int, int]  # by the index of each recurrent group


@dataclass(slots=True)
class Prefill:
    """Compute `lane.tokens[start : start + count]`."""

    lane: Lane
    start: int
    count: int
    samples: bool  # it ends the prompt, so it yields a token
    checkpoint: Checkpoint | None = None


@dataclass(slots=True, eq=False)
class Plan:
    """One step. Decode i feeds its seat's last sampled token at `positions[i]`."""

    decodes: list[Lane]
    positions: list[int]
    prefills: list[Prefill]
    copies: list[tuple[int, int]] = field(default_factory=list)  # whole blocks, from and to; first


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # one for each decode, then one for each prefill that samples
    execute_ms: float
    memory_bytes: int | None = None
