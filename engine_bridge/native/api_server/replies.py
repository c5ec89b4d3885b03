"""Sends a reply: streamed as server-sent events, or as one body when it is complete."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine_bridge.control.bodies import disconnection
from engine_bridge.control.errors import ApiError, json_response
from engine_bridge.native.api_server.readers import SLICE_TOKENS, Reader, failure_of
from engine_bridge.native.replicas.stream import RequestStream

R = TypeVar("R", bound=Reader)

# A long reply is sent in slices, with other clients served between them.
_SLICE_BYTES = 2**14
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class RouteReply(Protocol[R]):
    """A route's reply format: its stream events, or its whole body."""

    @property
    def reply_id(self) -> str: ...

    @property
    def readers(self) -> Sequence[R]: ...

    def opening(self) -> bytes: ...

    def event(self, reader: R) -> bytes:
        """Advance a reader that has unread tokens, and return the events to stream."""

    def closing(self, failure: ApiError | None) -> bytes: ...

    async def whole(self) -> object:
        """The body of a reply that is not streamed, once all is read."""


async def _start(
    send: Send, request_id: bytes, status: int, headers: list[tuple[bytes, bytes]]
) -> None:
    headers = [*headers, (b"x-request-id", request_id)]
    await send({"type": "http.response.start", "status": status, "headers": headers})


class GenerationResponse(Response, Generic[R]):
    """The reply to one HTTP request, with a stream for each choice. However the reply ends, it
    releases them all."""

    def __init__(self, reply: RouteReply[R], release: Callable[[RequestStream], None]) -> None:
        self._reply = reply
        self._readers = reply.readers
        self._streams = [reader.stream for reader in reply.readers]
        self._changed = self._streams[0].changed
        self._release = release
        self._complete = False  # every part of the body has been made

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self._left = asyncio.create_task(disconnection(request))
        self._left.add_done_callback(self._release_all)
        request_id = request.headers.get("x-request-id") or self._reply.reply_id
        start = partial(_start, send, request_id.encode("latin-1"))
        try:
            if self._streams[0].streamed and not await self._is_refused():
                await start(200, _STREAM_HEADERS)
                await self._stream(send)
            else:
                response = await self._whole_response()
                await start(response.status_code, response.raw_headers)
                await self._send(send, self._slices(response.body))
        finally:
            self._left.cancel()

    def _release_all(self, _: object) -> None:
        for stream in self._streams:
            self._release(stream)

    async def _is_refused(self) -> bool:
        """The engine core may still refuse a grammar as it compiles it. So such a stream begins
        only with its first token, and a refusal gets its own status."""
        if not self._streams[0].request.sampling.grammar:
            return False
        while not any(stream.tokens or stream.ending for stream in self._streams):
            self._changed.clear()
            await self._changed.wait()
        return self._first_failure() is not None and not any(s.tokens for s in self._streams)

    async def _stream(self, send: Send) -> None:
        if opening := self._reply.opening():
            await self._send(send, [opening])
        changed, left, event = self._changed, self._left, self._reply.event
        reader, *others = self._readers
        stream = reader.stream
        while not (self._complete or left.done()):
            await changed.wait()
            changed.clear()
            # Nearly every wake-up brings one more token of the only choice.
            if others or stream.ending or not 0 < reader.read == len(stream.tokens) - 1:
                await self._send(send, self._events())
            elif body := event(reader):
                await send({"type": "http.response.body", "body": body, "more_body": True})

    async def _send(self, send: Send, parts: Iterable[bytes]) -> None:
        """Send the parts in slices, as fast as the client takes them, serving others between."""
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
        return next(filter(None, map(failure_of, self._streams)), None)

    async def _whole_response(self) -> Response:
        while not (failure := self._first_failure()):
            if all(stream.ending for stream in self._streams):
                for reader in self._readers:
                    await self._read_all(reader)
                return json_response(await self._reply.whole())
            await self._changed.wait()
            self._changed.clear()
        return failure.response()

    async def _read_all(self, reader: Reader) -> None:
        if reader.index:
            await asyncio.sleep(0)
        while not reader.finish_reason:
            reader.advance()
            if reader.read % SLICE_TOKENS == 0:
                await asyncio.sleep(0)

    def _slices(self, body: bytes | memoryview) -> Iterator[bytes]:
        for start in range(0, len(body), _SLICE_BYTES):
            yield bytes(body[start : start + _SLICE_BYTES])
        self._complete = True

    def _events(self) -> Iterator[bytes]:
        """The events that are ready, round-robin over the choices."""
        while unread := [reader for reader in self._readers if reader.has_unread()]:
            yield from map(self._reply.event, unread)
        ended = [stream for stream in self._streams if stream.ending]
        failure = self._first_failure() if ended else None
        if failure or len(ended) == len(self._streams):
            yield self._reply.closing(failure)
            self._complete = True
