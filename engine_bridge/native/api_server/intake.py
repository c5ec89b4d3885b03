"""Bounds the memory of the bodies that are still arriving, or waiting for the tokenizer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from msgspec import Struct
from starlette.requests import Request

from engine_bridge.control.bodies import read_object
from engine_bridge.control.errors import ApiError
from engine_bridge.native.api_server.unsupported import parse
from engine_bridge.protocol.server import ServerOptions

S = TypeVar("S", bound=Struct)

_BYTES_PER_QUEUED_TOKEN = 8  # more than a token takes in a body, as text or as an id
_PARSED_VALUE_BYTES = 40
_MOST_PARAMETERS = 2**14
_INLINE_VALUES = 2**16
_ALWAYS_TAKEN_BYTES = 2**16  # as much as any connection may buffer anyway


class Intake:
    """Reads and parses request bodies, and answers 429 when too many bytes are pending."""

    def __init__(self, server: ServerOptions, simulated: bool) -> None:
        self._simulated = simulated
        self._server = server
        self._limit = _BYTES_PER_QUEUED_TOKEN * server.max_queued_tokens
        self._bytes = 0

    @asynccontextmanager
    async def reading(self, request: Request, kind: type[S]) -> AsyncIterator[S]:
        """Yield the parsed body. Its bytes count against the limit until the `with` block ends, so
        keep no reference to it afterwards.
        """
        ours = values = 0

        def take(size: int) -> None:
            nonlocal ours
            ours += size
            self._bytes += size

        def on_chunk(chunk: bytes) -> None:
            nonlocal values
            values += chunk.count(b",")
            take(len(chunk))
            if _ALWAYS_TAKEN_BYTES < ours < self._bytes and self._bytes > self._limit:
                raise ApiError(
                    429,
                    f"the queue is full: over {self._limit} bytes of bodies wait to be read, "
                    f"for a max_queued_tokens of {self._server.max_queued_tokens}; try again later",
                )

        try:
            body = await read_object(request, self._server, on_chunk=on_chunk)
            if len(body) > _MOST_PARAMETERS:
                raise ApiError(400, f"the body has {len(body)} parameters; no route has so many")
            take(values * _PARSED_VALUE_BYTES)
            if values > _INLINE_VALUES:
                params = await asyncio.to_thread(parse, body, kind, self._simulated)
            else:
                params = parse(body, kind, self._simulated)
            yield params
        finally:
            self._bytes -= ours
