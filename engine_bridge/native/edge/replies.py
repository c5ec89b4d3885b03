"""Request streams as OpenAI's replies, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from msgspec import UNSET
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine_bridge.control.bodies import disconnection
from engine_bridge.control.errors import ApiError, json_response
from engine_bridge.native.edge.chunks import (
    DONE,
    ChatMessage,
    Choice,
    Chunk,
    PromptDetails,
    Usage,
    server_sent,
)
from engine_bridge.native.edge.schemas import Chat, Generation
from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.native.text.stream import TextStream
from engine_bridge.native.text.tokenizer import Tokenizer

# A long reply is decoded and sent in slices, with other clients served between them.
_SLICE_TOKENS = 256
_SLICE_BYTES = 2**14
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def _start(
    send: Send, request_id: bytes, status: int, headers: list[tuple[bytes, bytes]]
) -> None:
    headers = [*headers, (b"x-request-id", request_id)]
    await send({"type": "http.response.start", "status": status, "headers": headers})


def _failure(stream: RequestStream) -> ApiError | None:
    ending = stream.ending
    if ending is None or ending.outcome in ("stop", "length"):
        return None
    status = 503 if stream.lost else 400 if ending.outcome == "rejected" else 500
    return ApiError(status, ending.error or "the request was cancelled", code=ending.outcome)


class _Reader:
    """Reads one request's tokens as the text of one choice."""

    def __init__(self, index: int, stream: RequestStream, tokenizer: Tokenizer) -> None:
        self.index = index
        self.stream = stream
        self.read = 0
        self.finish_reason: str | None = None
        self._text = TextStream(tokenizer, stream.request)

    def next_text(self) -> str:
        """The text of the next token. The last token also sets `finish_reason`."""
        stream = self.stream
        token = stream.tokens[self.read].id
        self.read += 1
        if self.read < len(stream.tokens) or not stream.ending or _failure(stream):
            return self._text.push(token)
        self.finish_reason = stream.ending.outcome
        return self._text.finish(token)


class GenerationResponse(Response):
    """The reply to one HTTP request, with a stream for each choice. However the reply ends, it
    releases them all."""

    def __init__(
        self,
        reply_id: str,
        model: str,
        params: Generation,
        streams: Sequence[RequestStream],
        tokenizer: Tokenizer,
        release: Callable[[RequestStream], None],
    ) -> None:
        # `params` is not kept, since no bound covers its prompts once they are tokens.
        self._chat = isinstance(params, Chat)
        self._streamed, self._stream_options = params.stream, params.stream_options
        self._return_token_ids = params.return_token_ids
        self._streams = streams
        self._readers = [_Reader(i, stream, tokenizer) for i, stream in enumerate(streams)]
        self._changed = streams[0].changed
        self._release = release
        self._reply_id = reply_id
        chat_kind = "chat.completion.chunk" if params.stream else "chat.completion"
        kind = chat_kind if self._chat else "text_completion"
        self._chunk = partial(Chunk, reply_id, kind, int(time.time()), model)
        self._complete = False  # every part of the body has been made

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self._left = asyncio.create_task(disconnection(request))
        self._left.add_done_callback(self._release_all)
        request_id = request.headers.get("x-request-id") or self._reply_id
        start = partial(_start, send, request_id.encode("latin-1"))
        try:
            if self._streamed:
                await start(200, _STREAM_HEADERS)
                while not (self._complete or self._left.done()):
                    await self._changed.wait()
                    self._changed.clear()
                    await self._send(send, self._events())
            else:
                response = await self._whole_response()
                await start(response.status_code, response.raw_headers)
                await self._send(send, self._slices(response.body))
        finally:
            self._left.cancel()

    def _release_all(self, _: object) -> None:
        for stream in self._streams:
            self._release(stream)

    async def _send(self, send: Send, parts: Iterable[bytes]) -> None:
        """Parts are made only as the client takes them, and others are served between slices."""
        body = b""
        for part in parts:
            if len(body) >= _SLICE_BYTES:
                await send({"type": "http.response.body", "body": body, "more_body": True})
                await asyncio.sleep(0)
                if self._left.done():
                    return
                body = b""
            body += part
        await send({"type": "http.response.body", "body": body, "more_body": not self._complete})

    def _first_failure(self) -> ApiError | None:
        return next(filter(None, map(_failure, self._streams)), None)

    async def _whole_response(self) -> Response:
        while not (failure := self._first_failure()):
            if all(stream.ending for stream in self._streams):
                choices = [await self._whole_choice(reader) for reader in self._readers]
                body = self._chunk(choices, _usage(self._readers))
                if self._chat and self._return_token_ids:
                    body.prompt_token_ids = self._streams[0].request.prompt
                return json_response(body)
            await self._changed.wait()
            self._changed.clear()
        return failure.response()

    async def _whole_choice(self, reader: _Reader) -> Choice:
        pieces = []
        while reader.read < len(reader.stream.tokens):
            if reader.read % _SLICE_TOKENS == 0 and (reader.read or reader.index):
                await asyncio.sleep(0)
            pieces.append(reader.next_text())
        return self._choice(reader, "".join(pieces), first_token=0)

    def _slices(self, body: bytes | memoryview) -> Iterator[bytes]:
        for start in range(0, len(body), _SLICE_BYTES):
            yield bytes(body[start : start + _SLICE_BYTES])
        self._complete = True

    def _events(self) -> Iterator[bytes]:
        """The events that are ready, with the choices taking turns."""
        behind = True
        while behind:
            for reader in self._readers:
                if reader.read < len(reader.stream.tokens):
                    yield server_sent(self._next_chunk(reader))
            # A pass of its own: more tokens may have come while the events above were sent.
            behind, ended = False, 0
            for reader in self._readers:
                behind |= reader.read < len(reader.stream.tokens)
                ended += reader.stream.ending is not None
        if ended and (failure := self._first_failure()):
            yield server_sent(failure.body())
        elif ended < len(self._readers):
            return
        elif self._stream_options.include_usage:
            yield server_sent(self._chunk([], _usage(self._readers)))
        yield DONE
        self._complete = True

    def _next_chunk(self, reader: _Reader) -> Chunk:
        """The chunk for the reader's next token."""
        position = reader.read
        chunk = self._chunk([self._choice(reader, reader.next_text(), position)])
        if self._return_token_ids and self._chat and not position:
            chunk.prompt_token_ids = reader.stream.request.prompt
        if self._stream_options.continuous_usage_stats:
            chunk.usage = _usage([reader])
        return chunk

    def _choice(self, reader: _Reader, text: str, first_token: int) -> Choice:
        """The choice that holds the tokens read from position `first_token` on."""
        choice = Choice(index=reader.index, finish_reason=reader.finish_reason)
        if not self._chat:
            choice.text = text
        elif self._streamed:
            choice.delta = ChatMessage(role=UNSET if first_token else "assistant", content=text)
        else:
            choice.message = ChatMessage(role="assistant", content=text)
        if self._return_token_ids:
            choice.token_ids = [t.id for t in reader.stream.tokens[first_token : reader.read]]
            if not (self._chat or first_token):
                choice.prompt_token_ids = reader.stream.request.prompt
        return choice


def _usage(readers: Sequence[_Reader]) -> Usage:
    prompt = sum(len(reader.stream.request.prompt) for reader in readers)
    output = sum(reader.read for reader in readers)
    usage = Usage(prompt, output, prompt + output)
    if endings := [reader.stream.ending for reader in readers if reader.stream.ending]:
        usage.prompt_tokens_details = PromptDetails(sum(each.cached_tokens for each in endings))
    return usage
