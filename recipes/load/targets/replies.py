"""Parses an OpenAI-style reply, streamed or not, into a `Call`. Does no I/O."""

import re
from codecs import BOM_UTF8
from typing import Any

import msgspec

from engine_bridge.client.http import error_message
from recipes.load.targets.counting import TokenCounter
from recipes.load.targets.dialect import RequestFormat
from recipes.load.workloads.calls import Call, CallEnding

MAX_EVENT_BYTES = 16 * 2**20

_OUT_OF_MEMORY = re.compile(r"\boom\b|out.?of.?memory", re.IGNORECASE)
_REJECTED = re.compile(rb'"code": ?"rejected"')
_UNSUPPORTED = (400, 404, 405, 413, 415, 422, 501)


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk, strict=False).decode

End = tuple[CallEnding, str | None]


class ReplyReader:
    """Parses the body of one reply incrementally, as server-sent events or as plain JSON."""

    def __init__(self, call: Call, dialect: RequestFormat, status: int, content_type: str) -> None:
        self.end: End | None = None  # once it is known
        self.counter = TokenCounter(
            call, dialect.limit(call), dialect.hangs_up_at(call), dialect.one_token_per_chunk
        )
        self._call = call
        self._keys = dialect.keys
        self._status = status
        self._streamed = status == 200
        self._maybe_unstreamed = "json" in content_type  # a server may ignore `stream`
        self._unread = b""
        self._data = b""
        self._event_name = b""
        self._reasoning_streamed = False

    def feed(self, data: bytes, now: float) -> None:
        if self._maybe_unstreamed and data.strip():
            self._maybe_unstreamed = False
            self._streamed &= not data.lstrip().startswith(b"{")
        self._unread += data
        if len(self._unread) + len(self._data) > MAX_EVENT_BYTES:
            self._settle("failed", f"an event is larger than {MAX_EVENT_BYTES // 2**20} MiB")
        elif self._streamed:
            lines = self._unread.splitlines(keepends=True)
            # A last CR may be half of a CRLF.
            self._unread = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
            for line in lines:
                self._read_line(line.rstrip(), now)

    def close(self, fault: str | None, now: float) -> End:
        """The body is over. `fault` says how it was cut, if it was."""
        if self._status != 200:
            self._fail_with_error(self._unread, self._status)
        elif self._streamed:
            self._read_line(self._unread.rstrip(), now)
        else:
            self._read_event(self._unread, now)
        if self._call.finish_reason:
            return self._settle("completed")
        cause = fault or "the body ended with no finish reason"
        return self._settle("failed", f"truncated: {cause}")

    def _settle(self, ending: CallEnding, error: str | None = None) -> End:
        self.end = self.end or (ending, error)
        return self.end

    def _read_line(self, line: bytes, now: float) -> None:
        if self.end:
            return
        name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
        if name == b"data":
            # Tried at once, since not every server ends an event with a blank line.
            self._data += value
            if self._read_event(self._data, now):
                self._data = b""
        elif not line:
            # A server may send events of its own, such as `ping`, with any data.
            if self._event_name == b"error" and self._data:
                self._fail_with_error(self._data)
            elif self._data.strip() and self._event_name in (b"", b"message"):
                self._settle("failed", "a chunk is not JSON in OpenAI's form")
            self._data = self._event_name = b""
        elif name == b"event":
            self._event_name = value.strip()
        elif name == b"error":
            self._fail_with_error(value)

    def _read_event(self, data: bytes, now: float) -> bool:
        if self._event_name == b"error":
            self._fail_with_error(data)
            return True
        try:
            chunk = _decode_chunk(data)
        except (ValueError, RecursionError):
            if data.strip() == b"[DONE]":
                self._settle("completed")
            return self.end is not None
        if chunk.error or chunk.object == "error":
            self._fail_with_error(data)
            return True
        if chunk.choices:
            so_far = chunk.usage.completion_tokens if chunk.usage else None
            self._read_choice(chunk.choices[0], so_far, now)
        if chunk.usage:
            self._read_usage(chunk.usage)
        return True

    def _read_usage(self, usage: _Usage) -> None:
        call, counter = self._call, self.counter
        call.prompt_tokens = usage.prompt_tokens or call.prompt_tokens
        counter.total = max(0, usage.completion_tokens or 0) or counter.total
        if usage.prompt_tokens_details:
            call.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if usage.completion_tokens_details and not (self._reasoning_streamed or call.tokens):
            counter.reasoning_tokens = usage.completion_tokens_details.reasoning_tokens or 0

    def _read_choice(self, choice: _Choice, so_far: int | None, now: float) -> None:
        text, finish, opens = choice.text, choice.finish_reason, False
        if delta := choice.delta or choice.message:
            thought = delta.reasoning or delta.reasoning_content
            self._reasoning_streamed |= bool(thought)
            said = delta.content or thought or delta.refusal or delta.tool_calls
            text = said if said is None or isinstance(said, str) else _text_of(said)
            opens = bool(delta.role) and not self._call.chunk_times
        if text or choice.token_ids or finish or not opens:  # the role alone is no token
            self.counter.add(now, text or "", choice.token_ids, so_far, finish)
        if finish in ("abort", "error"):
            self._settle("failed", f"the server ended it with {finish!r}")

    def _fail_with_error(self, body: bytes, status: int | None = None) -> None:
        message = error_message(self._keys.removed_from(body))
        ending: CallEnding = "failed"
        if _OUT_OF_MEMORY.search(body.decode(errors="replace")):
            ending = "oom"
        elif status == 429 or _REJECTED.search(body):
            ending = "rejected"
        elif status in _UNSUPPORTED:
            ending = "unsupported"
        self._settle(ending, f"HTTP {status} {message}".strip() if status else message)


def _text_of(parts: list[Any]) -> str:
    """The text of multi-part content. A part with no text, such as a tool call, is a space."""
    return "".join(str(part.get("text") or " ") if type(part) is dict else " " for part in parts)
