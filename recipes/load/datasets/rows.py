"""The parsed forms of a trace and of a prompt file, common to all file formats."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import parse_offset
from recipes.load.datasets.reading import Reading

BYTES_PER_TOKEN = 4  # where no tokenizer is at hand
DEFAULT_MAX_TOKENS = 256  # where neither the cell nor the file gives a length

Integers = NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class TraceRow:
    line: int  # in the file, or the request's number in a stored run
    at_s: float | None  # seconds after the first request; None when the file has no times
    prompt_tokens: int
    output_tokens: int
    max_tokens: int  # above output_tokens where the request ended before its limit
    # One id for each `Trace.block_tokens` tokens of the prompt. Equal ids mean equal tokens.
    block_ids: tuple[int, ...] = ()
    text: str | None = None  # where the file has the prompt itself; its length is then an estimate
    priority: int = 0


@dataclass(frozen=True)
class Trace:
    """Requests in order of arrival. They are held by column: a week has tens of millions."""

    source: str
    reading: Reading
    lines: Integers
    at_us: Integers | None  # microseconds after the first request
    prompt_tokens: Integers
    output_tokens: Integers
    max_tokens: Integers
    block_ids: list[tuple[int, ...]]  # empty where the format has none
    block_tokens: int
    texts: list[str | None]  # empty where the format has no prompt text
    has_outputs: bool  # if not, every output is DEFAULT_MAX_TOKENS
    rows: int  # the requests of the whole file, whatever the window
    passed_over: int = 0  # notes and totals
    skipped: int = 0  # requests with no prompt or no output, which cannot be sent again
    origin: datetime | None = None  # when at_us is 0, where the times are dates
    priorities: Sequence[int] = ()  # of a recording that had any

    def __len__(self) -> int:
        return len(self.lines)

    def __iter__(self) -> Iterator[TraceRow]:
        for index in range(len(self)):
            yield TraceRow(
                line=int(self.lines[index]),
                at_s=None if self.at_us is None else int(self.at_us[index]) / 1e6,
                prompt_tokens=int(self.prompt_tokens[index]),
                output_tokens=int(self.output_tokens[index]),
                max_tokens=int(self.max_tokens[index]),
                block_ids=self.block_ids[index] if self.block_ids else (),
                text=self.texts[index] if self.texts else None,
                priority=self.priorities[index] if self.priorities else 0,
            )

    @property
    def timed(self) -> bool:
        return self.at_us is not None

    def digest(self) -> str:
        columns = self.at_us, self.prompt_tokens, self.output_tokens, self.max_tokens
        numbers = (column.tobytes() for column in columns if column is not None)
        return _digest((*numbers, *self.block_ids, *self.texts, *self.priorities))

    def _offset_us(self, name: str, bound: str | float) -> int:
        return parse_offset(name, bound, self.origin) // timedelta(microseconds=1)

    def window(
        self,
        since: str | float | None = None,
        until: str | float | None = None,
        count: int | None = None,
    ) -> Self:
        """The first `count` requests from `since` and before `until`, timed from the first of them.

        Each bound is a time after the first request (90, "15m"), a time of day, or a date and time.
        """
        start, stop = 0, len(self)
        if since is not None or until is not None:
            if self.at_us is None:
                raise BadInput(f"{self.source} has no times, so since and until cannot apply")
            if since is not None:
                start = int(np.searchsorted(self.at_us, self._offset_us("since", since)))
            if until is not None:
                stop = int(np.searchsorted(self.at_us, self._offset_us("until", until)))
            if start >= stop:
                begins = f" from {self.origin.isoformat(' ', 'seconds')}" if self.origin else ""
                raise BadInput(
                    f"{self.source} has no request between since and until; it covers "
                    f"{self.at_us[-1] / 1e6:g} s{begins}"
                )
        return self._pick(np.arange(start, stop if count is None else min(stop, start + count)))

    def in_order(self) -> Self:
        """The trace sorted by arrival, with ties in the file's order, and timed from 0."""
        if not len(self):
            why = f": all {self.skipped} have no prompt or no output" if self.skipped else ""
            raise BadInput(f"{self.source} has no requests{why}")
        if self.at_us is None:
            return self
        if (self.at_us[1:] >= self.at_us[:-1]).all():
            return self._from_zero()
        return self._pick(np.argsort(self.at_us, kind="stable"))

    def _from_zero(self) -> Self:
        if self.at_us is None:
            return self
        first = int(self.at_us[0])
        origin = self.origin and self.origin + timedelta(microseconds=first)
        return replace(self, at_us=self.at_us - first, origin=origin)

    def _pick(self, rows: Integers) -> Self:
        return replace(
            self,
            lines=self.lines[rows],
            at_us=None if self.at_us is None else self.at_us[rows],
            prompt_tokens=self.prompt_tokens[rows],
            output_tokens=self.output_tokens[rows],
            max_tokens=self.max_tokens[rows],
            block_ids=[self.block_ids[row] for row in rows] if self.block_ids else [],
            texts=[self.texts[row] for row in rows] if self.texts else [],
            priorities=[self.priorities[row] for row in rows] if self.priorities else (),
        )._from_zero()


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # system, user or assistant
    content: str


@dataclass(frozen=True, slots=True)
class Turn:
    """What a turn adds to a conversation: the file's reply to the last, and the next question."""

    messages: tuple[Message, ...]
    output_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class PromptRow:
    """Either `text`, to be continued as it is, or a conversation's turns."""

    text: str = ""
    turns: tuple[Turn, ...] = ()
    max_tokens: int | None = None
    output_tokens: int | None = None  # of the text, where the file fixes it
    last_reply: str = ""  # the file's own, to the last turn

    @property
    def texts(self) -> list[str]:
        said = (message.content for turn in self.turns for message in turn.messages)
        return [self.text, self.last_reply, *said]

    @property
    def is_empty(self) -> bool:
        """Whether it has no prompt, or asks for no output."""
        if self.turns:
            return self.turns[0].output_tokens == 0
        return not self.text.strip() or self.output_tokens == 0


@dataclass(frozen=True)
class PromptFile:
    source: str
    reading: Reading
    prompts: list[PromptRow]
    skipped_at: list[int]  # for each empty entry, how many prompts came before it
    passed_over: int  # notes and totals
    whole: bool  # if not, the file may have more

    def digest(self) -> str:
        return _digest(self.prompts)

    def first(self, count: int | None) -> Self:
        if count is None or count > len(self.prompts):
            return self
        skipped_at = [place for place in self.skipped_at if place < count]
        return replace(self, prompts=self.prompts[:count], skipped_at=skipped_at, whole=False)


def _digest(parts: Iterable[object]) -> str:
    digest = blake2b(digest_size=8)
    for part in parts:
        digest.update(repr(part).encode())
    return digest.hexdigest()
