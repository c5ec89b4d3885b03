"""Request streams as OpenAI's replies, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Sequence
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

# A long whole reply is decoded in slices, with other clients served between them.
_SLICE_TOKENS = 256


def _failure(stream: RequestStream) -> ApiError | None:
    ending = stream.ending
    if ending is None or ending.outcome in ("stop", "length"):
        return None
    status = 503 if stream.lost else 400 if ending.outcome == "rejected" else 500
    return ApiError(status, ending.error or "the request was cancelled", code=ending.outcome)


class _Reader:
    """Reads one request's tokens as the text of one choice."""

    def __init__(self, index: int, stream: RequestStream, tokenizer: Tokenizer) -> None:
        request = stream.request
        self.index = index
        self.stream = stream
        self.read = 0
        self.finish_reason: str | None = None
        self._text = TextStream(
            tokenizer, request.prompt, request.stop, request.sampling.min_tokens
        )

    def next_text(self) -> str:
        """The text of the next token. The last token also sets `finish_reason`."""
        stream = self.stream
        token = stream.tokens[self.read].id
        self.read += 1
        if self.read < len(stream.tokens) or not stream.ending or _failure(stream):
            return self._text.push(token)
        self.finish_reason = stream.ending.outcome
        text = "" if token in stream.request.sampling.stop_tokens else self._text.push(token)
        return text + self._text.flush()


class GenerationResponse(Response):
    """The reply to one HTTP request, with a stream for each choice. However the reply ends, it
    cancels the streams that are still open."""

    def __init__(
        self,
        reply_id: str,
        model: str,
        params: Generation,
        streams: Sequence[RequestStream],
        tokenizer: Tokenizer,
        cancel: Callable[[RequestStream], None],
    ) -> None:
        self._params = params
        self._chat = isinstance(params, Chat)
        self._streams = streams
        self._readers = [_Reader(i, stream, tokenizer) for i, stream in enumerate(streams)]
        self._changed = streams[0].changed
        self._cancel = cancel
        self._request_id = streams[0].request.client_id or reply_id
        chat_kind = "chat.completion.chunk" if params.stream else "chat.completion"
        kind = chat_kind if self._chat else "text_completion"
        self._chunk = partial(Chunk, reply_id, kind, int(time.time()), model)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        left = asyncio.create_task(disconnection(Request(scope, receive)))
        left.add_done_callback(self._cancel_open)
        try:
            if self._params.stream:
                await self._send_events(send)
            else:
                response = await self._whole_response()
                response.headers["x-request-id"] = self._request_id
                await response(scope, receive, send)
        finally:
            left.cancel()

    def _cancel_open(self, _: object) -> None:
        for stream in self._streams:
            self._cancel(stream)

    def _first_failure(self) -> ApiError | None:
        return next(filter(None, map(_failure, self._streams)), None)

    async def _whole_response(self) -> Response:
        while not (failure := self._first_failure()):
            if all(stream.ending for stream in self._streams):
                choices = [await self._whole_choice(reader) for reader in self._readers]
                body = self._chunk(choices, _usage(self._readers))
                if self._chat and self._params.return_token_ids:
                    body.prompt_token_ids = self._streams[0].request.prompt
                return json_response(body)
            await self._changed.wait()
            self._changed.clear()
        return failure.response()

    async def _whole_choice(self, reader: _Reader) -> Choice:
        pieces = []
        while reader.read < len(reader.stream.tokens):
            pieces.append(reader.next_text())
            if reader.read % _SLICE_TOKENS == 0:
                await asyncio.sleep(0)
        return self._choice(reader, "".join(pieces), first_token=0)

    async def _send_events(self, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", self._request_id.encode("latin-1")),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        changed, more = self._changed, True
        while more:
            await changed.wait()
            changed.clear()
            events, ended = [], 0
            for reader in self._readers:
                while reader.read < len(reader.stream.tokens):
                    events.append(server_sent(self._next_chunk(reader)))
                ended += reader.stream.ending is not None
            if ended and (failure := self._first_failure()):
                events += server_sent(failure.body()), DONE
                more = False
            elif ended == len(self._readers):
                if self._params.stream_options.include_usage:
                    events.append(server_sent(self._chunk([], _usage(self._readers))))
                events.append(DONE)
                more = False
            await send({"type": "http.response.body", "body": b"".join(events), "more_body": more})

    def _next_chunk(self, reader: _Reader) -> Chunk:
        """The chunk for the reader's next token."""
        position = reader.read
        chunk = self._chunk([self._choice(reader, reader.next_text(), position)])
        if self._params.return_token_ids and self._chat and not position:
            chunk.prompt_token_ids = reader.stream.request.prompt
        if self._params.stream_options.continuous_usage_stats:
            chunk.usage = _usage([reader])
        return chunk

    def _choice(self, reader: _Reader, text: str, first_token: int) -> Choice:
        """The choice that holds the tokens read from position `first_token` on."""
        choice = Choice(index=reader.index, finish_reason=reader.finish_reason)
        if not self._chat:
            choice.text = text
        elif self._params.stream:
            choice.delta = ChatMessage(role=UNSET if first_token else "assistant", content=text)
        else:
            choice.message = ChatMessage(role="assistant", content=text)
        if self._params.return_token_ids:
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
