"""What the readers give, whatever the file looked like."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine_bridge.protocol.errors import BadInput

Integers = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class TraceRow:
    line: int  # in the file, or the request's number in a stored run
    at_s: float | None  # seconds after the first request; None when the file has no times
    prompt_tokens: int
    output_tokens: int
    max_tokens: int  # above output_tokens where the request ended before its limit
    # One id for each `Trace.block_tokens` tokens of the prompt. Equal ids mean equal tokens.
    block_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Trace:
    """Requests in order of arrival. They are held by column: a week has tens of millions."""

    source: str
    format: str
    lines: Integers
    at_us: Integers | None  # microseconds after the first request
    prompt_tokens: Integers
    output_tokens: Integers
    max_tokens: Integers
    block_ids: dict[int, tuple[int, ...]]  # by line
    block_tokens: int = 512
    skipped: int = 0  # requests with no prompt or no output, which cannot be sent again

    def __len__(self) -> int:
        return len(self.lines)

    def __iter__(self) -> Iterator[TraceRow]:
        for index in range(len(self)):
            line = int(self.lines[index])
            yield TraceRow(
                line=line,
                at_s=None if self.at_us is None else int(self.at_us[index]) / 1e6,
                prompt_tokens=int(self.prompt_tokens[index]),
                output_tokens=int(self.output_tokens[index]),
                max_tokens=int(self.max_tokens[index]),
                block_ids=self.block_ids.get(line, ()),
            )

    @property
    def timed(self) -> bool:
        return self.at_us is not None

    def window(
        self, since: float | None = None, until: float | None = None, count: int | None = None
    ) -> Self:
        """The first `count` requests with `since <= at_s < until`, timed from the first of them."""
        start, stop = 0, len(self)
        if since is not None or until is not None:
            if self.at_us is None:
                raise BadInput(f"{self.source} has no times, so since and until cannot apply")
            if since is not None:
                start = int(np.searchsorted(self.at_us, round(since * 1e6)))
            if until is not None:
                stop = int(np.searchsorted(self.at_us, round(until * 1e6)))
            if start >= stop:
                raise BadInput(
                    f"{self.source} has no request between since and until; they count seconds "
                    f"from its first request, and its last is at {self.at_us[-1] / 1e6:g}"
                )
        kept = slice(start, stop if count is None else min(stop, start + count))
        return replace(
            self,
            lines=self.lines[kept].copy(),
            at_us=None if self.at_us is None else self.at_us[kept] - self.at_us[start],
            prompt_tokens=self.prompt_tokens[kept].copy(),
            output_tokens=self.output_tokens[kept].copy(),
            max_tokens=self.max_tokens[kept].copy(),
        )


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # system, user or assistant
    content: str


@dataclass(frozen=True, slots=True)
class Prompt:
    """Either `text`, to be continued as it is, or a conversation with at least one user message.

    A conversation is given whole, with the replies that the file holds.
    """

    place: str  # "line 3" or "item 3"
    text: str | None = None
    messages: tuple[Message, ...] = ()
    max_tokens: int | None = None

    def turns(self) -> list[tuple[Message, ...]]:
        """What a client sends in each turn: the conversation up to each run of user messages."""
        roles = [message.role for message in self.messages]
        return [
            self.messages[: index + 1]
            for index, role in enumerate(roles)
            if role == "user" and roles[index + 1 : index + 2] != ["user"]
        ]


@dataclass(frozen=True)
class PromptFile:
    source: str
    format: str
    prompts: list[Prompt]
    skipped: int = 0  # conversations with no user message
