"""Readers turn a request's output tokens, one at a time, into a completion or chat choice."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator

from msgspec import UNSET, Raw, Struct

from engine_bridge.control.errors import ApiError
from engine_bridge.native.api_server.chunks import ChatMessage, Choice, FunctionCall, ToolCall
from engine_bridge.native.api_server.logprobs import ChatLogprobs, CompletionLogprobs, LogprobWriter
from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.native.text.detokenizer import Detokenizer
from engine_bridge.native.text.parser import Part, ReplyFormat, ReplyParser
from engine_bridge.native.text.stream import TextStream
from engine_bridge.native.text.tokenizer import Tokenizer

# A long reply is decoded in slices, with other clients served between them.
SLICE_TOKENS = 256


class ReaderOptions(Struct, frozen=True, kw_only=True):
    """Output options that all the choices of one reply share."""

    tokenizer: Tokenizer
    token_ids: bool = False
    logprobs: LogprobWriter | None = None
    expected: ReplyFormat | None = None  # None if a chat's reply is all content
    include_reasoning: bool = True
    named_call: bool = False


def failure_of(stream: RequestStream) -> ApiError | None:
    ending = stream.ending
    if ending is None or ending.outcome in ("stop", "length"):
        return None
    status = 503 if stream.lost else 400 if ending.outcome == "rejected" else 500
    return ApiError(status, ending.error or "the request was cancelled", code=ending.outcome)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Reader(ABC):
    """Detokenizes one request's output. `read` counts the tokens consumed so far."""

    def __init__(self, index: int, stream: RequestStream, reading: ReaderOptions) -> None:
        self.index = index
        self.stream = stream
        self.reading = reading
        self.read = 0
        self.finish_reason: str | None = None
        self._text = TextStream(reading.tokenizer, stream.request)

    def has_unread(self) -> bool:
        """Whether `advance` has something to read: a token, or the end of a reply that has none."""
        stream = self.stream
        if self.read < len(stream.tokens):
            return True
        return stream.ending is not None and not (self.finish_reason or failure_of(stream))

    def advance(self) -> None:
        self.add(self.next_text())

    def next_text(self) -> str:
        """The text of the next token. The last token also sets `finish_reason`."""
        stream = self.stream
        tokens, position = stream.tokens, self.read
        if not stream.ending or position + 1 < len(tokens) or failure_of(stream):
            self.read += 1
            return self._text.push(tokens[position].id)
        self.read, self.finish_reason = len(tokens), stream.ending.outcome
        return self._text.finish(tokens[-1].id) if tokens else ""

    @abstractmethod
    def add(self, text: str) -> None:
        """Add the token that `next_text` has just read to the reply."""


class ChoiceReader(Reader):
    """Reads one choice. `echo` is the text that goes before the output, or a prompt's tokens."""

    def __init__(
        self, index: int, stream: RequestStream, reading: ReaderOptions, echo: str | list[int] = ""
    ) -> None:
        super().__init__(index, stream, reading)
        self._given = 0  # tokens in the choices so far
        self._first = True
        self._texts: list[str] = []
        self._begin(echo)

    def choice(self) -> Choice:
        """The choice, with all that was read since the last call."""
        choice = Choice(index=self.index, finish_reason=self.finish_reason)
        if self.reading.token_ids:
            choice.token_ids = [token.id for token in self.stream.tokens[self._given : self.read]]
        self._fill(choice, "".join(self._texts))
        self._given, self._first, self._texts = self.read, False, []
        return choice

    @abstractmethod
    def _begin(self, echo: str | list[int]) -> None: ...

    @abstractmethod
    def _fill(self, choice: Choice, text: str) -> None: ...


