"""The reply of /v1/responses: a list of output items, whole or as named events."""

import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec import Raw

from engine_bridge.control.errors import ApiError
from engine_bridge.native.api_server.chunks import server_sent
from engine_bridge.native.api_server.readers import Reader, ReaderOptions, new_call_id
from engine_bridge.native.api_server.responses_tools import namespaced_names
from engine_bridge.native.api_server.schemas import Object, Responses
from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.native.text.parser import Part, ReplyFormat, ReplyParser

# For each kind of item: the start of its id, and the stem of the names of its text's events.
_ITEMS = {
    "content": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "arguments": ("fc", "function_call_arguments"),
}
_TOOL_DEFAULTS: dict[str, Object] = {"function": {"parameters": None, "strict": False}}


class EchoedParameters(NamedTuple):
    """What a response needs of its request."""

    echoed: dict[str, Raw]  # kept as JSON to save memory
    namespaced: dict[str, Object]  # a call's name and namespace, by the name that the model sees


def settings_of(params: Responses) -> EchoedParameters:
    settings = {
        "instructions": params.instructions,
        "max_output_tokens": params.max_output_tokens,
        "metadata": params.metadata,
        "parallel_tool_calls": params.parallel_tool_calls,
        "reasoning": {"effort": params.reasoning.effort, "summary": None},
        "temperature": params.temperature,
        "text": {"format": params.text.format or {"type": "text"}},
        "tool_choice": params.tool_choice,
        "tools": [_TOOL_DEFAULTS.get(str(tool.get("type")), {}) | tool for tool in params.tools],
        "top_logprobs": params.top_logprobs,
        "top_p": params.top_p,
        "background": False,
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }
    echoed = {name: Raw(msgspec.json.encode(value)) for name, value in settings.items()}
    return EchoedParameters(echoed, namespaced_names(params))


@dataclass(slots=True)
class _Item:
    kind: str
    id: str
    call: Object  # a call's name and call_id
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: list[Raw] = field(default_factory=list)

    def part(self) -> Object:
        part: Object = {"type": _ITEMS[self.kind][1], "text": "".join(self.texts)}
        extra = {"annotations": [], "logprobs": self.logprobs}
        return part | extra if self.kind == "content" else part

    def body(self) -> Object:
        own = {"id": self.id, "status": self.status}
        parts = [] if self.status == "in_progress" else [self.part()]
        if self.kind == "content":
            return {"type": "message", **own, "role": "assistant", "content": parts}
        if self.kind == "reasoning":
            return {"type": "reasoning", **own, "summary": [], "content": parts}
        return {"type": "function_call", **own, **self.call, "arguments": "".join(self.texts)}


class ResponseReply(Reader):
    """A response has one choice, so this is both the reply and its reader."""

    def __init__(
        self, model: str, settings: EchoedParameters, stream: RequestStream, reading: ReaderOptions
    ) -> None:
        super().__init__(0, stream, reading)
        self.reply_id = stream.request_id
        self._fixed: Object = {
            "id": self.reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **settings.echoed,
        }
        self._namespaced = settings.namespaced
        self._calls = 0
        self._parser = ReplyParser(reading.expected or ReplyFormat())
        self._items: list[_Item] = []
        self._logprobs: list[Raw] = []  # of the tokens whose text has not come yet
        self._reasoning_tokens = 0
        self._events: list[bytes] = []
        self._sequence = 0

    @property
    def readers(self) -> list["ResponseReply"]:
        return [self]

    def opening(self) -> bytes:
        for name in ("created", "in_progress"):
            self._emit(name, response=self._response("in_progress"))
        return self._unsent()

    def event(self, reader: "ResponseReply") -> bytes:
        self.advance()
        return self._unsent()

    def closing(self, failure: ApiError | None) -> bytes:
        if failure:
            self._close("incomplete")
            error = {"code": "server_error", "message": str(failure)}
            self._emit("failed", response=self._response("failed") | {"error": error})
        else:
            self._emit(self._status, response=self._response(self._status))
        return self._unsent()

    async def whole(self) -> Object:
        return self._response(self._status)

    def add(self, text: str) -> None:
        token, was_thinking = self.stream.tokens[self.read - 1], self._parser.thinking
        if token.logprobs and self.reading.logprobs:
            self._logprobs.append(self.reading.logprobs.chat(token.id, token.logprobs))
        end = self.finish_reason
        for part in self._parser.push(text, end is not None, end == "length"):
            self._add_part(part)
        if was_thinking or self._parser.thinking:
            self._reasoning_tokens += 1
            self._logprobs = []
        if self.finish_reason:
            if not self._items:
                self._open("content", {})
            self._close(self._status)

    @property
    def _status(self) -> str:
        return "incomplete" if self.finish_reason == "length" else "completed"

    def _add_part(self, part: Part) -> None:
        logprobs, self._logprobs = self._logprobs, []
        if part.kind == "call":
            named = self._namespaced.get(part.text, {"name": part.text})
            self._open("arguments", {"call_id": new_call_id(), **named})
            self._calls += 1
            return
        if not self._items or self._items[-1].kind != part.kind:
            self._open(part.kind, {})
        item = self._items[-1]
        item.texts.append(part.text)
        if part.kind == "content":
            item.logprobs += logprobs
            self._emit_about(item, "output_text.delta", delta=part.text, logprobs=logprobs)
        else:
            self._emit_about(item, f"{_ITEMS[item.kind][1]}.delta", delta=part.text)

    def _open(self, kind: str, call: Object) -> None:
        self._close("completed")
        item = _Item(kind, f"{_ITEMS[kind][0]}_{secrets.token_hex(12)}", call)
        self._items.append(item)
        self._emit("output_item.added", output_index=len(self._items) - 1, item=item.body())
        if not call:
            self._emit_about(item, "content_part.added", part=item.part())

    def _close(self, status: str) -> None:
        if not self._items or (item := self._items[-1]).status != "in_progress":
            return
        broke_off = item.call and self._calls - 1 in self._parser.unfinished
        item.status = "incomplete" if broke_off else status
        done, text = f"{_ITEMS[item.kind][1]}.done", "".join(item.texts)
        if item.call:
            self._emit_about(item, done, name=item.call["name"], arguments=text)
        else:
            logprobs = {"logprobs": item.logprobs} if item.kind == "content" else {}
            self._emit_about(item, done, text=text, **logprobs)
            self._emit_about(item, "content_part.done", part=item.part())
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item.body())

    def _emit_about(self, newest: _Item, event: str, /, **fields: object) -> None:
        place = {} if newest.call else {"content_index": 0}
        self._emit(event, item_id=newest.id, output_index=len(self._items) - 1, **place, **fields)

    def _emit(self, event: str, /, **fields: object) -> None:
        if self.stream.streamed:
            data = {"type": f"response.{event}", "sequence_number": self._sequence, **fields}
            self._events.append(b"event: response.%b\n%b" % (event.encode(), server_sent(data)))
            self._sequence += 1

    def _unsent(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _response(self, status: str) -> Object:
        prompt, ending = len(self.stream.request.prompt), self.stream.ending
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": ending.cached_tokens if ending else 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": self.read,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + self.read,
        }
        return self._fixed | {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [item.body() for item in self._items],
            "usage": None if status == "in_progress" else usage,
        }
