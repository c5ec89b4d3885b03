"""The parsed forms of a trace and of a prompt file, common to all file formats."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.arithmetic import ceil_div
from engine_bridge.support.times import parse_window
from recipes.load.datasets.prefix_tree import PrefixTree
from recipes.load.datasets.reading import Reading

BYTES_PER_TOKEN = 4  # where no tokenizer is at hand
DEFAULT_MAX_TOKENS = 256  # where neither the cell nor the file gives a length

_MICROSECOND = timedelta(microseconds=1)
UNKNOWN = -1  # in a column of whole numbers, where a row has no value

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
    text: "Text | None" = None  # where the file has the prompt itself; its length is then a guess
    priority: int = 0
    user: str | None = None
    # The prompt's first tokens, which repeat the session's last turn and its reply, or else some
    # earlier prompt. `block_ids` and `text` stand for what follows a session's repeated tokens.
    cached_tokens: int = 0
    session: int | None = None
    pause_s: float = 0.0  # after the reply to the session's last turn
    node: int | None = None  # in the trace's `prefixes`, which then say what the prompt repeats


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
    texts: "list[Text | None]"  # empty where the format has no prompt text
    has_outputs: bool  # if not, every output is DEFAULT_MAX_TOKENS
    rows: int  # the requests of the whole file, whatever the window
    passed_over: int = 0  # notes and totals
    skipped: int = 0  # requests with no prompt or no output, which cannot be sent again
    origin: datetime | None = None  # when at_us is 0, where the times are dates
    priorities: Sequence[int] = ()  # of a recording that had any
    users: Sequence[str | None] = ()
    cached_tokens: Integers | None = None
    sessions: Integers | None = None  # None unless some session has a second turn
    pauses_us: Integers | None = None
    paced_by_replies: bool = False  # a later turn waits for its pause alone, and not for its time
    prefixes: PrefixTree | None = None  # of a stored run or its export, whatever the window
    nodes: Integers | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def __iter__(self) -> Iterator[TraceRow]:
        for index in range(len(self)):
            session = UNKNOWN if self.sessions is None else int(self.sessions[index])
            cached = UNKNOWN if self.cached_tokens is None else int(self.cached_tokens[index])
            yield TraceRow(
                line=int(self.lines[index]),
                at_s=None if self.at_us is None else int(self.at_us[index]) / 1e6,
                prompt_tokens=int(self.prompt_tokens[index]),
                output_tokens=int(self.output_tokens[index]),
                max_tokens=int(self.max_tokens[index]),
                block_ids=self.block_ids[index] if self.block_ids else (),
                text=self.texts[index] if self.texts else None,
                priority=self.priorities[index] if self.priorities else 0,
                user=self.users[index] if self.users else None,
                cached_tokens=max(0, cached),
                session=None if session == UNKNOWN else session,
                pause_s=0.0 if self.pauses_us is None else int(self.pauses_us[index]) / 1e6,
                node=None if self.nodes is None else int(self.nodes[index]),
            )

    @property
    def timed(self) -> bool:
        return self.at_us is not None

    def digest(self) -> str:
        columns = self.at_us, self.prompt_tokens, self.output_tokens, self.max_tokens
        more = self.cached_tokens, self.sessions, self.pauses_us
        numbers = (column.tobytes() for column in (*columns, *more) if column is not None)
        return _digest(
            (*numbers, *self.block_ids, *self.texts, *self.priorities, *filter(None, self.users))
        )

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
            span = int(self.at_us[-1]) * _MICROSECOND
            first, last = parse_window(since, until, self.origin, span)
            if first is not None:
                start = int(np.searchsorted(self.at_us, first // _MICROSECOND))
            if last is not None:
                stop = int(np.searchsorted(self.at_us, last // _MICROSECOND))
            if start >= stop:
                begins = f" from {self.origin.isoformat(' ', 'seconds')}" if self.origin else ""
                raise BadInput(
                    f"{self.source} has no request between since and until; it covers "
                    f"{self.at_us[-1] / 1e6:g} s{begins}"
                )
        return self.picked(np.arange(start, stop if count is None else min(stop, start + count)))

    def in_order(self) -> Self:
        """The trace sorted by arrival, with ties in the file's order, and timed from 0."""
        if not len(self):
            why = f": all {self.skipped} have no prompt or no output" if self.skipped else ""
            raise BadInput(f"{self.source} has no requests{why}")
        if self.at_us is None:
            return self
        if (self.at_us[1:] >= self.at_us[:-1]).all():
            return self._from_zero()
        return self.picked(np.argsort(self.at_us, kind="stable"))

    def _from_zero(self) -> Self:
        if self.at_us is None:
            return self
        first = int(self.at_us[0])
        origin = self.origin and self.origin + timedelta(microseconds=first)
        return replace(self, at_us=self.at_us - first, origin=origin)

    def picked(self, rows: Integers) -> Self:
        """These rows in this order, timed from the first of them."""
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
            users=[self.users[row] for row in rows] if self.users else (),
            cached_tokens=None if self.cached_tokens is None else self.cached_tokens[rows],
            sessions=None if self.sessions is None else self.sessions[rows],
            pauses_us=None if self.pauses_us is None else self.pauses_us[rows],
            nodes=None if self.nodes is None else self.nodes[rows],
        )._from_zero()


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # system, user or assistant
    content: str


Text = str | tuple[Message, ...]  # a prompt to continue, or a whole chat


def estimated_tokens(text: Text) -> int:
    whole = text if isinstance(text, str) else "".join(message.content for message in text)
    return ceil_div(len(whole.strip().encode()), BYTES_PER_TOKEN)


@dataclass(frozen=True, slots=True)
class Turn:
    """What a turn adds to a conversation: the file's reply to the last, and the next question."""

    messages: tuple[Message, ...]
    output_tokens: int | None = None
    pause_s: float = field(default=0.0, repr=False)  # after the last reply; no part of a digest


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