class CompletionReader(ChoiceReader):
    def _begin(self, echo: str | list[int]) -> None:
        self._logprobs = CompletionLogprobs() if self.reading.logprobs else None
        self._offset = 0
        self._echoing = self._echo(echo) if echo else None

    def advance(self) -> None:
        """Read the next slice of an echo's logprobs, or else a token, with any last slice."""
        if not (self._echoing and next(self._echoing, False)):
            self.add(self.next_text())

    def add(self, text: str) -> None:
        self._texts.append(text)
        if self._logprobs and self.reading.logprobs and self.read:
            token = self.stream.tokens[self.read - 1]
            self.reading.logprobs.extend(self._logprobs, token.id, token.logprobs, self._offset)
            self._offset += len(text)

    def _fill(self, choice: Choice, text: str) -> None:
        choice.text = text
        if self._logprobs:
            choice.logprobs, self._logprobs = self._logprobs, CompletionLogprobs()
        if self._first and self.reading.token_ids:
            choice.prompt_token_ids = self.stream.request.prompt

    def _echo(self, given: str | list[int]) -> Iterator[bool]:
        tokenizer, writer = self.reading.tokenizer, self.reading.logprobs
        text = given if isinstance(given, str) else tokenizer.decode(given, special_tokens=True)
        self._texts.append(text)
        if not writer:
            return
        detokenizer = Detokenizer(tokenizer, (), skipped=())
        for position, token in enumerate(self.stream.request.prompt):
            if position and position % SLICE_TOKENS == 0:
                yield True
            assert self._logprobs
            found = self.stream.prompt_logprobs[position - 1] if position else None
            writer.extend(self._logprobs, token, found, self._offset)
            special = token in tokenizer.special_tokens
            self._offset = _end_in(text, self._offset, detokenizer.push(token), special)
        self._offset = len(text)


def _end_in(text: str, start: int, piece: str, special: bool) -> int:
    """The offset in `text` at which a prompt token ends. The tokenizer may have inserted the token,
    or its leading space, so that it is not in `text`.
    """
    for spelling in (piece, piece.removeprefix(" ")):
        if text.startswith(spelling, start):
            return start + len(spelling)
    return start if special else min(start + len(piece), len(text))


class ChatReader(ChoiceReader):
    def _begin(self, echo: str | list[int]) -> None:
        expected = self.reading.expected
        self._parser = ReplyParser(expected) if expected else None
        self._texts.append(str(echo))
        self._logprobs: list[Raw] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, tuple[ToolCall, list[str]]] = {}  # with pieces of the arguments
        self._calls_begun = 0

    def add(self, text: str) -> None:
        if writer := self.reading.logprobs:
            token = self.stream.tokens[self.read - 1]
            assert token.logprobs
            self._logprobs.append(writer.chat(token.id, token.logprobs))
        if not self._parser:
            self._texts.append(text)
            return
        end = self.finish_reason
        for part in self._parser.push(text, end is not None, end == "length"):
            self._add_part(part)
        if end == "stop" and self._calls_begun and not self.reading.named_call:
            # "tool_calls" tells an agent to run them, so a call that broke off must not get it.
            whole = self._parser.unfinished.isdisjoint(range(self._calls_begun))
            self.finish_reason = "tool_calls" if whole else "stop"

    def _add_part(self, part: Part) -> None:
        if part.kind == "content":
            self._texts.append(part.text)
        elif part.kind == "reasoning":
            if self.reading.include_reasoning:
                self._reasoning.append(part.text)
        elif part.kind == "call":
            call = ToolCall(
                id=new_call_id(), type="function", function=FunctionCall(name=part.text)
            )
            self._calls[self._calls_begun] = call, []
            self._calls_begun += 1
        else:
            rest = ToolCall(function=FunctionCall()), list[str]()
            self._calls.setdefault(self._calls_begun - 1, rest)[1].append(part.text)

    def _fill(self, choice: Choice, text: str) -> None:
        message = ChatMessage(role="assistant" if self._first else UNSET, content=text)
        if self.stream.streamed:
            choice.delta = message
        else:
            choice.message, message.refusal = message, None
        if self.reading.logprobs:
            choice.logprobs, self._logprobs = ChatLogprobs(self._logprobs), []
        if self._reasoning:
            message.reasoning, self._reasoning = "".join(self._reasoning), []
        if self._calls:
            message.tool_calls = self._take_calls()
        # Clients add up the deltas, and a reply of calls alone must come to null, not to "".
        expected = self.reading.expected
        if (
            not text
            and expected
            and expected.calls
            and (self._calls_begun or not self.finish_reason)
        ):
            message.content = None

    def _take_calls(self) -> list[ToolCall]:
        calls, self._calls = self._calls, {}
        for index, (call, pieces) in calls.items():
            call.index = index if self.stream.streamed else UNSET
            call.function.arguments = "".join(pieces)
        return [call for call, _ in calls.values()]
