"""What passes between a workload and the target that sends its requests.

Times are seconds from the start of the trial.
"""

from array import array
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from recipes.load.workloads.prompts import RequestSpec

CallEnding = Literal[
    "completed", "cancelled", "rejected", "failed", "timeout", "oom", "unsupported", "zero_output"
]
Role = Literal["load", "background", "injected"]


@dataclass(slots=True, eq=False)
class Call:
    """One request. The workload sets the first group of fields, and the target the second."""

    conversation: int
    turn: int
    spec: RequestSpec
    role: Role
    due: float  # latency counts from here
    send_at: float  # later than due where a limit on concurrency held it back
    milestone: int = 0  # the workload is told when this many tokens have come

    sent: float | None = None
    chunk_times: "array[float]" = field(default_factory=lambda: array("d"))  # chunks with tokens
    tokens: MutableSequence[int] = field(default_factory=list)  # if the server gives their ids
    text: list[str] = field(default_factory=list)
    prompt_tokens: int | None = None  # as the server counted them
    cached_tokens: int | None = None  # those of them that the server says it found in a cache
    output_tokens: int = 0
    counted: bool = True  # if not, the server gave no count, and output_tokens are only chunks
    counted_per_chunk: bool = False  # each chunk said how many tokens it carried
    unstreamed_tokens: int = 0  # reasoning that came before the first chunk
    last_token: float | None = None  # its time, if that may be after the last chunk
    finish_reason: str | None = None
    hung_up: bool = False  # the client left once it had output_tokens
    ended: float | None = None
    ending: CallEnding | None = None
    error: str | None = None

    @property
    def name(self) -> str:
        """The request's name, which is the same in every arm."""
        return f"{self.role}-{self.conversation}-{self.turn}"

    @property
    def served(self) -> bool:
        """Whether it went well: it completed, or the workload itself cancelled it."""
        return self.ending in ("completed", "cancelled")

    def end(self, now: float, ending: CallEnding, error: str | None = None) -> None:
        if ending == "completed" and not self.output_tokens:
            ending, error = "zero_output", "the reply had no token"
        self.ended, self.ending, self.error = now, ending, error


@dataclass(frozen=True, slots=True)
class Cancel:
    call: Call


# What a workload asks of its target: to send a call at its `send_at`, or to cancel one.
Action = Call | Cancel


class Workload(Protocol):
    """A trial is over when every call that was handed out has ended."""

    @property
    def calls(self) -> list[Call]:
        """The calls handed out so far."""

    @property
    def warm(self) -> Sequence[RequestSpec]:
        """The prompts that a simulated cache holds at the start, least recently used first."""

    def start(self) -> list[Action]: ...

    def reached(self, call: Call, now: float) -> list[Action]:
        """React to `call` having received its `milestone` of tokens."""

    def ended(self, call: Call, now: float) -> list[Action]: ...

    def progress(self) -> float:
        """How much of the workload has ended, from 0 to 1."""


# A target calls this now and then with the fraction done. It may raise to stop the trial.
OnFraction = Callable[[float], None]
