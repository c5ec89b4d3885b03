"""What goes into an engine, and what each step gives back."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from engine_bridge.protocol.events import Outcome
from engine_bridge.step.plan import Sampling

TOKEN_BYTES = 4


@dataclass(slots=True)
class NewRequest:
    request_id: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False  # it will use all of max_tokens, so admission gives no discount
    client_id: str | None = None
    arrived_at: float | None = None  # on the engine's clock; now, if not given
    # Ends with "stop" after this many tokens, unknown to admission and pacing: how a benchmark
    # imitates a natural stop.
    stop_after: int | None = None
    # Told of each output token in turn; true ends the request with "stop". For stop strings.
    stop_check: Callable[[int], bool] | None = None


@dataclass(frozen=True, slots=True)
class Ending:
    request_id: str
    outcome: Outcome
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    error: str | None = None


@dataclass(slots=True)
class StepOutput:
    """`tokens[i]` belongs to `request_ids[i]`. A request's last token comes with its ending."""

    request_ids: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def token_hash(tokens: Sequence[int]) -> str:
    """What history keeps in place of text."""
    return blake2b(pack_tokens(tokens), digest_size=8).hexdigest()
