"""Reads an OpenAI-style reply into a call, with no I/O."""

import re
from codecs import BOM_UTF8
from typing import Any

import msgspec

from recipes.results.metrics import CallEnding
from recipes.workloads.calls import Call

MAX_EVENT_BYTES = 16 * 2**20

_MESSAGE_CHARACTERS = 300
_OUT_OF_MEMORY = re.compile(r"\boom\b|out.?of.?memory", re.IGNORECASE)
_REJECTED = re.compile(rb'"code": ?"rejected"')
_UNSUPPORTED = (400, 404, 405, 413, 415, 422, 501)


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode

End = tuple[CallEnding, str | None]


class ReplyReader:
    """Reads one reply. Only a chunk with text or token ids counts as tokens, not an empty one."""

    def __init__(self, call: Call, status: int, content_type: str) -> None:
        self.end: End | None = None  # once it is known
        self._call = call
        self._status = status
        self._streamed = status == 200
        self._maybe_whole = "json" in content_type  # a server may ignore `stream`
        self._unread = b""
        self._data = b""
        self._error_event = False
        self._finished = False
        self._counted: int | None = None

    def feed(self, data: bytes, now: float) -> None:
        if self._maybe_whole and data.strip():
            self._maybe_whole = False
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
            self._refuse(self._unread, self._status)
        elif self._streamed:
            self._read_line(self._unread.rstrip(), now)
        else:
            self._read_event(self._unread, now)
        if self._finished:
            return self._settle("completed")
        cause = fault or "the body ended with no finish reason"
        return self._settle("failed", f"truncated: {cause}")

    def _settle(self, ending: CallEnding, error: str | None = None) -> End:
        if self.end is None:
            self.end = ending, error
            if self._counted and self._call.chunk_times:
                self._call.output_tokens = self._counted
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
            if self._data.strip():
                self._settle("failed", "a chunk is not JSON in OpenAI's form")
            self._data = b""
        elif name == b"event":
            self._error_event = value.strip() == b"error"
        elif name == b"error":
            self._refuse(value)

    def _read_event(self, data: bytes, now: float) -> bool:
        if self._error_event:
            self._refuse(data)
            return True
        try:
            chunk = _decode_chunk(data)
        except (ValueError, RecursionError):
            if data.strip() == b"[DONE]":
                self._settle("completed")
            return self.end is not None
        if chunk.error or chunk.object == "error":
            self._refuse(data)
            return True
        if chunk.usage:
            self._counted = chunk.usage.completion_tokens or self._counted
            self._call.prompt_tokens = chunk.usage.prompt_tokens or self._call.prompt_tokens
        if chunk.choices:
            self._read_choice(chunk.choices[0], now)
        return True

    def _read_choice(self, choice: _Choice, now: float) -> None:
        call, text = self._call, choice.text
        if delta := choice.delta or choice.message:
            text = delta.content or delta.reasoning or delta.reasoning_content
        if text or choice.token_ids:
            call.chunk_times.append(now)
            call.text.append(text or "")
            call.tokens += choice.token_ids or ()
            call.output_tokens += len(choice.token_ids or ()) or 1
        if choice.finish_reason in ("abort", "error"):
            self._settle("failed", f"the server ended it with {choice.finish_reason!r}")
        self._finished |= bool(choice.finish_reason)

    def _refuse(self, body: bytes, status: int | None = None) -> None:
        message = error_message(body)
        ending: CallEnding = "failed"
        if _OUT_OF_MEMORY.search(body.decode(errors="replace")):
            ending = "oom"
        elif status == 429 or _REJECTED.search(body):
            ending = "rejected"
        elif status in _UNSUPPORTED:
            ending = "unsupported"
        self._settle(ending, f"HTTP {status} {message}".strip() if status else message)


def error_message(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return _shortened(body)
    for key in ("error", "detail", "message", "msg"):
        if isinstance(found, list) and found:  # FastAPI's complaints, which also quote the prompt
            found = found[0]
        if isinstance(found, dict) and key in found:
            found = found[key]
    return _shortened(found.encode(errors="replace") if isinstance(found, str) else body)


def _shortened(text: bytes) -> str:
    return " ".join(text[:_MESSAGE_CHARACTERS].decode(errors="replace").split())
